import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crowncount.training.dataset.samples import count_crowns
from crowncount.training.evaluation import Prediction, Run, score
from crowncount.training.evaluation.bootstrap import average_seeds, sample_seed_noise, summarise_draws
from crowncount.training.evaluation.matching import match_detections
from crowncount.training.evaluation.metrics import compute_weighted_ap
from tests.training.dataset.factories import make_sample

CLASSES = ["oak", "pine"]


def make_boxes(count):
    return [(20 * index, 0, 20 * index + 10, 10) for index in range(count)]


def make_prediction(boxes, confidences=0.9, labels=0):
    boxes = np.array(boxes, float).reshape(-1, 4)
    return Prediction(boxes, np.broadcast_to(confidences, len(boxes)), np.broadcast_to(labels, len(boxes)))


def make_run(predictions, confidence=0.5):
    served = [Prediction(*(column[item.confidences >= confidence] for column in item)) for item in predictions]
    return Run("model", confidence, served, predictions)


def get_values(estimates):
    return {name: estimate.value for name, estimate in estimates.items()}


def simulate_stand(recall, seed, images=40):
    """Images of ten oaks, and a model that finds each with this chance."""
    rng = np.random.default_rng(seed)
    predictions = [make_prediction(make_boxes(rng.binomial(10, recall))) for _ in range(images)]
    return [make_sample(f"{index}.jpg", make_boxes(10)) for index in range(images)], make_run(predictions)


def test_scores_match_a_manually_computed_case():
    # In order of confidence: an exact hit, a miss, and a hit at IoU 0.62 that is too weak to be counted.
    prediction = make_prediction([(0, 0, 10, 10), (50, 50, 60, 60), (20, 0, 30, 6.2)], [0.9, 0.8, 0.3])
    result = score([make_sample("a.jpg", make_boxes(2))], CLASSES, [make_run([prediction])])
    loose, tight = (51 + 50 * 2 / 3) / 101, 51 / 101
    expected = {"precision": 0.5, "recall": 0.5, "f1": 0.5, "ap50": loose, "ap75": tight}
    expected |= {"ap50_95": 0.3 * loose + 0.7 * tight, "labelled": 2, "counted": 2}
    expected |= {"mae": 0, "bias": 0, "relative_bias": 0}
    scores = result.model.scores["all"]
    assert get_values(scores.species["oak"]) == get_values(scores.overall) == pytest.approx(expected)
    assert scores.species["pine"]["ap50"].value is None
    assert scores.overall["ap50"].low is None
    assert result.model.f1_curves[[20, 50, 85, 95], 0] == pytest.approx([0.8, 0.5, 2 / 3, 0])


def test_there_is_no_cap_on_detections():
    result = score([make_sample("a.jpg", make_boxes(1200))], CLASSES, [make_run([make_prediction(make_boxes(1200))])])
    scores = get_values(result.model.scores["all"].overall)
    assert (scores["ap50_95"], scores["recall"], scores["counted"]) == (1, 1, 1200)


def test_a_model_that_finds_nothing_scores_zero():
    scores = get_values(
        score([make_sample("a.jpg", make_boxes(3))] * 2, CLASSES, [make_run([make_prediction([])] * 2)])
        .model.scores["all"]
        .overall
    )
    assert (scores["ap50"], scores["f1"], scores["precision"], scores["relative_bias"]) == (0, 0, None, -1)


def test_count_errors_that_cancel_show_in_the_error_and_by_stand():
    samples = [make_sample("a.jpg", make_boxes(count)) for count in (0, 2, 10, 20)]
    result = score(samples, CLASSES, [make_run([make_prediction(make_boxes(count)) for count in (1, 5, 10, 16)])])
    by_stand = {name: get_values(item.overall) for name, item in result.model.scores.items()}
    assert (result.dense_from, result.images) == (7, {"all": 4, "sparse": 2, "dense": 2})
    assert [(item["mae"], item["bias"]) for item in by_stand.values()] == [(2, 0), (2, 2), (2, -2)]
    assert by_stand["dense"]["relative_bias"] == pytest.approx(-4 / 30)


def test_a_crown_with_the_wrong_name_is_confused_not_missed():
    prediction = make_prediction([*make_boxes(2), (0, 50, 10, 60)], labels=[0, 1, 1])
    result = score([make_sample("a.jpg", make_boxes(3), [0, 0, 1])], CLASSES, [make_run([prediction])])
    assert result.model.confusion.tolist() == [[1, 1, 0], [0, 0, 1], [0, 1, 0]]
    scores = result.model.scores["all"]
    assert [scores.species[name]["bias"].value for name in CLASSES] == [-1, 1]
    assert scores.overall["mae"].value == 0


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.lists(st.integers(0, 3), min_size=1, max_size=6).filter(any))
def test_a_draw_scores_what_the_library_gives_for_the_repeated_images(seed, copies):
    rng = np.random.default_rng(seed)
    samples, predictions = [], []
    for _ in copies:
        crowns, detection_count = rng.integers(0, 8), rng.integers(0, 12)
        samples.append(make_sample("a.jpg", make_boxes(crowns), rng.integers(0, 2, crowns).tolist()))
        boxes = np.array(make_boxes(8))[rng.integers(0, 8, detection_count)] + rng.normal(0, 0.8, (detection_count, 4))
        predictions.append(make_prediction(boxes, rng.random(detection_count), rng.integers(0, 2, detection_count)))
    drawn = np.repeat(range(len(copies)), copies)
    expected = match_detections([samples[i] for i in drawn], [predictions[i] for i in drawn], CLASSES).precision.mean(
        axis=1
    )
    weighted_ap = compute_weighted_ap(
        match_detections(samples, predictions, CLASSES), count_crowns(samples, 2), np.array([copies], float)
    )
    np.testing.assert_allclose(weighted_ap[0], expected, atol=1e-9)


def test_the_interval_is_as_wide_as_theory_says_and_the_same_each_time():
    samples, model = simulate_stand(0.7, seed=0, images=100)
    first, repeated = (score(samples, CLASSES, [model]).model.scores["all"].overall["recall"] for _ in range(2))
    standard_error = np.std([len(item.labels) / 10 for item in model.served]) / 10
    assert first == repeated
    assert first.low < first.value < first.high
    assert first.high - first.low == pytest.approx(2 * 1.96 * standard_error, rel=0.1)


def test_paired_test_detects_a_small_gain_despite_overlapping_intervals():
    samples = [make_sample("a.jpg", make_boxes(20))] * 30
    worse, better = (
        make_run([make_prediction(make_boxes(index % 20 + gain)) for index in range(30)]) for gain in (0, 1)
    )
    result = score(samples, CLASSES, [better], [worse])
    assert result.model.scores["all"].overall["recall"].low < result.against.scores["all"].overall["recall"].high
    gain = result.difference["all"].overall["recall"]
    assert (gain.value, gain.low, gain.high, gain.p) == pytest.approx((0.05, 0.05, 0.05, 2 / 1001))


def test_a_model_does_not_differ_from_itself():
    samples, model = simulate_stand(0.7, seed=0)
    same = score(samples, CLASSES, [model], [model], draws=200).difference["all"].overall["ap50"]
    assert (same.value, same.low, same.high, same.p) == (0, 0, 0, 1)


def test_one_outlier_seed_is_not_significant():
    samples, _ = simulate_stand(1, seed=0)
    with_outlier, baseline = (
        [simulate_stand(recall, seed=0)[1] for recall in recalls] for recalls in ((0.6, 0.6, 0.9), (0.6, 0.6, 0.6))
    )
    result = score(samples, CLASSES, with_outlier, baseline, draws=200)
    gain = result.difference["all"].overall["recall"]
    assert gain.value == pytest.approx(0.1, abs=0.02)
    assert gain.p > 0.05
    item = [model["ap50"] for model in result.model.models]
    assert result.model.scores["all"].overall["ap50"].value == pytest.approx(np.mean(item))


def test_interval_from_few_images_is_flagged():
    samples, model = simulate_stand(0.7, seed=0)
    assert score(samples, CLASSES, [model], draws=0).warnings == []
    samples[0] = make_sample("a.jpg", make_boxes(30), [1] * 30)
    assert "Fewer than 5 images hold pine" in score(samples, CLASSES, [model], draws=0).warnings[0]


@pytest.mark.parametrize("seeds", [2, 3])
def test_seeds_of_one_recipe_differ_significantly_no_more_than_one_time_in_twenty(seeds):
    rng = np.random.default_rng(0)

    def sample_recipe_scores():
        return average_seeds(
            [np.full((201, 1), rng.normal()) for _ in range(seeds)], sample_seed_noise(seeds, 200, rng)
        )

    assert (
        np.mean(
            [
                summarise_draws((sample_recipe_scores() - sample_recipe_scores())[:, 0], with_p=True).p < 0.05
                for _ in range(300)
            ]
        )
        <= 0.05
    )


def test_a_gain_that_every_seed_shows_is_significant():
    samples, _ = simulate_stand(1, seed=0)
    new, old = ([simulate_stand(recall + offset, seed=0)[1] for offset in (-0.01, 0, 0.01)] for recall in (0.8, 0.6))
    assert score(samples, CLASSES, new, old, draws=200).difference["all"].overall["recall"].p < 0.05
