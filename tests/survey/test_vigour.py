"""Crown areas, vegetation indexes and weak trees."""

import csv
import io

import cv2
import numpy as np
import pytest
import rasterio
from lxml import html

from crowncount import Change, Survey, open_survey, save
from crowncount.survey.detection.vegetation import measure_vegetation
from crowncount.survey.export.formats import render_survey
from tests.support.images import encode_image, write_geotiff
from tests.support.models import draw_markers, make_lattice
from tests.support.surveys import make_plots, make_result

CORNERS = make_lattice(400, step=64, column_count=20)  # across the seams of four tiles


@pytest.mark.parametrize("cast", [(1, 1, 1), (1.2, 0.8, 1.2), (0.4, 0.4, 0.4)])
def test_crown_is_the_vegetation_in_its_box_in_any_light(cast):
    pixels = np.full((200, 400, 3), (170, 150, 120), np.uint8)
    cv2.circle(pixels, (100, 100), 50, (60, 120, 60), cv2.FILLED)
    cv2.circle(pixels, (300, 100), 35, (60, 120, 60), cv2.FILLED)
    boxes = np.array([[50, 50, 150, 150], [250, 50, 350, 150]], float)
    fractions, indexes = measure_vegetation((pixels * cast).astype(np.uint8), None, boxes).T
    assert fractions == pytest.approx(np.pi * np.array([0.5, 0.35]) ** 2, rel=0.08)
    assert indexes == pytest.approx([1 / 3 if cast[0] == cast[1] else 1 / 7] * 2, abs=0.01)


def test_near_infrared_band_gives_ndvi_and_survives_saving(marker_detector, tmp_path):
    pixels = draw_markers((1280, 1280), CORNERS).astype(np.uint16)
    infrared = np.where(pixels[..., :1] == 255, 3 * 255, pixels[..., :1])
    with rasterio.open(path := write_geotiff(tmp_path / "a.tif", np.dstack([pixels, infrared])), "r+") as file:
        file.descriptions = "Red", "Green", "Blue", "NIR"
    save(marker_detector.detect(path), tmp_path / "a.gpkg")
    result = open_survey(tmp_path / "a.gpkg").result
    assert result.count == 400 and result.inventory()["vigour"]["index"] == "NDVI"
    assert [tree.vegetation_index for tree in result.trees] == pytest.approx([0.5] * 400, abs=0.01)
    assert np.median([tree.crown_area_m2 for tree in result.trees]) == pytest.approx(0.64, rel=0.05)  # 8 x 8 px


def test_encoded_photo_is_measured_only_on_request(marker_detector, tmp_path):
    photo = encode_image(draw_markers((640, 640), CORNERS[:3]))
    plain, measured = (marker_detector.detect(photo, gsd_m=0.1, vigour=vigour) for vigour in (False, True))
    assert "crown_area_m2" not in plain.get_columns() and measured.inventory()["vigour"]["index"] == "GLI"
    rows = csv.DictReader(io.StringIO(render_survey(Survey.of_set([("a", plain), ("b", measured)]), "csv").decode()))
    assert [bool(row["crown_area_m2"]) for row in rows] == [False] * 3 + [True] * 3


def test_weak_trees_are_judged_against_their_own_plot():
    result, rng = make_result(np.add(CORNERS, 20), (1340, 1340)), np.random.default_rng(0)
    is_young = result.detections.centres[:, 0] > 650
    areas_m2, indexes = result.detections.crown_areas_m2, result.detections.vegetation_indexes
    areas_m2[:], indexes[:] = np.where(is_young, 3, 12) * rng.uniform(0.8, 1.2, 400), rng.uniform(0.19, 0.21, 400)
    areas_m2[[42, 215]], indexes[[42, 105]] = (3, 1), 0.05
    object.__setattr__(result, "vegetation_index_name", "GLI")
    result = result.with_plots(make_plots(result, old=(0, 0, 650, 1340), young=(650, 0, 1340, 1340)))
    result = result.corrected([Change(op="add", x=70, y=70, species="tree")], "ann")
    assert {tree.id: tree.weakness for tree in result.trees if tree.weakness} == {
        43: "small and pale",
        106: "pale",
        216: "small",
    }
    assert result.trees[42].size_rank == result.trees[215].size_rank == 0 and result.trees[-1].size_rank is None
    old, young = result.plot_summaries()
    assert old["canopy_cover"] == pytest.approx(200 * 12 / (65 * 134), rel=0.03)
    assert [size["count"] for size in young["size_classes"]] == [0, 1, 199, 0, 0, 0, 0, 0]
    assert "small and pale" in html.fromstring(render_survey(result, "html")).text_content()
