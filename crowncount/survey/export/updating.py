"""Updating a survey's existing GeoPackage without touching the data that a user has added to it.

Only crowncount's own layers are changed, and only their own rows and columns. Each row in the file is matched to a row
of the survey and updated in place, so that its feature id and the user's columns stay with the same tree or plot. The
layers of the survey that the file last stored are the base of a three-way merge: they show which rows and columns are
crowncount's, and which values have changed since. Other tables, styles and metadata are never read or written.
"""

import json
import logging
import sqlite3
import struct
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from scipy.spatial import KDTree

from crowncount.errors import BadInput
from crowncount.names import format_truncated_list
from crowncount.survey.export.geopackage import STORED_TABLE, LayerData, build_layers, read_layer, write_layers
from crowncount.survey.geo.vectors import VectorFeatures
from crowncount.survey.inventory import stored
from crowncount.survey.inventory.survey import Survey

log = logging.getLogger("crowncount.survey")
ARCHIVE_TABLE = "crowncount_removed_rows"
_ESTIMATE_PREFIXES = "estimate: ", "low: ", "high: "  # each followed by a species
_ENVELOPE_BYTES = 0, 32, 48, 48, 64  # in a geometry's header, by its envelope code


def update_geopackage(path: Path, previous: Survey, survey: Survey) -> None:
    """Change the file at `path`, which stores `previous`, to store `survey`. The caller passes a temporary copy."""
    import pyogrio

    old_layers, new_layers = ({layer.name: layer for layer in build_layers(item)} for item in (previous, survey))
    existing = {name.lower() for name, _ in pyogrio.list_layers(path)}
    is_same_survey = have_same_detections(previous, survey)
    species = {name for result in previous.results for name in result.classes}
    estimate_columns = {prefix + name for prefix in _ESTIMATE_PREFIXES for name in species}
    with closing(sqlite3.connect(path)) as database:
        register_spatial_functions(database)
        for name in sorted(existing & {*old_layers, *new_layers}):
            with database:
                update = _LayerUpdate(database, path, old_layers.get(name), new_layers.get(name), estimate_columns)
                update.apply_changes(is_same_survey)
        with database:
            database.execute(f"UPDATE {STORED_TABLE} SET content = ?", [stored.to_bytes(survey)])
    write_layers([layer for name, layer in new_layers.items() if name not in existing], path)


def have_same_detections(first: Survey, second: Survey) -> bool:
    """Return whether an id denotes the same tree in both surveys."""
    return len(first.results) == len(second.results) and all(
        np.array_equal(one.detections.boxes, other.detections.boxes)
        for one, other in zip(first.results, second.results, strict=True)
    )


class _LayerUpdate:
    """The update of one layer from `old` to `new`. Either is None if that version of the survey has no such layer."""

    def __init__(
        self,
        database: sqlite3.Connection,
        path: Path,
        old: LayerData | None,
        new: LayerData | None,
        estimate_columns: set[str],
    ) -> None:
        """`estimate_columns` are crowncount's even if `old` lacks them: an earlier release may have written them."""
        import pyogrio

        layer = new or old
        assert layer
        self._database, self._path, self._name = database, path, layer.name
        self._old, self._new = old or layer.without_data(), new or layer.without_data()
        self._is_user_layer, self._estimate_columns = old is None, estimate_columns
        self._features = read_layer(path, layer.name, list(layer.key))
        self._crs = pyogrio.read_info(path, layer.name)["crs"]
        self._fids = np.array(self._features.numbers, np.int64)
        self._old_rows, self._new_rows = _match_rows(self._features, self._old), _match_rows(self._features, self._new)
        self._columns = [row[1] for row in database.execute(f"PRAGMA table_info({layer.name})")]
        geometry: tuple[str, str, int] = database.execute(
            "SELECT column_name, geometry_type_name, srs_id FROM gpkg_geometry_columns WHERE lower(table_name) = ?",
            [layer.name],
        ).fetchone() or ("", "", 0)
        self._geometry_column, self._geometry_type, self._srs_id = geometry
        (fid_column,) = database.execute("SELECT name FROM pragma_table_info(?) WHERE pk", [layer.name]).fetchone()
        own = {name.lower() for name in (*self._old.table, *layer.key, fid_column, self._geometry_column or "")}
        self._user_columns = [
            name for name in self._columns if name.lower() not in own and name not in estimate_columns
        ]

    def apply_changes(self, is_same_survey: bool) -> None:
        self._check_conflicts(is_same_survey)
        is_owned = (self._old_rows >= 0) | self._new.is_editable
        self._remove_rows(np.flatnonzero(is_owned & (self._new_rows < 0)))
        added_columns = self._alter_columns()
        self._update_rows(added_columns)
        self._insert_rows(np.setdiff1d(np.arange(self._new.row_count), self._new_rows))
        self._database.execute(  # a reader recomputes a null extent
            "UPDATE gpkg_contents SET min_x = NULL, min_y = NULL, max_x = NULL, max_y = NULL, "
            "last_change = strftime('%Y-%m-%dT%H:%M:%fZ', 'now') WHERE lower(table_name) = ?",
            [self._name],
        )

    def _check_conflicts(self, is_same_survey: bool) -> None:
        prefix = f"{self._path.name} holds"
        if self._is_user_layer and len(self._fids) and self._name != "plots":  # a user's `plots` is read as the plots
            raise BadInput(f"{prefix} a layer of your own named '{self._name}'. Rename it, or choose another output.")
        filled = [
            name
            for name in self._user_columns
            if self._database.execute(
                f"SELECT 1 FROM {self._name} WHERE {_quote_identifier(name)} NOTNULL LIMIT 1"
            ).fetchone()
        ]
        if filled and not is_same_survey:
            raise BadInput(
                f"{prefix} fields of your own in '{self._name}' ({format_truncated_list(filled)}), which describe an "
                "earlier survey and would be lost. Choose another name."
            )
        new_names = {name.lower() for name in self._new.table}
        if conflicts := [name for name in filled if name.lower() in new_names]:
            raise BadInput(
                f"{prefix} fields of your own in '{self._name}' ({format_truncated_list(conflicts)}) with names that "
                "crowncount now needs. Rename them, or choose another output."
            )

    def _remove_rows(self, indexes: np.ndarray) -> None:
        """Delete rows that the survey no longer has. Those with values in a user's columns are archived first."""
        archived = []
        selection = ", ".join(["rowid", *map(_quote_identifier, self._columns)])
        for fid, shape in zip(self._fids[indexes].tolist(), self._features.shapes[indexes], strict=True):
            _, *row = self._database.execute(f"SELECT {selection} FROM {self._name} WHERE rowid = ?", [fid]).fetchone()
            fields = {name: value for name, value in zip(self._columns, row, strict=True) if value is not None}
            if fields.keys() & self._user_columns:
                fields.pop(self._geometry_column, None)
                archived.append((self._name, shape and shape.wkt, json.dumps(fields, default=bytes.hex)))
            self._database.execute(f"DELETE FROM {self._name} WHERE rowid = ?", [fid])
        if not archived:
            return
        self._database.execute(
            f"CREATE TABLE IF NOT EXISTS {ARCHIVE_TABLE} "
            "(fid INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, layer TEXT, wkt TEXT, fields TEXT)"
        )
        self._database.execute(
            "INSERT OR IGNORE INTO gpkg_contents (table_name, data_type, identifier) VALUES (?, 'attributes', ?)",
            [ARCHIVE_TABLE, ARCHIVE_TABLE],
        )
        self._database.executemany(f"INSERT INTO {ARCHIVE_TABLE} (layer, wkt, fields) VALUES (?, ?, ?)", archived)
        message = "Rows of '%s' that hold your own values are no longer in the survey: %d moved to the table '%s'."
        log.warning(message, self._name, len(archived), ARCHIVE_TABLE)

    def _alter_columns(self) -> set[str]:
        """Drop crowncount's columns that are obsolete or have changed type, add the missing ones, and return those."""
        old_types, new_types = self._old.sql_types, self._new.sql_types
        present = {name.lower() for name in self._columns}
        for name in self._columns:
            is_own = name in old_types or name in self._estimate_columns
            if is_own and new_types and old_types.get(name) != new_types.get(name, ""):
                self._database.execute(f"ALTER TABLE {self._name} DROP COLUMN {_quote_identifier(name)}")
                present.remove(name.lower())
        added = [name for name in new_types if name.lower() not in present]
        for name in added:
            self._database.execute(f"ALTER TABLE {self._name} ADD COLUMN {_quote_identifier(name)} {new_types[name]}")
        return set(added)

    def _update_rows(self, added_columns: set[str]) -> None:
        """Write the values that differ from the base, so that a value which the user typed over is left alone."""
        matched = np.flatnonzero(self._new_rows >= 0)
        fids, old_rows, new_rows = self._fids[matched], self._old_rows[matched], self._new_rows[matched]
        has_base = old_rows >= 0
        for name in self._new.table:
            values, is_changed = self._new.get_values(name)[new_rows], np.ones(len(matched), bool)
            if name in self._old.table and name not in added_columns and not self._new.is_summary:
                is_changed[has_base] = self._old.get_values(name)[old_rows[has_base]] != values[has_base]
            self._write_column(name, values[is_changed], fids[is_changed])
        if self._old.wkb is not None and self._new.wkb is not None:
            is_changed = np.ones(len(matched), bool)
            is_changed[has_base] = self._old.wkb[old_rows[has_base]] != self._new.wkb[new_rows[has_base]]
            shapes = shapely.from_wkb(self._new.wkb[new_rows[is_changed]])
            distances = shapely.hausdorff_distance(shapes, self._features.shapes[matched[is_changed]])
            differs = distances > LayerData.TOLERANCE_DEG
            self._write_column(self._geometry_column, self._encode_shapes(shapes[differs]), fids[is_changed][differs])

    def _write_column(self, name: str, values: Sequence[Any] | np.ndarray, fids: np.ndarray) -> None:
        statement = f"UPDATE {self._name} SET {_quote_identifier(name)} = ? WHERE rowid = ?"
        self._database.executemany(statement, zip(values, fids.tolist(), strict=True))

    def _insert_rows(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        columns: dict[str, Any] = {name: self._new.get_values(name)[rows] for name in self._new.table}
        if self._new.wkb is not None:
            columns[self._geometry_column] = self._encode_shapes(shapely.from_wkb(self._new.wkb[rows]))
        names, placeholders = ", ".join(map(_quote_identifier, columns)), ", ".join("?" * len(columns))
        statement = f"INSERT INTO {self._name} ({names}) VALUES ({placeholders})"
        self._database.executemany(statement, zip(*columns.values(), strict=True))

    def _encode_shapes(self, shapes: np.ndarray) -> list[bytes]:
        """Encode GeoPackage geometries in the layer's CRS and geometry type, which a user may have changed."""
        if not len(shapes):
            return []
        if self._srs_id != 4326 and self._crs:
            shapes = VectorFeatures(self._features.name, shapes, {}, "EPSG:4326").reproject_shapes(self._crs)
        if self._geometry_type.upper().startswith("MULTI"):
            parts, owners = shapely.get_parts(shapes, return_index=True)
            collect = shapely.multipoints if self._new.geometry_type == "Point" else shapely.multipolygons
            shapes = collect(parts, indices=owners)
        header = b"GP\0\1" + struct.pack("<i", self._srs_id)  # version 1, little-endian, no envelope
        return [header + wkb for wkb in shapely.to_wkb(shapes)]


def _match_rows(features: VectorFeatures, layer: LayerData) -> np.ndarray:
    """Return the row of `layer` that each feature in the file represents, or -1.

    A feature matches by key and position together, then by position alone (a point that a user added or copied has no
    id of its own yet), then by key alone (a tree that has moved).
    """
    rows, is_free = np.full(len(features.shapes), -1), np.ones(layer.row_count, bool)
    if not (len(rows) and layer.row_count):
        return rows
    shapes = np.full(layer.row_count, None) if layer.wkb is None else shapely.from_wkb(layer.wkb)
    file_points, layer_points = (
        shapely.bounds(item).reshape(-1, 2, 2).mean(axis=1) for item in (features.shapes, shapes)
    )
    row_by_key = {key: row for row, key in enumerate(zip(*map(layer.get_values, layer.key), strict=True))}
    file_keys = zip(*(features.fields.get(name, [None] * len(rows)) for name in layer.key), strict=True)
    keyed_rows = np.array([row_by_key.get(key, -1) for key in file_keys]) if layer.key else rows.copy()

    def assign_rows(indexes: np.ndarray, candidates: np.ndarray) -> None:
        for index, row in zip(indexes.tolist(), candidates.tolist(), strict=True):
            if rows[index] < 0 and row >= 0 and is_free[row]:
                rows[index], is_free[row] = row, False

    tolerance_deg = layer.TOLERANCE_DEG * (1 if layer.key else 100)  # a gap shifts when its neighbours are edited
    is_unmoved = np.abs(file_points - layer_points[keyed_rows]).max(axis=1) <= tolerance_deg
    assign_rows(np.flatnonzero(is_unmoved), keyed_rows[is_unmoved])
    if layer.wkb is not None and is_free.any():
        unmatched, free_rows = np.flatnonzero(rows < 0), np.flatnonzero(is_free)
        nearby = KDTree(layer_points[free_rows]).query_ball_point(file_points[unmatched], tolerance_deg)
        assign_rows(np.repeat(unmatched, list(map(len, nearby))), free_rows[[row for near in nearby for row in near]])
    assign_rows(np.flatnonzero(rows < 0), keyed_rows[rows < 0])
    return rows


def register_spatial_functions(database: sqlite3.Connection) -> None:
    """Define the SQL functions that the triggers of a GeoPackage's spatial index call."""

    @lru_cache(maxsize=1)
    def decode_bounds(geometry: bytes) -> tuple[float, ...]:
        return shapely.from_wkb(geometry[8 + _ENVELOPE_BYTES[geometry[3] >> 1 & 7] :]).bounds

    database.create_function("ST_IsEmpty", 1, lambda geometry: geometry and geometry[3] >> 4 & 1, deterministic=True)
    for index, name in enumerate(("ST_MinX", "ST_MinY", "ST_MaxX", "ST_MaxY")):
        database.create_function(name, 1, lambda blob, index=index: decode_bounds(blob)[index], deterministic=True)


def _quote_identifier(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'
