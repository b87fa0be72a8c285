import numpy as np
import pytest

pytest.importorskip("faster_coco_eval")

from crowncount.training.evaluation.matching import Matches
from crowncount.training.fitting.thresholds import (
    TunedThresholds,
    choose_thresholds,
    compute_overcount_shifts,
    validate_shifts,
)


def make_matches(*groups):
    """One image's detections, from groups of (how many, label, confidence, whether they are real crowns)."""
    counts, *columns = zip(*groups, strict=True)
    labels, confidences, hits = (np.repeat(column, counts) for column in columns)
    return Matches(np.zeros(len(labels), int), labels, confidences, hits[None], np.zeros(0))


def count_by_species(matches, thresholds):
    logits = np.log(matches.confidences / (1 - matches.confidences)) + np.array(thresholds.shifts)[matches.labels]
    return np.bincount(matches.labels[1 / (1 + np.exp(-logits)) >= thresholds.confidence]).tolist()


def test_a_little_f1_is_traded_for_the_right_count():
    matches = make_matches((90, 0, 0.805, True), (4, 0, 0.405, True), (6, 0, 0.405, False), (50, 0, 0.105, False))
    assert count_by_species(matches, choose_thresholds({0.5: matches}, np.array([[100]]))) == [100]


def test_species_can_be_made_to_share_one_threshold():
    matches = make_matches((50, 0, 0.805, True), (50, 0, 0.505, False), (50, 1, 0.305, True), (50, 1, 0.105, False))
    assert any(choose_thresholds({0.5: matches}, np.array([[50, 50]])).shifts)
    assert choose_thresholds({0.5: matches}, np.array([[50, 50]]), by_species=False).shifts == [0, 0]


def test_count_is_not_raised_with_false_positives():
    matches = make_matches((60, 0, 0.805, True), (40, 0, 0.205, False))
    assert count_by_species(matches, choose_thresholds({0.5: matches}, np.array([[100]]))) == [60]


def test_one_confidence_counts_both_a_low_scoring_and_a_high_scoring_species():
    matches = make_matches((40, 1, 0.905, True), (40, 1, 0.605, False), (40, 0, 0.305, True), (40, 0, 0.105, False))
    assert count_by_species(matches, choose_thresholds({0.5: matches}, np.array([[40, 40]]))) == [40, 40]


def test_rare_species_share_one_threshold():
    matches = make_matches((5, 1, 0.905, True), (5, 0, 0.305, True))
    assert choose_thresholds({0.5: matches}, np.array([[5, 5, 0]])).shifts == pytest.approx([0, 0, 0])


def test_the_iou_that_neither_merges_nor_doubles_crowns_wins():
    by_iou = {
        0.3: make_matches((40, 0, 0.8, True)),
        0.4: make_matches((50, 0, 0.8, True)),
        0.5: make_matches((50, 0, 0.8, True), (20, 0, 0.8, False)),
    }
    assert choose_thresholds(by_iou, np.array([[50]])).iou == 0.4


def test_a_model_that_finds_nothing_has_no_best_thresholds():
    assert choose_thresholds({0.5: make_matches((3, 0, 0.5, False))}, np.array([[50]])) is None


def test_midpoint_of_tied_thresholds_is_chosen():
    assert choose_thresholds({0.5: make_matches((40, 0, 0.605, True))}, np.array([[40]])).confidence == 0.31


def test_undetected_species_is_not_counted_with_false_positives():
    matches = make_matches((40, 0, 0.805, True), (40, 0, 0.305, False), (40, 1, 0.055, False))
    assert count_by_species(matches, choose_thresholds({0.5: matches}, np.array([[40, 40]]))) == [40]


def test_a_crown_seen_in_two_views_is_one_crown():
    matches = make_matches((40, 1, 0.905, True), (40, 1, 0.605, False), (40, 0, 0.305, True))
    assert choose_thresholds({0.5: matches}, np.array([[40, 40]]), views=2).shifts == pytest.approx([0, 0])


@pytest.mark.parametrize("confusable", [True, False])
def test_a_shift_is_applied_only_if_it_takes_no_crowns_from_another_species(confusable):
    truth = np.repeat([0, 1, -1], [300, 100, 200])
    means = np.array([(0.3, -2.8), (-1.5, -1.2), (-2, -3.5)] if confusable else [(2, -9), (-9, -2), (0, -9)])
    logits = means[truth] + np.random.default_rng(0).normal(0, 0.8 if confusable else 0.2, (600, 2))

    def match_with_shifts(shifts):
        scores = 1 / (1 + np.exp(-logits - shifts))
        labels = scores.argmax(1)
        return Matches(np.zeros(600, int), labels, scores.max(1), (labels == truth)[None], np.zeros(0))

    def compute_error(thresholds):
        served = match_with_shifts(thresholds.shifts)
        return np.abs(np.bincount(served.labels[served.confidences >= thresholds.confidence]) - labelled).sum()

    labelled = np.array([[300, 100]])
    initial = choose_thresholds({0.5: match_with_shifts([0, 0])}, labelled)
    confirmed = validate_shifts(initial, match_with_shifts, labelled)
    if confusable:
        assert compute_error(confirmed) < compute_error(initial) / 2
    else:
        assert (confirmed.shifts, compute_error(confirmed)) == (initial.shifts, 0)


def test_only_an_overcounted_species_is_shifted():
    strong = [(100, label, 0.8, True) for label in range(4)]
    matches = make_matches(*strong, (20, 0, 0.5, False), (20, 1, 0.5, False), (4, 2, 0.5, False))
    shifts = compute_overcount_shifts(matches, np.array([[100, 100, 100, 150]]), 0.4, fallback=0)
    assert count_by_species(matches, TunedThresholds(0.4, 0.5, shifts)) == [120, 100, 104, 100]
    assert (shifts[0], *shifts[2:]) == (0, 0, 0)
