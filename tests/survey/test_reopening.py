"""A GeoPackage that was edited in a GIS, and counted again."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pyogrio
import pytest
import shapely

from crowncount import BadInput, Survey, open_survey, save
from crowncount.cli import main
from tests.support.images import write_geotiff
from tests.support.models import draw_markers, make_lattice
from tests.support.surveys import make_plots, make_random_points, make_result


def edit_layer(path, layer, apply_change):
    """Rewrite a layer, after `change` has had its rows: dicts, with the shape under None."""
    metadata, _, wkb, columns = pyogrio.raw.read(path, layer=layer)
    fields = metadata["fields"].tolist()
    rows = [dict(zip([None, *fields], row, strict=True)) for row in zip(shapely.from_wkb(wkb), *columns, strict=True)]
    apply_change(rows)
    values = [
        np.array([row.get(name) for row in rows], object if column.dtype == object else float)
        for name, column in zip(fields, columns, strict=True)
    ]
    shapes = shapely.to_wkb([row[None] for row in rows])
    pyogrio.raw.write(
        path, shapes, values, fields, layer=layer, geometry_type=metadata["geometry_type"], crs=metadata["crs"]
    )


def mark_checked(rows):
    for row in rows:
        row["checked"] = True


@pytest.fixture
def saved(tmp_path):
    result = make_result(make_random_points(600))
    plots = make_plots(result, {"a": {"year": 2019, "Count": "many"}}, a=(0, 0, 3000, 1500), b=(0, 1500, 3000, 3000))
    save(result := result.with_plots(plots).with_patches(21, seed=0), path := tmp_path / "site.gpkg")
    return result, path


def test_an_untouched_file_is_the_survey_that_was_saved(saved):
    result, path = saved
    reopened = open_survey(path).result
    assert reopened.to_dict() == result.to_dict() and reopened.review == result.review
    assert (
        dict(zip(*map(pyogrio.read_info(path, "checks").get, ("fields", "dtypes")), strict=True))["checked"] == "bool"
    )


def test_edits_to_trees_become_corrections_and_survive_another_save(saved):
    result, path = saved

    def make_point(x, y):
        return shapely.Point(result.ground.to_lonlat(np.array([[x, y]]))[0])

    def apply_change(rows):
        rows[1][None], rows[2]["species"], rows[3]["species"] = make_point(5, 6), "Ölpalme", " Tree"
        rows[:1] = [
            rows[4] | {None: make_point(7, 8)},
            {None: make_point(9, 10), "species": "PALM"},
            {None: make_point(11, 12)},
        ]

    edit_layer(path, "trees", apply_change)
    edited = open_survey(path).result
    assert [(edit.op, edit.id, edit.x and round(edit.x), edit.species) for edit in edited.review.edits] == [
        ("remove", 1, None, None),
        ("move", 2, 5, None),
        ("rename", 3, None, "Ölpalme"),
        ("add", 601, 7, "tree"),
        ("add", 602, 9, "PALM"),
        ("add", 603, 11, "tree"),
    ]
    assert edited.counts == {"tree": 600, "palm": 1, "Ölpalme": 1}
    save(edited, path)
    assert open_survey(path).result.review == edited.review


def test_checked_patches_give_an_estimate_and_deleted_patch_is_skipped(saved):
    _, path = saved
    edit_layer(path, "checks", lambda rows: mark_checked(rows) or rows.pop(0))
    result = open_survey(path).result
    assert [patch.state for patch in result.review.patches] == ["skipped"] + ["checked"] * 20
    assert result.estimate["low"] < 600 < result.estimate["high"]


def test_a_patch_that_was_moved_is_refused(saved):
    edit_layer(saved[1], "checks", lambda rows: rows[0].update({None: rows[1][None]}))
    with pytest.raises(BadInput, match="moved or reshaped"):
        open_survey(saved[1])


def test_plots_that_were_edited_are_counted(saved):
    edit_layer(saved[1], "plots", lambda rows: rows.pop() and rows[0].update(plot="north"))
    (plot,) = open_survey(saved[1]).result.plot_summaries()
    assert (plot["name"], plot["fields"]) == ("north", {"year": 2019, "Count": "many"})


def test_save_refuses_to_discard_corrections(saved):
    result, path = saved
    edit_layer(path, "checks", mark_checked)
    with pytest.raises(BadInput, match="would be lost"):
        save(result, path)
    checked_survey = open_survey(path)
    with closing(sqlite3.connect(path)) as qgis:
        qgis.executescript("PRAGMA journal_mode = WAL; CREATE TABLE scratch (x); DROP TABLE scratch")
        with pytest.raises(BadInput, match="open in another program"):
            save(checked_survey, path)


def test_other_files_are_refused_with_the_remedy(saved, tmp_path):
    with closing(sqlite3.connect(saved[1])) as database:
        database.execute("DROP TABLE crowncount_survey")
    (tmp_path / "text.gpkg").write_text("not a database")
    for path in (saved[1], tmp_path / "text.gpkg"):
        with pytest.raises(BadInput, match="holds no survey"):
            open_survey(path)


def test_a_set_opens_again_with_its_failures(tmp_path, marker_detector):
    rasters = [
        write_geotiff(tmp_path / f"{count}.tif", draw_markers((64, 64), make_lattice(count))) for count in (1, 2)
    ]
    plots = make_plots(make_result([]), a=(0, 0, 30, 64), b=(30, 0, 64, 64))
    outcomes = marker_detector.detect_many([*rasters, tmp_path / "none.tif"], plots=plots)
    save(Survey.of_set(outcomes), path := tmp_path / "a.gpkg")
    edit_layer(path, "trees", lambda rows: rows.pop())
    survey = open_survey(path)
    assert [result.count for result in survey.results] == [1, 1] and len(survey.failures) == 1
    save(survey, path)
    assert open_survey(path).results[0].file_warnings == ()
    edit_layer(path, "crowns", lambda rows: rows.pop())
    edit_layer(path, "plots", lambda rows: rows[0].update({None: rows[0][None].buffer(1e-5)}))
    crowns_warning, plots_warning = open_survey(path).results[0].file_warnings
    assert "'crowns', which is not read" in crowns_warning and "'plots' are not read" in plots_warning


def test_detect_check_and_recount_on_the_command_line(tmp_path, markers, capfd, monkeypatch):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as end:
            main(list(map(str, arguments)))
        return end.value.code, *capfd.readouterr()

    monkeypatch.chdir(tmp_path)
    write_geotiff(tmp_path / "a.tif", draw_markers((640, 640), make_lattice(361)))
    detect = "detect", "a.tif", "--model", markers, "--checks", 20, "-o"
    assert "--checks takes" in run_command(*detect, "a.csv")[2]
    assert "the model's own count, unchecked" in run_command(*detect, "a.gpkg")[1]
    edit_layer("a.gpkg", "checks", mark_checked)
    assert "would be lost" in run_command(*detect, "a.gpkg")[2]
    body = json.loads(run_command("recount", "a.gpkg", "--format", "json")[1])
    assert body["estimate"]["low"] < body["count"] == 361 < body["estimate"]["high"]
    assert "within 5%, check about" in run_command("recount", "a.gpkg", "--precision", "5%")[1]
    status, printed, _ = run_command(
        "recount", "a.gpkg", "--checks", 3, "--image", "a.tif", "-o", "a.gpkg", "-o", "a.jpg"
    )
    assert status == 0 and "from 20 checked patches" in printed
    assert [patch.state for patch in open_survey("a.gpkg").result.review.patches] == ["checked"] * 20 + ["open"] * 3


def test_edited_plots_are_not_overwritten(saved):
    result, path = saved
    edit_layer(path, "plots", lambda rows: rows.pop())
    with pytest.raises(BadInput, match="corrections"):
        save(result, path)
    save(open_survey(path), path)
    assert open_survey(path).plots.names == ("a",)
