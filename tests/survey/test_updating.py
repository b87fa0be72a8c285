"""Saving a survey into its existing GeoPackage preserves the data that a user added to the file."""

import json
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from pyproj import Transformer

from crowncount import BadInput, Change, open_survey, save
from crowncount.survey.export.updating import ARCHIVE_TABLE, register_spatial_functions
from tests.support.images import UTM, make_north_up_transform
from tests.support.surveys import make_plots, make_random_points, make_result

OWN_TABLES = "trees", "crowns", "plots", "checks", "images", "crowncount_survey", "gpkg_contents", "gpkg_ogr_contents"


def run_sql(path, statement, *parameters):
    with closing(sqlite3.connect(path)) as database, database:
        register_spatial_functions(database)
        return database.execute(statement, parameters).fetchall()


def encode_point(result, x, y):
    return b"GP\0\1" + struct.pack("<i", 4326) + shapely.Point(result.ground.to_lonlat(np.array([[x, y]]))[0]).wkb


def dump_user_tables(path):
    objects = run_sql(path, "SELECT name, type, sql FROM sqlite_master WHERE name NOT IN ('sqlite_sequence')")
    return {
        name: (sql, kind == "table" and run_sql(path, f'SELECT * FROM "{name}"'))
        for name, kind, sql in objects
        if name not in OWN_TABLES and not name.startswith("rtree_")
    }


def draw_more_patches(path):
    save(open_survey(path).result.with_patches(2), path)


@pytest.fixture
def result():
    result = make_result(make_random_points(300))
    return result.with_plots(make_plots(result, a=(0, 0, 3000, 1500), b=(0, 1500, 3000, 3000))).with_patches(2, seed=0)


@pytest.fixture
def path(result, tmp_path):
    save(result, tmp_path / "site.gpkg")
    return tmp_path / "site.gpkg"


def test_other_tables_rasters_views_and_metadata_are_preserved(path):
    grid = {"crs": UTM, "transform": make_north_up_transform(0.1), "dtype": "uint8"}
    with rasterio.open(path, "w", "GPKG", 8, 8, 1, **grid, APPEND_SUBDATASET="YES", RASTER_TABLE="backdrop") as raster:
        raster.write(np.full((1, 8, 8), 7, np.uint8))
    pyogrio.raw.write(
        path, None, [np.array(["<qgis/>"], object)], ["styleQML"], layer="layer_styles", metadata={"a": "b"}
    )
    run_sql(path, "CREATE TABLE qgis_projects AS SELECT 'site' AS name, x'0102' AS content")
    run_sql(path, "CREATE VIEW tall AS SELECT id FROM trees")
    before = dump_user_tables(path)
    draw_more_patches(path)
    assert len(open_survey(path).result.review.patches) == pyogrio.read_info(path, "checks")["features"] == 4
    assert dump_user_tables(path) == before and {"backdrop", "gpkg_metadata", "tall"} <= before.keys()


def test_user_column_named_like_an_estimate_is_preserved(path):
    run_sql(path, 'ALTER TABLE plots ADD COLUMN "high: fire risk" INTEGER DEFAULT 1')
    draw_more_patches(path)
    assert run_sql(path, 'SELECT plots."high: fire risk" FROM plots') == [(1,), (1,)]


def test_user_columns_stay_with_their_trees(result, path):
    run_sql(path, "ALTER TABLE trees ADD COLUMN note TEXT")
    run_sql(path, "UPDATE trees SET note = 'tree ' || id")
    run_sql(path, "UPDATE trees SET crown_m = 9.5 WHERE id = 7")
    run_sql(path, "DELETE FROM trees WHERE id = 1")
    run_sql(path, "UPDATE trees SET geom = ? WHERE id = 2", encode_point(result, 5, 6))
    run_sql(path, "INSERT INTO trees (geom, id, note) VALUES (?, 3, 'copy')", encode_point(result, 7, 8))
    run_sql(path, "INSERT INTO trees (geom, species, note) VALUES (?, 'Oak', 'new')", encode_point(result, 9, 2000))
    changes = [Change(op="move", id=4, x=50, y=60), Change(op="add", x=70, y=80, species="elm")]
    save(expected := open_survey(path).result.corrected(changes, "Ann"), path)

    rows = run_sql(path, "SELECT id, note FROM trees WHERE fid < 5 OR fid > 300 ORDER BY fid")
    assert rows == [(2, "tree 2"), (3, "tree 3"), (4, "tree 4"), (301, "copy"), (302, "new"), (303, None)]
    assert run_sql(path, "SELECT crown_m FROM trees WHERE id = 7") == [(9.5,)]
    assert run_sql(path, 'SELECT "count: Oak" FROM plots') == [(0,), (1,)]
    assert open_survey(path).result.review == expected.review
    lon, lat = expected.lonlat[expected.ids == 4][0]
    for layer in ("trees", "crowns"):  # a query by bounding box uses the spatial index
        assert (
            4
            in pyogrio.raw.read(path, layer, columns=["id"], bbox=(lon - 1e-6, lat - 1e-6, lon + 1e-6, lat + 1e-6))[3][
                0
            ]
        )


def test_rows_without_geometry_are_reported_and_preserved(path):
    run_sql(path, "INSERT INTO trees (species) VALUES ('Oak'), ('Elm')")
    draw_more_patches(path)
    reopened = open_survey(path).result
    assert reopened.count == 300 and any("2 rows have no geometry" in warning for warning in reopened.warnings)
    assert len(run_sql(path, "DELETE FROM trees WHERE geom ISNULL RETURNING fid")) == 2
    assert not open_survey(path).result.warnings


def test_user_values_of_a_removed_row_are_archived_and_user_rows_stay(path, caplog):
    run_sql(path, "ALTER TABLE crowns ADD COLUMN note TEXT")
    run_sql(path, "UPDATE crowns SET note = 'storm' WHERE id = 1")
    run_sql(path, "INSERT INTO crowns (geom, note) SELECT geom, 'drawn' FROM plots LIMIT 1")
    run_sql(path, "DELETE FROM trees WHERE id IN (1, 2)")
    draw_more_patches(path)
    ((layer, fields),) = run_sql(path, f"SELECT layer, fields FROM {ARCHIVE_TABLE}")
    assert (layer, json.loads(fields)["note"]) == ("crowns", "storm") and ARCHIVE_TABLE in caplog.text
    assert run_sql(path, "SELECT count(*), max(note) FROM crowns") == [(299, "drawn")]


def test_conflicts_with_user_data_are_refused_and_leave_the_file_unchanged(result, path):
    run_sql(path, "ALTER TABLE plots ADD COLUMN \"COUNT: oak\" TEXT DEFAULT 'many'")
    before = path.read_bytes()
    with pytest.raises(BadInput, match=r"in 'plots' \(COUNT: oak\) with names"):
        save(result.corrected([Change(op="rename", id=1, species="Oak")], "Ann"), path)
    with pytest.raises(BadInput, match="describe an earlier survey"):
        save(make_result(make_random_points(5)), path)
    assert path.read_bytes() == before


def test_another_survey_replaces_the_layers_and_keeps_other_tables(path):
    run_sql(path, "CREATE TABLE notes AS SELECT 'mine'")
    save(other := make_result(make_random_points(5, seed=1)), path)
    assert open_survey(path).result.to_dict() == other.to_dict()
    assert run_sql(path, "SELECT * FROM notes") == [("mine",)] and run_sql(path, "SELECT count(*) FROM crowns") == [
        (5,)
    ]


def test_user_plots_layer_in_another_crs_is_updated_in_that_crs(result, tmp_path):
    save(result.with_plots(None), path := tmp_path / "site.gpkg")
    to_utm = Transformer.from_crs("EPSG:4326", UTM, always_xy=True).transform
    shapes = shapely.to_wkb(shapely.transform(result.plot_map.plots.shapes[:1], to_utm, interleaved=False))
    pyogrio.raw.write(
        path, shapes, [np.array(["a"], object)], ["name"], layer="plots", geometry_type="Polygon", crs=UTM
    )
    draw_more_patches(path)
    save(open_survey(path).result.with_plots(result.plot_map.plots), path)
    assert run_sql(path, "SELECT name, plot FROM plots") == [("a", "a"), (None, "b")]
    assert [plot["count"] for plot in open_survey(path).result.plot_summaries()] == [
        len(plot.trees) for plot in result.plots
    ]


@pytest.mark.parametrize("values", [[True, False, None], [1, None, 2.5], [True, 2, None], ["x", 1, None]])
def test_plot_fields_with_nulls_do_not_count_as_edits(tmp_path, values):
    result = make_result(make_random_points(30))
    fields = {name: {"value": value} for name, value in zip("abc", values, strict=True)}
    result = result.with_plots(make_plots(result, fields, a=(0, 0, 9, 9), b=(9, 0, 99, 9), c=(99, 0, 999, 9)))
    for _ in range(2):
        save(result, tmp_path / "site.gpkg")
    assert repr(open_survey(tmp_path / "site.gpkg").plots.fields["value"]) == repr(values)
