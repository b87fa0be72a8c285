"""A survey as a GeoPackage: layers for a GIS, and the stored survey from which the file can be reopened."""

import errno
import sqlite3
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import shapely

from crowncount.errors import BadInput, Unavailable
from crowncount.names import format_truncated_list
from crowncount.survey.export import tables
from crowncount.survey.export.tables import Table
from crowncount.survey.geo.vectors import VectorFeatures, decode_fields
from crowncount.survey.inventory import stored
from crowncount.survey.inventory.survey import Survey

STORED_TABLE = "crowncount_survey"  # not listed among the contents, so a GIS does not offer it as a layer
_CORNERS = [0, 1, 0, 3, 2, 3, 2, 1]
_POINT = np.dtype([("head", "V5"), ("points", "<f8", 2)]), b"\1\1\0\0\0"
_QUADRILATERAL = np.dtype([("head", "V13"), ("points", "<f8", (5, 2))]), b"\1\3\0\0\0\1\0\0\0\5\0\0\0"
# The types of the columns that may be entirely null. Any other such column is written as REAL.
_TEXT_COLUMNS = {"species", "plot", "file", "model", "pattern", "evidence"}
_INTEGER_COLUMNS = {
    "before_id",
    "after_id",
    "count",
    "estimate",
    "low",
    "high",
    "plausible_low",
    "plausible_high",
    "gaps",
}
_SQL_TYPES = {"b": "BOOLEAN", "i": "INTEGER", "f": "REAL", "O": "TEXT"}  # by NumPy's dtype kind


@dataclass(frozen=True)
class LayerData:
    TOLERANCE_DEG: ClassVar[float] = 1e-7  # positions closer than this (1 cm) are equal; points are written to 1 mm

    name: str
    table: Table
    key: tuple[str, ...]  # the columns that identify a row
    geometry_type: str | None = None
    wkb: np.ndarray | None = None
    is_editable: bool = False  # whether `open_survey` reads a user's edits from it
    is_summary: bool = False  # whether its columns are statistics of the other layers

    @property
    def row_count(self) -> int:
        return len(next(iter(self.table.values()), ()))

    @property
    def sql_types(self) -> dict[str, str]:
        return {name: _SQL_TYPES[_cast_column(name, column)[0].dtype.kind] for name, column in self.table.items()}

    def get_values(self, name: str) -> np.ndarray:
        """Return a column as Python objects, with None for null."""
        values, is_null = _cast_column(name, self.table[name])
        return np.where(values != values if is_null is None else is_null, np.array(None), values.astype(object))

    def without_data(self) -> LayerData:
        return replace(self, table={}, wkb=None if self.wkb is None else self.wkb[:0])


def to_geopackage(survey: Survey) -> bytes:
    try:
        with tempfile.TemporaryDirectory() as directory:
            write_geopackage(survey, path := Path(directory, "survey.gpkg"))
            return path.read_bytes()
    except OSError as error:
        raise Unavailable("The GeoPackage could not be written: the temporary disk may be full.", 30) from error


def write_geopackage(survey: Survey, path: Path) -> None:
    """Write a new file. Raise OSError if it cannot be written completely."""
    write_layers(build_layers(survey), path)
    try:
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(f"CREATE TABLE {STORED_TABLE} (content BLOB)")
            database.execute(f"INSERT INTO {STORED_TABLE} VALUES (?)", [stored.to_bytes(survey)])
    except sqlite3.DatabaseError as error:
        raise OSError(errno.ENOSPC, "The disk seems to be full") from error


def write_layers(layers: Iterable[LayerData], path: Path) -> None:
    """Add layers to a file, which is created if necessary. Raise OSError if one cannot be written completely."""
    from pyogrio.errors import DataLayerError, DataSourceError

    try:
        for layer in layers:
            _write_layer(layer, path)
            if layer.wkb is not None:  # on a full disk, GDAL leaves the spatial index incomplete without an error
                with closing(sqlite3.connect(path)) as database:
                    (indexed_count,) = database.execute(
                        f"SELECT count(*) FROM rtree_{layer.name}_geom_rowid"
                    ).fetchone()
                if indexed_count != layer.row_count:
                    raise sqlite3.OperationalError(f"the spatial index of {layer.name} is incomplete")
    except (DataSourceError, DataLayerError, sqlite3.DatabaseError) as error:
        raise OSError(errno.ENOSPC, "The disk seems to be full") from error


def read_layer(path: Path, name: str, columns: list[str] | None = None) -> VectorFeatures:
    """Read a layer in longitude and latitude, numbered by feature id. Features with no geometry become a warning."""
    import pyogrio
    from pyogrio.errors import DataLayerError, DataSourceError

    try:
        metadata, fids, wkb, values = pyogrio.raw.read(
            path.resolve(), layer=name, columns=columns, force_2d=True, return_fids=True, datetime_as_string=True
        )
    except (DataSourceError, DataLayerError) as error:
        raise BadInput(f"{path.name} has lost its layer '{name}'.") from error
    shapes = np.full(len(fids), None) if wkb is None else shapely.from_wkb(wkb)
    is_usable = (shapely.get_num_coordinates(shapes) > 0) | (wkb is None)
    fields = decode_fields(metadata, [column[is_usable] for column in values])
    ignored: tuple[str, ...] = ()
    if unusable := fids[~is_usable].tolist():
        rows = f"{len(unusable):,} rows have" if len(unusable) > 1 else "1 row has"
        ignored = (
            f"In the layer '{name}', {rows} no geometry and cannot be counted (fid {format_truncated_list(unusable)}).",
        )
    crs, numbers = metadata["crs"] or "EPSG:4326", tuple(fids[is_usable].tolist())
    layer = VectorFeatures(f"The layer '{name}'", shapes[is_usable], fields, crs, ignored, numbers)
    return layer if crs == "EPSG:4326" else replace(layer, shapes=layer.reproject_shapes("EPSG:4326"), crs="EPSG:4326")


def build_layers(survey: Survey) -> Iterator[LayerData]:
    survey = survey.select_georeferenced()
    is_single, image_key = not survey.is_set, ("file",) if survey.is_set else ()
    trees = tables.deduplicate_columns(tables.build_tree_table(survey))
    yield LayerData("trees", trees, ("id", *image_key), "Point", encode_points(trees), is_editable=True)
    corners = [
        result.ground.to_lonlat(result.boxes[:, _CORNERS].reshape(-1, 2))
        for result in survey.results
        if result.ground.to_lonlat
    ]
    has_box = ~np.isnan(trees["confidence"])  # a tree that a user added is only a point
    crowns = trees if has_box.all() else {name: column[has_box] for name, column in trees.items()}
    rings = np.concatenate(corners).reshape(-1, 4, 2)[has_box][:, [0, 1, 2, 3, 0]]
    yield LayerData("crowns", crowns, ("id", *image_key), "Polygon", _encode_wkb(_QUADRILATERAL, rings))
    if survey.plots:
        plots, shapes = tables.build_plot_table(survey)
        plots, wkb = tables.deduplicate_columns(plots), shapely.to_wkb(shapes)
        yield LayerData("plots", plots, ("plot", *image_key), "MultiPolygon", wkb, is_single, is_summary=True)
    checks, shapes = tables.build_patch_table(survey.result) if is_single else ({}, np.empty(0))
    if checks:
        yield LayerData("checks", checks, ("id",), "MultiPolygon", shapely.to_wkb(shapes), is_editable=True)
    if gaps := tables.build_gap_table(survey):
        yield LayerData("gaps", gaps, (), "Point", encode_points(gaps))
    yield LayerData("images", tables.deduplicate_columns(tables.build_image_table(survey)), ("file",), is_summary=True)


def encode_points(table: Table) -> np.ndarray:
    return _encode_wkb(_POINT, np.column_stack([table["lon"], table["lat"]]))


def _encode_wkb(layout: tuple[np.dtype, bytes], points: np.ndarray) -> np.ndarray:
    """Write well-known binary directly. Building a million Shapely objects would dominate an export's memory."""
    dtype, header = layout
    records = np.empty(len(points), dtype)
    records["head"], records["points"] = header, points
    return records.view(f"V{dtype.itemsize}").astype(object)


def _write_layer(layer: LayerData, path: Path) -> None:
    import pyogrio

    columns = [_cast_column(name, column) for name, column in layer.table.items()]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # `write_layers` checks what GDAL warns of
        pyogrio.raw.write(
            path,
            layer.wkb,
            [values for values, _ in columns],
            list(layer.table),
            field_mask=[is_null for _, is_null in columns],
            layer=layer.name,
            geometry_type=layer.geometry_type,
            crs="EPSG:4326",
            promote_to_multi=layer.geometry_type == "MultiPolygon",
            dataset_options={"VERSION": "1.2"},  # older QGIS and GDAL warn about later versions
        )


def _cast_column(name: str, column: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a column in the one type that holds all its values, and its null mask if it needs one."""
    if column.dtype != object or name in _TEXT_COLUMNS:
        return column, None
    is_null = np.equal(column, None)  # type: ignore[call-overload]
    types = set(map(type, column[~is_null])) or {int if name.partition(":")[0] in _INTEGER_COLUMNS else float}
    if str in types or (bool in types and len(types) > 1):
        return np.where(is_null, None, column.astype(str)), None  # type: ignore[call-overload]
    return np.where(is_null, 0, column).astype(np.result_type(*types)), is_null
