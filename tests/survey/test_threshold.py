"""The default threshold of the bundled model, and the plausible range of an unchecked count."""

import asyncio

import numpy as np
import pytest

from crowncount.engines.model import BUNDLED_MODEL, Model
from crowncount.survey.detection.threshold import choose_threshold, has_adaptive_threshold
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.pipeline import DetectionRequest, detect_trees
from tests.support.surveys import make_plots, make_random_points, make_result

BUNDLED = Model.load(BUNDLED_MODEL)
FAMILIAR_SCORES = np.concatenate([np.linspace(0.95, 0.6, 360), np.linspace(0.5, 0.2, 40)])
UNFAMILIAR_SCORES = np.linspace(0.6, 0.2, 400)


def choose_for_scores(scores, cover=0.1):
    """`cover` is the fraction of the ground that all of the boxes cover together."""
    return choose_threshold(np.tile([0, 0, 10, 10], (len(scores), 1)), scores, max(len(scores), 1) * 100 / cover)


class LatticeEngine:
    """Returns 400 crowns on a 20 x 20 lattice over the image, with these scores in a fixed random order."""

    backend = "lattice"

    def __init__(self, scores):
        self.scores = np.random.default_rng(0).permutation(scores)

    async def get_precision(self, model):
        return "fp32"

    async def infer(self, request):
        corners = (np.argwhere(np.ones((20, 20))) + 0.25) / 20 * request.size
        rows = np.column_stack([corners, corners + 12, self.scores, np.zeros(400)])
        rows = rows[rows[:, 4] >= request.confidence]
        return [np.float32(rows - [*origin, *origin, 0, 0]) for origin in request.origins]


def detect_lattice(scores, side=640, model=BUNDLED, **options):
    request = DetectionRequest(np.zeros((side, side, 3), np.uint8), model, Options(scale=1, **options))
    return asyncio.run(detect_trees(request, LatticeEngine(scores), SurveySettings()))


def test_only_the_bundled_model_chooses_its_threshold(markers):
    assert has_adaptive_threshold(BUNDLED), "the bundled model has changed: measure the threshold rule again"
    model = Model.load(markers)
    assert detect_lattice(UNFAMILIAR_SCORES, model=model).options["confidence"] == model.confidence


@pytest.mark.parametrize(("scores", "expected"), [(FAMILIAR_SCORES, 0.45), (UNFAMILIAR_SCORES, 0.2)])
@pytest.mark.parametrize("side", [640, 3000])
def test_threshold_follows_the_scores_in_one_tile_or_many(scores, expected, side):
    result = detect_lattice(scores, side)
    assert result.options["confidence"] == expected
    assert result.trees == detect_lattice(scores, side, confidence=expected).trees
    assert detect_lattice(scores, side, confidence=0.01).with_default_confidence().trees == result.trees


@pytest.mark.parametrize("confidence", [0.1, 0.37, 0.55])
def test_given_threshold_is_obeyed(confidence):
    result = detect_lattice(UNFAMILIAR_SCORES, confidence=confidence)
    assert result.options["confidence"] == confidence
    assert result.count == np.count_nonzero(confidence <= UNFAMILIAR_SCORES)


def test_count_at_most_doubles():
    scores = np.linspace(0.42, 0.2, 1000)
    gain = np.count_nonzero(scores >= choose_for_scores(scores)) / np.count_nonzero(scores >= 0.37)
    assert 1.6 < gain <= 1.9


def test_threshold_is_not_lowered_in_a_closed_canopy_or_without_confident_crowns():
    assert choose_for_scores(UNFAMILIAR_SCORES, cover=1.5) == 0.37
    assert choose_for_scores(np.empty(0)) == 0.37
    assert choose_for_scores(scores := np.linspace(0.3, 0.2, 50)) > scores.max()


def test_range_widens_when_many_scores_are_near_the_threshold():
    points = make_random_points(1000)
    assert make_result(points, confidences=0.9).plausible_range == {"low": 840, "high": 1190}
    assert make_result(points, confidences=np.linspace(0.7, 0.5, 1000)).plausible_range == {"low": 435, "high": 2300}


@pytest.mark.parametrize(("count", "low", "high"), [(0, 0, 1), (1, 0, 2), (9, 6, 12)])
def test_small_counts_have_a_margin(count, low, high):
    assert make_result(make_random_points(count)).plausible_range == {"low": low, "high": high}


def test_range_gives_way_to_an_estimate():
    result = make_result(make_random_points(1000))
    result = result.with_plots(make_plots(result, west=(0, 0, 1500, 3000))).with_patches(25, seed=1)
    assert "840 to 1,190" in result.range_note
    checked = result.marked(range(1, 26), "checked", "ann")
    assert checked.estimate and checked.plausible_range is None and not checked.range_note
