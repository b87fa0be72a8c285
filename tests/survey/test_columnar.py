"""GeoParquet and FlatGeobuf, as DuckDB and GeoPandas read them."""

import json
from dataclasses import replace
from pathlib import Path

import duckdb
import geopandas
import numpy as np
import pyarrow.parquet
import pytest

from crowncount import Change, Survey, save
from tests.support.surveys import MODEL, make_plots, make_random_points, make_result

PLOT_FIELDS = {"杉林": {"owner": "Ana", "age": 12, "thinned": True}}


def make_job_survey(points, job_id):
    result = make_result(points)
    result = result.with_plots(make_plots(result, PLOT_FIELDS, 杉林=(0, 0, 1500, 3000)))
    return Survey([result], job_id=job_id, job_metadata={"flight": "七"})


@pytest.mark.parametrize(("suffix", "read_file"), [(".parquet", geopandas.read_parquet), (".fgb", geopandas.read_file)])
@pytest.mark.parametrize("tree_count", [0, 10_050])
def test_geopandas_reads_trees_with_model_and_job(tmp_path, suffix, read_file, tree_count):
    survey = make_job_survey(make_random_points(tree_count), "a" * 32)
    save(survey, path := tmp_path / f"trees{suffix}")
    frame = read_file(path).sort_values("id")
    assert frame.crs.equals("EPSG:4326", ignore_axis_order=True)
    assert frame["id"].tolist() == survey.result.ids.tolist()
    np.testing.assert_allclose(frame.geometry.get_coordinates(), survey.result.lonlat, rtol=0, atol=1e-7)
    assert (frame["plot"] == "杉林").sum() == (frame["plot: age"] == 12).sum() == len(survey.result.plots[0].trees)
    provenance = frame[["job_id", "model", "model_sha256", "metadata"]].to_numpy().tolist()
    assert provenance == [["a" * 32, "made@1", MODEL.sha256, '{"flight": "七"}']] * tree_count


def test_duckdb_concatenates_files_whose_columns_are_empty(tmp_path):
    for job_id, points in {"empty": [], "outside": [(2000, 9)], "inside": [(9, 9), (99, 99)]}.items():
        save(make_job_survey(points, job_id), tmp_path / f"{job_id}.parquet")
    assert len({pyarrow.parquet.read_schema(path).remove_metadata() for path in tmp_path.iterdir()}) == 1
    query = (
        """SELECT job_id, "plot: owner", metadata->>'flight', count(*) FROM read_parquet(?) GROUP BY ALL ORDER BY 1"""
    )
    rows = duckdb.execute(query, [str(tmp_path / "*.parquet")]).fetchall()
    assert rows == [("inside", "Ana", "七", 2), ("outside", None, "七", 1)]


def test_set_has_file_names_null_confidences_and_warnings(tmp_path):
    corrected = make_result([(9, 9)]).corrected([Change(op="add", x=500, y=500, species="palm")], "ana")
    results = {"a.tif": make_result([(9, 9)]), "b.tif": corrected}
    survey = Survey.of_set((name, replace(result, file=Path(name))) for name, result in results.items())
    save(survey, tmp_path / "trees.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "trees.parquet")
    assert table["file"].to_pylist() == ["a.tif", "b.tif", "b.tif"]
    assert table["confidence"].to_pylist() == [0.9, 0.9, None]
    assert "job_id" not in table.column_names
    assert json.loads(table.schema.metadata[b"crowncount"])["warnings"] == survey.warnings
