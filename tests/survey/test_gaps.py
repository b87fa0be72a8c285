"""Missing trees in a planting."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial import KDTree

from crowncount import Change, open_survey, save
from crowncount.survey.imagery.canopy_grid import score_canopy
from crowncount.survey.planting.spacing import read_spacing
from crowncount.survey.records.grids import CanopyGrid
from tests.support.surveys import make_plots, make_random_points, make_result

STEPS = {"square": [[50, 0], [0, 50]], "triangular": [[50, 0], [25, 43.3]], "rows": [[30, 0], [0, 65]]}


def make_planting(pattern="square", bend=0.0, angle=0.3):
    """Return 30 rows of 30 trees, with Gaussian noise in their positions."""
    rng = np.random.default_rng(0)
    points = np.indices((30, 30))[::-1].reshape(2, -1).T @ np.array(STEPS[pattern], float)
    points[:, 1] += bend * np.sin(points[:, 0] / 400)
    rotated = points @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
    return rotated + rng.normal(0, 1.5, points.shape) + (700, 200)


def is_near(points, others):
    return KDTree(others).query(points)[0] < 12


@pytest.mark.parametrize(("pattern", "bend"), [("square", 0), ("triangular", 0), ("rows", 0), ("square", 120)])
def test_the_pattern_and_its_gaps_are_detected(pattern, bend):
    points = make_planting(pattern, bend)
    is_removed = np.random.default_rng(1).random(900) < 0.05
    gaps = make_result(points[~is_removed], gaps=True).gaps
    assert is_near(points[is_removed], gaps.points).mean() >= 0.95 and is_near(gaps.points, points[is_removed]).all()
    assert gaps.figures["pattern"] == pattern
    assert gaps.figures["spacing_m"] == pytest.approx(STEPS[pattern][0][0] / 10, rel=0.05)
    assert gaps.figures["stocked_share"] == pytest.approx(1 - is_removed.mean(), abs=0.005)


@pytest.mark.parametrize("rows", [[15], [14, 15]])
def test_road_is_not_reported_as_gaps(rows):
    points = make_planting("triangular")
    is_removed = np.isin(np.arange(900) // 30, rows) | (np.arange(900) == 95)
    assert is_near(make_result(points[~is_removed], gaps=True).gaps.points, points[[95]]).tolist() == [True]


def test_low_confidence_detection_marks_gap_uncertain():
    confidences = np.full(900, 0.9)
    confidences[100], confidences[500] = 0.3, 0.3
    body = make_result(np.delete(make_planting(), 700, 0), confidences=confidences[:899], gaps=True).to_dict()
    assert sorted(gap["uncertain"] for gap in body["gaps"]) == [False, True, True]
    assert body["inventory"]["gaps"]["uncertain"] == 2


def test_each_block_has_its_own_pattern_and_a_forest_has_none():
    forest = make_random_points(900, size=1500) + np.array([0, 3000])
    points = np.vstack([make_planting(angle=0)[1:], make_planting("triangular", angle=0) + np.array([2000, 0]), forest])
    result = make_result(np.delete(points, 200, 0), (5500, 4500), gaps=True)
    plots = make_plots(result, a=(0, 0, 2400, 2500), b=(2400, 0, 5500, 2500), wood=(0, 2900, 1600, 4500))
    a, b, wood = (plot["gaps"] for plot in result.with_plots(plots).plot_summaries())
    assert [(gaps["pattern"], gaps["count"]) for gaps in (a, b, wood)] == [
        ("square", 1),
        ("triangular", 0),
        (None, None),
    ]
    assert "no regular pattern" in wood["reason"]


@pytest.mark.parametrize("count", [0, 5, 3000])
def test_trees_at_random_have_no_gaps(count):
    gaps = make_result(make_random_points(count), gaps=True).gaps
    assert not len(gaps.points) and gaps.figures["pattern"] is None and gaps.figures["reason"]


def test_curved_track_is_not_reported_as_gaps():
    columns = np.arange(5, 25)
    track = np.rint(15 + 1.5 * np.sin(columns / 3)).astype(int) * 30 + columns
    points = make_planting("triangular")
    assert is_near(make_result(np.delete(points, [*track, 95], 0), gaps=True).gaps.points, points[[95]]).tolist() == [
        True
    ]


def make_hedgerows(**options):
    """Return a survey of touching crowns, 6 m by 2.5 m, of which the model found a third, and the missing trees.

    A road crosses the rows, and no tree is missing beside it or at the end of a row.
    """
    rng = np.random.default_rng(0)
    along, across = np.indices((50, 18)).reshape(2, -1)
    points = np.column_stack([along * 25, across * 60]) @ [[0.96, 0.28], [-0.28, 0.96]] + (350, 50)
    is_road = np.isin(along, (24, 25, 26))
    is_missing = (rng.random(900) < 0.08) & ~np.isin(along, (0, 23, 27, 49)) & ~is_road
    trees = points[~is_missing & ~is_road]
    pixels = np.full((800, 800, 3), (170, 150, 110), np.uint8)
    for centre in (trees / 2).astype(int).tolist():
        cv2.circle(pixels, centre, 7, (50, 100, 50), cv2.FILLED)
    pixels = (pixels + rng.normal(0, 6, pixels.shape)).astype(np.uint8)
    result = make_result(trees[rng.random(len(trees)) < 0.33], (1600, 1600), gaps=True, **options)
    return replace(result, canopy_grid=CanopyGrid(score_canopy(pixels, result.boxes / 2))), points[is_missing]


@pytest.mark.parametrize("options", [{"row_spacing_m": 6, "tree_spacing_m": 2.5}, {"tree_spacing_m": 2.5}])
def test_gaps_in_hedgerows_are_detected_and_the_road_has_none(options):
    result, missing = make_hedgerows(**options)
    assert is_near(missing, result.gaps.points).mean() >= 0.95 and is_near(result.gaps.points, missing).all()
    assert result.gaps.figures["row_spacing_m"] == pytest.approx(6, rel=0.03)
    assert result.gaps.figures["stocked_share"] == pytest.approx(1 - len(missing) / 846, abs=0.01)


def test_plot_fields_give_the_spacing_and_a_plot_without_them_asks_for_it():
    result, missing = make_hedgerows()
    fields = {"a": {"Row spacing": 6, "tree_spaci": "2,5 m"}}
    result = result.with_plots(make_plots(result, fields, a=(0, 0, 1600, 800), b=(0, 800, 1600, 1600)))
    a, b = (plot["gaps"] for plot in result.plot_summaries())
    assert a["count"] == pytest.approx(np.sum(missing[:, 1] < 800), abs=2) and b["count"] is None
    assert "`tree_spacing_m`" in b["reason"] and "only within the plots" in result.gaps.figures["reason"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"spacing": "2.5 x 6 m"}, (6, 2.5)),
        ({"ROW_SPACING_FT": 20, "tree_spacing_m": 0}, (6.096, 3)),
        ({"row": 12, "trees": 400}, (None, 3)),
        ({"tree_spacing_m": 250}, (None, None)),
    ],
)
def test_spacing_fields_override_the_options(fields, expected):
    assert read_spacing({"tree_spacing_m": 3}, fields)[:2] == pytest.approx(expected)


def test_gap_deleted_in_the_geopackage_stays_deleted(tmp_path):
    result, _ = make_hedgerows(row_spacing_m=6, tree_spacing_m=2.5)
    save(result, path := tmp_path / "a.gpkg")
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM gaps WHERE fid = 1")
    x, y = result.gaps.points[1]
    save(open_survey(path).result.corrected([Change(op="add", x=x, y=y, species="tree")], "ann"), path)
    assert open_survey(path).result.gaps.points.tolist() == result.gaps.points[2:].tolist()
