import json
import shutil
from collections import Counter
from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
from affine import Affine

from crowncount import Change, open_survey, save
from crowncount.cli import main
from crowncount.engines.model import BUNDLED_MODEL, Model
from crowncount.errors import BadInput
from crowncount.survey.detection.merging import compute_centres
from crowncount.survey.imagery.opening import open_image
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.records.trees import Trees
from crowncount.training.adapting import adapt, adaptation
from crowncount.training.adapting.batches import PatchBatchSampler
from crowncount.training.adapting.examples import PatchExample, TreePoints, read_examples
from crowncount.training.adapting.held_out import HeldOutTest, select_held_out
from crowncount.training.adapting.point_metrics import PointErrors, compute_errors, fit_logit_shifts
from loadtest.counts.checker import check_open_patches
from tests.support.images import make_north_up_transform, write_geotiff

SIDE = 960
COLOURS = {"rowan": (220, 40, 40), "sloe": (40, 40, 220)}
_rng = np.random.default_rng(0)
POINTS = np.array([(x, y) for x in range(30, SIDE, 60) for y in range(30, SIDE, 60) if not 400 < x < 500], float)
POINTS += _rng.integers(-10, 11, POINTS.shape)
SPECIES = _rng.choice(list(COLOURS), len(POINTS), p=(0.7, 0.3))


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Discs of two colours and 48 px, either side of a road with pale discs on it that are no trees."""
    rgb = np.full((SIDE, SIDE, 3), (90, 110, 70), np.uint8)
    rgb[:, 420:480] = 160
    for y in range(30, SIDE, 60):
        cv2.circle(rgb, (450, y), 24, (235, 235, 235), -1)
    for point, species in zip(POINTS.astype(int).tolist(), SPECIES, strict=True):
        cv2.circle(rgb, point, 24, COLOURS[species], -1)
    return write_geotiff(tmp_path_factory.mktemp("site") / "site.tif", rgb)


@pytest.fixture(scope="module")
def make_survey(detector, image):
    """Return a function that builds the bundled model's survey with the given detections."""
    result = detector.detect(image)

    def build_result(points, width=48):
        boxes = np.hstack([points - width / 2, points + width / 2])
        return replace(
            result, detections=Trees.from_detections(boxes, np.full(len(points), 0.9), np.zeros(len(points), np.intp))
        )

    return build_result


def check_patches(result, patches=8, species=SPECIES):
    return check_open_patches(result.with_patches(patches, seed=1), POINTS, species)


def read_checked_examples(result, image):
    with closing(open_image(image, Options(), SurveySettings.resolve())) as source:
        return read_examples(result, result.review.checked, source)


def make_example(*points, labels=None):
    points = np.array(points, float).reshape(-1, 2)
    labels = np.array(labels or [0] * len(points), np.intp)
    no_detections = TreePoints.from_boxes(np.empty((0, 4)), np.empty(0, str))
    boxes, is_point = np.hstack([points - 10, points + 10]), np.zeros(len(points), bool)
    return PatchExample(np.empty(0), shapely.box(0, 0, 100, 100), boxes, labels, is_point, no_detections)


def test_command_learns_new_species_and_repeats_the_survey(make_survey, image, tmp_path, monkeypatch):
    monkeypatch.setattr(adaptation, "MAX_STEPS", 110)
    previous = check_patches(make_survey(POINTS[np.arange(len(POINTS)) % 4 > 0]), patches=5)
    unchecked = previous.imaged.difference(shapely.union_all([patch.shape for patch in previous.review.patches]))
    point = shapely.point_on_surface(unchecked)
    extra_tree = Change(op="add", x=point.x, y=point.y, species="holly")
    save(previous.corrected([extra_tree], "ann"), tmp_path / "site.gpkg")
    outputs = ["-o", tmp_path / "mine.onnx", "-o", tmp_path / "again.gpkg", "--progress", tmp_path / "progress"]
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, ["adapt", tmp_path / "site.gpkg", "--image", image, "--checks", 3, *outputs])))

    model, new = Model.load(tmp_path / "mine.onnx"), open_survey(tmp_path / "again.gpkg").result
    assert (model.name, sorted(model.classes), new.model.sha256) == ("mine", ["rowan", "sloe"], model.sha256)
    assert model.gsd_m == pytest.approx(0.15, rel=0.01)
    detections = new.detections[new.counted]
    for label, name in enumerate(model.classes):
        assert (detections.labels == label).sum() == pytest.approx((name == SPECIES).sum(), rel=0.1)
    assert (abs(detections.centres[:, 0] - 450) < 25).sum() <= 1
    assert new.counts["holly"] == 1
    states = [(patch.state, patch.trained) for patch in new.review.patches]
    assert states == [("checked", True)] * 5 + [("open", False)] * 3
    *steps, last = map(json.loads, (tmp_path / "progress").read_text().splitlines())
    assert [step["done"] for step in steps] == sorted(step["done"] for step in steps)
    assert last["improved"]
    assert last["held_out"]["after"] < last["held_out"]["before"]
    assert last["held_out"]["crown_width_ratio"] == pytest.approx(1, abs=0.1)
    assert not last["cut_short"] and "does not know holly" in last["message"]


def test_a_model_that_is_no_better_on_held_out_patches_is_not_returned(make_survey, image, tmp_path):
    exact_result = check_patches(make_survey(POINTS), species=["tree"] * len(POINTS))
    rgb = cv2.imread(str(image), cv2.IMREAD_COLOR_RGB)
    halves = [  # as a site that was surveyed as one
        write_geotiff(
            tmp_path / f"{left}.tif",
            rgb[:, left : left + 480],
            transform=make_north_up_transform(0.1) @ Affine.translation(left, 0),
        )
        for left in (0, 480)
    ]
    copy = shutil.copy(BUNDLED_MODEL, tmp_path)  # the service passes a copy
    adaptation = adapt(exact_result, halves, tmp_path / "mine.onnx", model=copy, steps=1)
    assert (adaptation.improved, adaptation.before.corrections, adaptation.from_bundled) == (False, 0, False)
    assert (tmp_path / "mine.onnx").read_bytes() == BUNDLED_MODEL.read_bytes()


def test_too_few_patches_and_another_image_are_refused(make_survey, image, tmp_path):
    output, result = tmp_path / "mine.onnx", check_patches(make_survey(POINTS))
    with pytest.raises(BadInput, match="at least 5 checked patches"):
        adapt(check_patches(make_survey(POINTS), patches=4), image, output)
    with pytest.raises(BadInput, match="960 x 960 pixels"):
        adapt(result, write_geotiff(tmp_path / "small.tif", np.ones((99, 99, 3), np.uint8)), output)
    with pytest.raises(BadInput, match="other ground"):
        adapt(
            result,
            write_geotiff(
                tmp_path / "far.tif", np.ones((SIDE, SIDE, 3), np.uint8), transform=make_north_up_transform(0.2)
            ),
            output,
        )
    assert not output.exists()


@pytest.mark.parametrize(
    ("every", "width", "crown"),
    [(2, 48, 48), (999, 48, 52), (2, 6, 26), (2, 200, 78)],
    ids=["as detected", "points alone", "fronds", "whole rows"],
)
def test_scale_follows_crown_size_within_spacing_bounds(make_survey, image, every, width, crown):
    result = make_survey(POINTS[::every], width)
    examples, _, geometry = read_checked_examples(check_patches(result), image)
    assert geometry.crown_px / geometry.scale[0] == pytest.approx(crown, rel=0.1)
    assert 24 <= geometry.crown_px <= 40
    assert all((example.boxes[:, 2:] > example.boxes[:, :2]).all() for example in examples)


def test_crops_keep_labels_aligned_and_mask_unlabelled_trees(make_survey, image):
    examples, classes, geometry = read_checked_examples(check_patches(make_survey(POINTS)), image)
    batch, side = PatchBatchSampler(examples, geometry, 0).sample_batch(30), geometry.crop_px
    assert 0.2 < batch["trust"].mean() < 0.9
    for index, (pixels, trust) in enumerate(zip(batch["img"].astype(int), batch["trust"][:, 0], strict=True)):
        in_crop = batch["batch_idx"] == index
        box_centres, sizes = np.hsplit(batch["bboxes"][in_crop] * side, 2)
        redness = pixels[..., 0] - pixels[..., 2]
        for (x, y), size, label in zip(box_centres.astype(int), sizes, batch["cls"][in_crop], strict=True):
            assert size.min() < 24 or (redness[y, x] > 0) == (classes[label] == "rowan")
        depth = cv2.distanceTransform((abs(redness) > 100).view(np.uint8), cv2.DIST_L2, 3)
        disc_cores = np.argwhere((depth[4::8, 4::8] > 12) & (trust > 0))[:, ::-1] * 8 + 4
        disc_cores = disc_cores[((disc_cores > 16) & (disc_cores < side - 16)).all(axis=1)]
        assert all((abs(box_centres - core) < sizes / 2).all(axis=1).any() for core in disc_cores)


def test_errors_count_false_missed_and_misnamed_trees():
    truth = make_example((20, 20), (50, 50), (98, 50), (20, 80), (50, 80))
    detections = {(22, 20): "oak", (50, 50): "elm", (103, 50): "oak", (80, 20): "oak", (150, 50): "oak"}
    prediction = TreePoints(np.array(list(detections), float), np.array(list(detections.values())), np.full(5, 20))
    assert compute_errors([prediction], [truth], ["oak"], 20)[:2] == (4, 1)  # one misnamed, one false and two missed


def test_shifts_make_each_species_count_right():
    logits = np.random.default_rng(0).normal((0, -1, -2), 2, (400, 3))
    shifted = logits + fit_logit_shifts(logits, np.array([100, 120, 60]))
    assert np.bincount(shifted[shifted.max(axis=1) > 0].argmax(axis=1)) == pytest.approx([100, 120, 60], abs=4)


def test_one_extra_tree_does_not_put_the_threshold_among_equal_scores():
    logits = np.random.default_rng(0).normal(1.5, 0.03, (136, 1))
    assert (logits + fit_logit_shifts(logits, np.array([135]))).min() > 0.5


def test_held_out_patches_are_untrained_and_never_contain_a_whole_species():
    examples = [make_example(*compute_centres(np.ones((3, 4))), labels=[0, 0, int(index == 8)]) for index in range(12)]
    assert sorted(select_held_out(examples, [index < 8 for index in range(12)])) == [9, 10, 11]
    with pytest.raises(BadInput, match="too few patches"):
        select_held_out([examples[0], *(make_example() for _ in range(5))], [False] * 6)


def test_added_points_are_flagged_and_never_resize_the_detected_boxes(make_survey, image):
    examples, _, geometry = read_checked_examples(check_patches(make_survey(POINTS[::2], width=100)), image)
    boxes = np.concatenate([example.boxes[~example.is_point] for example in examples])
    np.testing.assert_allclose((boxes[:, 2:] - boxes[:, :2]) / geometry.scale, 100)
    batch = PatchBatchSampler(examples, geometry, 0).sample_batch(30)
    assert batch["is_point"].shape == batch["cls"].shape
    assert 0.3 < batch["is_point"].mean() < 0.7


def test_width_ratio_compares_only_trees_with_a_detected_box():
    points = [(x, y) for x in (20, 80) for y in (10, 30, 50, 70, 90)]
    example = replace(make_example(*points), is_point=np.arange(10) >= 5)
    prediction = TreePoints(np.array(points, float), np.full(10, "oak"), np.repeat([15, 45], 5))
    errors = compute_errors([prediction], [example], ["oak"], 20)
    assert (errors.width_ratio, errors.mean_width_px, errors.counts) == (0.75, 30, {"oak": 10})
    assert compute_errors([prediction], [replace(example, is_point=np.ones(10, bool))], ["oak"], 20).width_ratio is None


@pytest.mark.parametrize(
    ("changes", "is_rejected", "expected_text"),
    [
        ({}, False, "the adapted model finds 40% ash, 60% oak"),
        ({"width_ratio": 0.76}, True, "because it changes the crown widths"),
        ({"counts": {"oak": 75, "ash": 25}}, True, "because it distorts the species proportions"),
        ({"mean_width_px": 38}, False, "from 5.0 m to 3.8 m"),
        ({"width_ratio": None}, False, "Crown widths could not be tested"),
    ],
)
def test_held_out_test_covers_width_and_species(changes, is_rejected, expected_text):
    before = PointErrors(40, 40, {"oak": 36, "ash": 24}, 50, 1)
    after = PointErrors(15, 0, {"oak": 60, "ash": 40}, 50, 1.02)._replace(**changes)
    test = HeldOutTest(5, Counter(oak=60, ash=40), before, after, has_new_species=False)
    assert bool(test.list_failures()) == is_rejected
    assert expected_text in " ".join(test.describe_outcome(0.1))


def test_a_common_species_that_no_checked_patch_contains_is_refused(make_survey, image, tmp_path):
    result = check_patches(make_survey(POINTS))
    checked_area = shapely.union_all([patch.shape for patch in result.review.checked])
    ids = result.ids[~shapely.intersects_xy(checked_area, result.listed.centres)][:24]
    result = result.corrected([Change(op="rename", id=id, species="holly") for id in ids], "ann")
    with pytest.raises(BadInput, match="of the trees are holly, but no checked patch"):
        adapt(result, image, tmp_path / "mine.onnx")
