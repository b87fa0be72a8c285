"""Each crown gives one box, whatever its position relative to the tile seams."""

import asyncio
from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from crowncount.engines.model import Model
from crowncount.engines.pixels import HostFrame
from crowncount.errors import TooLarge
from crowncount.survey.detection.tiling import TileGrid, compute_overlap
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.pipeline import DetectionRequest, detect_trees
from tests.support.models import draw_markers, get_marker_boxes


class PerfectEngine:
    """Returns the exact box of the visible part of each crown. The red value identifies a crown."""

    backend = "perfect"

    async def get_precision(self, model):
        return "fp32"

    async def infer(self, request):
        frame, tile, candidates = HostFrame.from_request(request), np.empty((640, 640, 3), np.uint8), []
        for origin in request.origins:
            frame.cut_tile(*origin, tile)
            red_values = np.flatnonzero(np.bincount(tile[..., 0][tile[..., 1] == 255]))
            rectangles = [
                cv2.boundingRect(cv2.inRange(tile, (red, 255, 0), (red, 255, 0))) for red in red_values.tolist()
            ]
            candidates.append(np.float32([(x, y, x + w, y + h, 0.9, 0) for x, y, w, h in rectangles]).reshape(-1, 6))
        return candidates


def detect_crowns(markers, size, crowns):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for red, (left, top, right, bottom) in enumerate(crowns):
        cv2.ellipse(
            pixels,
            (((left + right - 1) / 2, (top + bottom - 1) / 2), (right - left - 1, bottom - top - 1), 0),
            (red, 255, 0),
            -1,
        )
    request = DetectionRequest(pixels, Model.load(markers), Options(scale=1))
    return asyncio.run(detect_trees(request, PerfectEngine(), SurveySettings())).boxes


@given(st.integers(0, 900), st.integers(0, 900), st.integers(20, 700))
@example(500, 500, 150)
@example(400, 400, 350)
@example(300, 300, 1000)
def test_a_crown_of_any_size_counts_once(markers, left, top, width):
    crown = [left, top, left + width, top + width]
    assert detect_crowns(markers, (1664, 1664), [crown]).tolist() == [pytest.approx(crown, abs=2)]


@given(st.integers(300, 700), st.integers(20, 260), st.integers(20, 260), st.integers(380, 640))
def test_adjacent_crowns_are_not_merged(markers, left, first, second, top):
    crowns = [[left, top, left + first, top + first], [left + first, top, left + first + second, top + second]]
    assert sorted(detect_crowns(markers, (1664, 1152), crowns).tolist()) == [
        pytest.approx(crown, abs=2) for crown in crowns
    ]


@given(st.integers(1, 20_000), st.integers(1, 3000), st.sampled_from([None, 30, 170, 500]))
def test_cores_cover_each_pixel_once_and_tiles_overlap(markers, width, height, crown_px):
    model = replace(Model.load(markers), crown_px=crown_px)
    grid = TileGrid.cover_image((width, height), model)
    for spans, length in ((grid.columns, width), (grid.rows, height)):
        assert [span.core_start for span in spans] + [length] == [0] + [span.core_end for span in spans]
        assert all(span.origin <= span.start <= span.core_start < span.core_end <= span.end for span in spans)
        assert all(before.end - after.start >= compute_overlap(model) for before, after in pairwise(spans))


def test_overlap_depends_on_the_models_crown_size(markers):
    model = Model.load(markers)
    assert [compute_overlap(replace(model, crown_px=width)) for width in (30, 150, 400, None)] == [128, 160, 192, 192]


@pytest.mark.parametrize(
    ("size", "corners"), [((704, 704), [(0, 0), (696, 696)]), ((5000, 48), [(8, 8), (4992, 32)]), ((1, 1), [])]
)
def test_extreme_shapes_are_covered_to_the_last_pixel(marker_detector, size, corners):
    boxes = marker_detector.detect(draw_markers(size, corners), scale=1).boxes
    assert sorted(boxes.tolist()) == np.reshape(get_marker_boxes(corners), (-1, 4)).clip(0, size * 2).tolist()


class RandomEngine(PerfectEngine):
    """Returns random boxes and scores that are seeded by the tile, and so do not depend on the threshold."""

    async def infer(self, request):
        candidates = []
        for origin in request.origins:
            rng = np.random.default_rng(origin)
            centres, half_sides = rng.uniform(0, 640, (300, 2)), rng.uniform(15, 160, (300, 1))
            rows = np.column_stack([centres - half_sides, centres + half_sides, rng.random(300), np.zeros(300)])
            candidates.append(np.float32(rows[rows[:, 4] >= request.confidence]))
        return candidates


@pytest.mark.parametrize("confidence", [0.3, 0.6, 0.9])
def test_lowering_the_confidence_only_adds_trees(markers, confidence):
    def detect_at(threshold):
        request = DetectionRequest(
            np.zeros((1600, 1600, 3), np.uint8), Model.load(markers), Options(scale=1, confidence=threshold)
        )
        return asyncio.run(detect_trees(request, RandomEngine(), SurveySettings()))

    assert detect_at(0.001).with_confidence(confidence).trees == detect_at(confidence).trees


def test_thresholds_that_retain_every_box_are_rejected(marker_detector):
    with pytest.raises(TooLarge, match="Raise `confidence`"):
        marker_detector.detect(draw_markers((800, 800)), scale=1, confidence=0, iou=1)


def test_crown_in_the_last_corner_of_700_px_is_detected(markers):
    assert detect_crowns(markers, (700, 700), [[670, 670, 700, 700]]).tolist() == [
        pytest.approx([670, 670, 700, 700], abs=1)
    ]


@pytest.mark.parametrize(("size", "count"), [(640, 400), (3200, 10_000)])
def test_count_has_no_upper_limit(marker_detector, size, count):
    corners = [(x, y) for x in range(8, size, 32) for y in range(8, size, 32)]
    assert len(corners) == count
    assert sorted(
        marker_detector.detect(draw_markers((size, size), corners), gsd_m=0.1).boxes.tolist()
    ) == get_marker_boxes(corners)


def test_one_crown_scored_as_two_species_is_one_tree(marker_detector):
    pixels = draw_markers((640, 640), [(64, 64)], [(72, 64)])
    assert [marker_detector.detect(pixels, iou=iou).count for iou in (0.5, 0.3)] == [2, 1]  # the IoU is 1/3
