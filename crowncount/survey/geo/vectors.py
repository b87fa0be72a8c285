"""Reads features from GeoJSON, KML, a GeoPackage or a Shapefile, without following links to other resources."""

import io
import json
import re
import sqlite3
import tempfile
import zipfile
import zlib
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import shapely
from lxml import etree
from pyproj import Transformer
from pyproj.exceptions import CRSError, ProjError

from crowncount.errors import BadInput, TooLarge
from crowncount.names import format_truncated_list

_SHAPEFILE, _SQLITE, _ZIP = b"\0\0\x27\x0a", b"SQLite format 3\0", b"PK\3\4"
_SHAPEFILE_PARTS = {".shp", ".shx", ".dbf", ".prj", ".cpg"}
_MAX_UNZIPPED_BYTES = 256 << 20
_MAX_VALUES, _MIN_FIELDS = 1_000_000, 30  # limits features times fields
_MAX_CROSSINGS = 300
_LONLAT = "OGC:CRS84"


@dataclass(frozen=True)
class VectorFeatures:
    name: str  # the file's name in messages
    shapes: np.ndarray
    fields: dict[str, list[Any]]
    crs: str
    warnings: tuple[str, ...] = ()
    numbers: tuple[int, ...] = ()  # each feature's 1-based index in the file

    def reproject_shapes(self, crs: str) -> np.ndarray:
        try:
            transformer = Transformer.from_crs(self.crs, crs, always_xy=True)
        except (CRSError, ProjError) as error:
            raise BadInput(f"{self.name} has a coordinate reference system that is unknown, or local.") from error
        points = shapely.get_coordinates(self.shapes)
        source = transformer.source_crs
        if source and source.is_geographic and not (np.abs(points) <= (360, 90)).all():
            raise BadInput(
                f"{self.name} should hold longitude and then latitude, and its coordinates are out of that range. "
                "Export it again with its coordinate reference system."
            )
        reprojected = shapely.transform(self.shapes, lambda xy: np.column_stack(transformer.transform(*xy.T.tolist())))
        if not np.isfinite(shapely.get_coordinates(reprojected)).all():
            raise BadInput(f"{self.name} has coordinates that lie outside its coordinate reference system.")
        return reprojected


def read_features(file: Path | bytes, name: str = "The vector file", layer: str | None = None) -> VectorFeatures:
    """Read a vector file. For a GeoPackage, `layer` defaults to the only layer, or the only polygon layer."""
    name = file.name if isinstance(file, Path) else name
    with np.errstate(invalid="ignore"):  # NaN is rejected below, without Shapely's warning
        features = _read_by_signature(file, name, layer)
    if not np.isfinite(shapely.get_coordinates(features.shapes)).all():
        raise BadInput(f"{name} has a coordinate that is not a finite number.")
    for index in np.flatnonzero((shapely.get_dimensions(features.shapes) == 2) & ~shapely.is_valid(features.shapes)):
        if _is_tangled(features.shapes[index]):
            raise BadInput(
                f"{name}: the outline of feature {index + 1} crosses itself many times. "
                "Put its points in order around the edge."
            )
    return _drop_empty_features(features)


def _drop_empty_features(features: VectorFeatures) -> VectorFeatures:
    keep_mask = shapely.get_num_coordinates(features.shapes) > 0
    numbers, warnings = np.arange(1, len(keep_mask) + 1), features.warnings
    if len(keep_mask) and not keep_mask.any():
        raise BadInput(f"{features.name} has no geometry in any of its features.")
    if skipped := numbers[~keep_mask].tolist():
        warnings += (
            f"{features.name}: features with no geometry were skipped (number {format_truncated_list(skipped)}).",
        )
    fields = {field: list(compress(values, keep_mask)) for field, values in features.fields.items()}
    shapes = features.shapes[keep_mask]
    return replace(
        features, shapes=shapes, fields=fields, warnings=warnings, numbers=tuple(numbers[keep_mask].tolist())
    )


def _is_tangled(shape: shapely.Geometry) -> bool:
    """Return whether a polygon has more self-intersections than edges, or more than `_MAX_CROSSINGS`.

    A digitising error or GPS noise causes a few. Unordered vertices cause quadratically many, whose repair takes hours
    and gives a meaningless shape.
    """
    polygons = shapely.get_parts(shapely.get_parts(shape))  # a collection may hold multipolygons
    points, rings = shapely.get_coordinates(shapely.get_rings(polygons), return_index=True)
    edges = shapely.linestrings(np.stack([points[:-1], points[1:]], axis=1)[rings[:-1] == rings[1:]])
    index, crossing_count = shapely.STRtree(edges), 0
    for start in range(0, len(edges), 16):  # in batches, to return early
        crossing_count += index.query(edges[start : start + 16], "crosses").shape[1]
        if crossing_count / 2 > min(len(edges), _MAX_CROSSINGS):  # both edges count each crossing
            return True
    return False


def _read_by_signature(file: Path | bytes, name: str, layer: str | None) -> VectorFeatures:
    try:
        data = file.read_bytes() if isinstance(file, Path) else file
    except OSError as error:
        raise BadInput(f"Cannot read {file!s}: {error.strerror}.") from error
    if not data:
        raise BadInput(f"{name} is empty.")
    if data.startswith(_SHAPEFILE):
        if isinstance(file, bytes):
            raise BadInput(f"{name} is a .shp alone. Send a .zip that holds its .shx, .dbf and .prj too.")
        return _read_shapefile(file.resolve(), name)
    if data.startswith(_SQLITE) and isinstance(file, Path) and "!" not in str(file.resolve()):
        return _read_geopackage(file.resolve(), name, layer)  # in place, to include QGIS's write-ahead log
    if not data.startswith((_SQLITE, _ZIP)):
        return _parse_kml(data, name) if b"<kml" in data[:2000].replace(b"\0", b"") else _parse_geojson(data, name)
    with tempfile.TemporaryDirectory() as directory:
        if data.startswith(_SQLITE):
            Path(directory, "layer.gpkg").write_bytes(data)
            return _read_geopackage(Path(directory, "layer.gpkg"), name, layer)
        path = _extract_layer(data, Path(directory), name)
        return _parse_kml(path.read_bytes(), name) if path.suffix == ".kml" else _read_shapefile(path, name)


def _extract_layer(data: bytes, directory: Path, name: str) -> Path:
    """Extract the only Shapefile of a zip, or the only KML file of a KMZ, and return its path."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        members = {PurePosixPath(member.filename.lower()): member for member in archive.infolist()}
        visible = [path for path in members if not path.name.startswith("._")]
        layers = [path for path in visible if path.suffix == ".shp"] or [
            path for path in visible if path.suffix == ".kml"
        ]
        if len(layers) != 1:
            raise BadInput(f"{name} is a zip of {len(layers)} Shapefiles or KML files, and must hold exactly one.")
        extension = layers[0].suffix
        suffixes = _SHAPEFILE_PARTS if extension == ".shp" else {extension}
        parts = {suffix: members[path] for suffix in suffixes if (path := layers[0].with_suffix(suffix)) in members}
        if sum(member.file_size for member in parts.values()) > _MAX_UNZIPPED_BYTES:
            raise TooLarge(f"{name} unpacks to over {_MAX_UNZIPPED_BYTES >> 20} MB.")
        for suffix, member in parts.items():
            content = archive.read(member)
            if suffix == ".shp" and not content.startswith(_SHAPEFILE):
                raise BadInput(f"The .shp in {name} is not a Shapefile.")
            (directory / f"layer{suffix}").write_bytes(content)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise BadInput(f"{name} is a zip that cannot be unpacked: it is damaged, or has a password.") from error
    return directory / f"layer{extension}"


def _read_shapefile(path: Path, name: str) -> VectorFeatures:
    """Read a Shapefile. Text is UTF-8 unless a .cpg file or the .dbf header declares an encoding."""
    sidecars = {part.suffix.lower(): part for part in path.parent.iterdir() if part.stem == path.stem}
    if ".shx" not in sidecars:
        raise BadInput(f"{name} needs its .shx beside it.")
    code_page = b""
    if ".dbf" in sidecars:
        with sidecars[".dbf"].open("rb") as table:
            code_page = table.read(30)[29:]
    return _read_with_gdal(path, name, encoding=None if ".cpg" in sidecars or any(code_page) else "UTF-8")


def _read_geopackage(path: Path, name: str, layer: str | None) -> VectorFeatures:
    """Read a GeoPackage table. Views are rejected, because GDAL would run a query that may never terminate."""
    # Without `immutable`, SQLite would create a write-ahead log even to read.
    access = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?{access}", uri=True)) as database:
            objects = "SELECT lower(name), type FROM sqlite_master WHERE type IN ('table', 'view') AND rootpage = 0"
            virtual_tables = dict(database.execute(objects))
            if any(
                table.startswith("gpkg") or (table.startswith("rtree") and type_name == "view")
                for table, type_name in virtual_tables.items()
            ):
                raise BadInput(f"{name} has SQL views in place of a GeoPackage's own tables.")
            layers = dict(database.execute("SELECT table_name, geometry_type_name FROM gpkg_geometry_columns"))
    except sqlite3.Error as error:
        raise BadInput(f"{name} is damaged, or is not a GeoPackage with a vector layer.") from error
    if layer is None:
        candidates = [table for table, type_name in layers.items() if "POLYGON" in str(type_name).upper()] or list(
            layers
        )
        if len(candidates) != 1:
            raise BadInput(
                f"{name} has {len(candidates)} candidate layers ({', '.join(map(str, candidates))}). Export one."
            )
        layer = str(candidates[0])
    if layer not in layers:
        raise BadInput(f"{name} has no layer '{layer}'. Its layers are {', '.join(map(str, layers))}.")
    if layer.lower() in virtual_tables:
        raise BadInput(f"The layer '{layer}' of {name} is an SQL view. Export it as a layer of its own.")
    return _read_with_gdal(path, name, layer=layer)


def _read_with_gdal(path: Path, name: str, layer: str | None = None, encoding: str | None = None) -> VectorFeatures:
    import pyogrio
    from pyogrio.errors import DataLayerError, DataSourceError

    try:
        metadata, _, geometry, columns = pyogrio.raw.read(path, layer, encoding, force_2d=True, datetime_as_string=True)
        if geometry is None:
            raise BadInput(f"{name} has no geometry.")
        shapes = shapely.from_wkb(geometry, on_invalid="fix")
    except UnicodeDecodeError as error:
        remedy = "Name its encoding, such as GBK or 1252, in a .cpg file beside the .shp."
        raise BadInput(f"The text in {name} is not UTF-8. {'Export it again.' if layer else remedy}") from error
    except (DataSourceError, DataLayerError, shapely.errors.ShapelyError) as error:
        raise BadInput(f"{name} is damaged or incomplete. Export it again.") from error
    if not metadata["crs"]:
        raise BadInput(f"{name} has no coordinate reference system. A Shapefile needs its .prj beside it.")
    return VectorFeatures(name, shapes, decode_fields(metadata, columns), metadata["crs"])


def decode_fields(metadata: dict[str, Any], columns: list[np.ndarray]) -> dict[str, list[Any]]:
    """Convert pyogrio's columns to lists. It reads a boolean column that has nulls as floats, which is reverted."""
    fields = {}
    for name, dtype, column in zip(metadata["fields"], metadata["dtypes"], columns, strict=True):
        fields[name] = column.tolist()
        if dtype == "bool":
            fields[name] = [bool(value) if value == value else None for value in fields[name]]
    return fields


def _parse_geojson(data: bytes, name: str) -> VectorFeatures:
    """Parse GeoJSON without GDAL, which would fetch the URL of a linked `crs`."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and error.pos > 0:
            raise BadInput(
                f"{name} is not valid GeoJSON: it breaks at line {error.lineno}, column {error.colno}."
            ) from error
        if isinstance(error, UnicodeDecodeError) and data.lstrip().startswith(b"{"):
            raise BadInput(f"The text in {name} is not UTF-8. Save it as UTF-8.") from error
        raise BadInput(f"{name} is not GeoJSON, KML, a GeoPackage or a Shapefile.") from error
    try:
        members = document["features"] if document["type"].lower() == "featurecollection" else [document]
        features = [member if member["type"].lower() == "feature" else {"geometry": member} for member in members]
        shapes = [shapely.geometry.shape(item["geometry"]) if item.get("geometry") else None for item in features]
        rows = [dict(feature.get("properties") or {}) for feature in features]
        for row, feature in zip(rows, features, strict=True):
            if "id" in feature:
                row.setdefault("id", feature["id"])
        crs = document["crs"]["properties"]["name"] if document.get("crs") else _LONLAT
        if not re.fullmatch(r"[\w:.]+", crs):
            raise BadInput(f"{name} is not valid GeoJSON: its crs is not a code such as EPSG:32611.")
        return _build_features(name, shapes, rows, crs)
    except KeyError as error:
        raise BadInput(f"{name} is not valid GeoJSON: it lacks {error}.") from error
    except OverflowError as error:
        raise BadInput(f"{name} has a coordinate that is not a finite number.") from error
    except (AttributeError, IndexError, RecursionError, TypeError, ValueError, shapely.errors.ShapelyError) as error:
        raise BadInput(f"{name} is not valid GeoJSON: a feature or its coordinates have the wrong form.") from error


def _parse_kml(data: bytes, name: str) -> VectorFeatures:
    """Parse the polygons of all placemarks. Points and lines are treated as features with no geometry."""

    def parse_ring(element: etree._Element) -> list[tuple[float, ...]]:
        points = re.sub(r"\s*,\s*", ",", element.text or "").split()
        return [tuple(map(float, point.split(",")[:2])) for point in points]

    shapes, rows = [], []
    try:
        for placemark in _parse_xml(data, name).iter("{*}Placemark"):
            polygons = [
                shapely.Polygon(
                    parse_ring(outer), [*map(parse_ring, polygon.iterfind("{*}innerBoundaryIs//{*}coordinates"))]
                )
                for polygon in placemark.iter("{*}Polygon")
                for outer in polygon.iterfind("{*}outerBoundaryIs//{*}coordinates")
            ]
            shapes.append(polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons))
            row = {entry.get("name"): entry.text for entry in placemark.iter("{*}SimpleData")}
            row |= {entry.get("name"): entry.findtext("{*}value") for entry in placemark.iter("{*}Data")}
            if title := placemark.findtext("{*}name"):
                row["name"] = title
            rows.append(row)
    except (TypeError, ValueError, shapely.errors.ShapelyError) as error:
        raise BadInput(
            f"{name} is not valid KML: the coordinates of placemark {len(shapes) + 1} have the wrong form."
        ) from error
    if shapes and all(shape.is_empty for shape in shapes):
        raise BadInput(f"{name} holds only pins or paths. Draw the outlines as polygons.")
    return _build_features(name, shapes, rows, _LONLAT)


def _parse_xml(data: bytes, name: str) -> etree._Element:
    """Parse XML, accepting undeclared namespace prefixes and leading white space as Google Earth does."""
    parser = etree.XMLParser(resolve_entities=False, recover=True)
    try:
        root = etree.fromstring(data.lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise BadInput(f"{name} is not valid KML: it breaks at line {error.lineno}.") from error
    if fatal := list(parser.error_log.filter_from_fatals()):  # an undeclared prefix is not fatal
        raise BadInput(f"{name} is not valid KML: it breaks at line {fatal[0].line}.")
    for element in root.iter(etree.Element):
        element.tag = re.sub(".*[}:]", "", str(element.tag))
    return root


def _build_features(name: str, shapes: list[Any], rows: list[dict[Any, Any]], crs: str) -> VectorFeatures:
    """Build columns from per-feature properties, keeping the most used fields so that memory stays bounded."""
    field_counts = Counter(field for row in rows for field in row)
    retained = dict(field_counts.most_common(max(_MAX_VALUES // max(len(rows), 1), _MIN_FIELDS)))
    fields = {str(field): [_to_scalar(row.get(field)) for row in rows] for field in field_counts if field in retained}
    warnings = (
        (f"{name} has {len(field_counts):,} fields. Only the {len(retained)} most used were read.",)
        if len(retained) < len(field_counts)
        else ()
    )
    return VectorFeatures(name, shapely.force_2d(np.array(shapes, object)), fields, crs, warnings)


def _to_scalar(value: Any) -> Any:
    """Return `value` as a scalar. Lists, objects and integers of over 63 bits become JSON text."""
    if isinstance(value, list | dict) or (isinstance(value, int) and abs(value) >= 1 << 63):
        return json.dumps(value, ensure_ascii=False)
    return value
