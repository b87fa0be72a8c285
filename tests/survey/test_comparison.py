"""Comparing two surveys of one site."""

import json
from dataclasses import replace

import numpy as np
import pyogrio
import pytest
import shapely

from crowncount import BadInput, Change, compare, save
from crowncount.cli import main
from crowncount.engines.probe import draw_canopy
from tests.support.images import make_north_up_transform, write_geotiff
from tests.support.surveys import make_plots, make_random_points, make_result

GRID = np.indices((40, 40)).reshape(2, -1).T * 50.0 + 400


def move_points(points, shift=(42, -31), warp=12, noise=1.5):
    """Shift and warp points, in pixels of 10 cm, as a second flight does."""
    waves = np.column_stack([np.sin(points[:, 1] / 900), np.cos(points[:, 0] / 900)])
    return points + shift + warp * waves + np.random.default_rng(1).normal(0, noise, points.shape)


def get_ids(comparison, status):
    return [tree["id"] for tree in comparison.trees if tree["status"] == status]


@pytest.mark.parametrize("points", [GRID, GRID[np.arange(1600) % 37 > 0], make_random_points(900, size=2600) + 200])
def test_shifted_and_warped_survey_is_matched_tree_by_tree(points):
    is_isolated = np.sort(np.linalg.norm(points[:, None] - points, axis=2))[:, 1] > 35
    lost_rows = np.flatnonzero(is_isolated)[[30, 200, 333]]
    after_points = np.vstack([np.delete(move_points(points), lost_rows, 0), [(2900, 2900)]])
    comparison = compare(make_result(points), make_result(after_points))
    assert get_ids(comparison, "lost") == (lost_rows + 1).tolist()
    assert get_ids(comparison, "new") == [len(points) + 1] and comparison.counts["uncertain"] == 0
    assert 4.2 < comparison.shift_m["east"] < 5.5 and 2 < comparison.shift_m["north"] < 4
    assert not any("another row" in warning for warning in comparison.warnings)


def test_featureless_grid_takes_the_smallest_shift_with_a_warning():
    points = np.indices((60, 60)).reshape(2, -1).T * 50.0 + 25
    comparison = compare(make_result(points), make_result(points + 10))
    assert comparison.shift_m["east"] == pytest.approx(1, abs=0.05) and comparison.counts["matched"] == 3600
    assert any("another row" in warning for warning in comparison.warnings)


def test_low_scores_and_corrections_decide_unmatched_trees():
    before_scores, after_scores = np.full((2, 1600), 0.9)
    after_scores[0], before_scores[[1, 2]] = 0.3, 0.51
    after_scores[1::2] -= 0.1  # scores vary between flights, so a tree at the threshold may be missed by chance
    after_points = move_points(GRID)
    before, after = (
        make_result(GRID, confidences=before_scores),
        make_result(np.delete(after_points, [1, 2], 0), confidences=np.delete(after_scores, [1, 2])),
    )
    x, y = after_points[2]
    after = after.corrected([Change(op="add", x=x, y=y, species="tree"), Change(op="remove", id=1599)], "Ann")
    assert [(tree["status"], tree["evidence"]) for tree in compare(before, after).trees[:3]] == [
        ("matched", "low_confidence"),
        ("uncertain", None),
        ("lost", "user"),
    ]


def test_only_common_ground_is_compared_and_plots_have_figures():
    before, after = make_result(GRID), make_result(GRID[GRID[:, 0] < 1500] + 5, empty=shapely.box(1490, 0, 3000, 3000))
    after = replace(after, detections=replace(after.detections, boxes=after.boxes + np.array([-2, -2, 2, 2])))
    comparison = compare(before, after.with_plots(make_plots(after, west=(0, 0, 930, 3000))))
    assert comparison.counts == {"matched": 880, "lost": 0, "new": 0, "uncertain": 0}
    assert comparison.not_compared == {"before": 720, "after": 0}
    (plot,) = comparison.plots
    assert (plot["name"], plot["counts"]["matched"], plot["change_crown_m"]) == ("west", 440, 0.4)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_surveys_with_few_trees_are_compared(count):
    before, after = make_result(GRID[:5]), make_result(GRID[:count] + 8)
    assert compare(before, after).counts == {"matched": count, "lost": 5 - count, "new": 0, "uncertain": 0}
    assert compare(after, before).counts == {"matched": count, "lost": 0, "new": 5 - count, "uncertain": 0}


def test_what_an_old_survey_lacks_is_named():
    after = make_result(GRID)
    before = replace(after, area_ha=4.0, min_confidence=0.5)  # part of its image was empty
    comparison = compare(before, after)
    assert comparison.counts["matched"] == 1600
    assert all(text in " ".join(comparison.warnings) for text in ("outline", "no detections below its threshold"))


def test_surveys_of_different_sites_are_refused():
    with pytest.raises(BadInput, match="cannot be aligned"):
        compare(make_result(make_random_points(900)), make_result(make_random_points(900, seed=1)))


def test_imagery_tells_a_missed_tree_from_a_lost_one_on_the_command_line(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = draw_canopy(600, 600, seed=5, spacing=25)
    points = np.indices((10, 10)).reshape(2, -1).T * 50 + 70 + np.random.default_rng(0).integers(-8, 8, (100, 2))
    write_geotiff(tmp_path / "before.tif", pixels, transform=make_north_up_transform(0.1))
    x, y = points[55]
    pixels[y - 16 : y + 16, x - 16 : x + 16] = np.random.default_rng(0).integers(100, 140, (32, 32, 3))
    write_geotiff(tmp_path / "after.tif", (np.roll(pixels, 20, axis=1) * 0.8).astype(np.uint8))
    save(replace(make_result(points, (600, 600)), file=tmp_path / "before.tif"), "before.gpkg")
    save(make_result(np.delete(points, [44, 55], 0) + np.array([20, 0]), (600, 600)), "after.gpkg")
    with pytest.raises(SystemExit, match="0"):
        outputs = "-o", "changes.gpkg", "-o", "report.html", "-o", "changes.csv", "--format", "json"
        main(["compare", "before.gpkg", "after.gpkg", "--after-image", "after.tif", *outputs])
    trees = json.loads(capfd.readouterr().out)["trees"]
    assert [(trees[row]["status"], trees[row]["evidence"]) for row in (44, 55)] == [
        ("matched", "imagery"),
        ("lost", "imagery"),
    ]
    assert pyogrio.read_info("changes.gpkg")["features"] == 100
    report = (tmp_path / "report.html").read_text()
    assert "Change since the earlier survey" in report and f"{trees[55]['lat']:.6f}" in report
