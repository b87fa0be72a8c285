import cv2
import numpy as np
import pytest

from crowncount.training.augment.crops import CropBatches, compute_repeat_factors
from crowncount.training.dataset import Sample, load
from crowncount.training.dataset.samples import transform_boxes
from crowncount.training.recipe import Recipe

GEOMETRY = {"mosaic": 0.5, "zoom": (0.5, 1.5), "stretch": 0.2, "flip": "all", "rotate": 0.5}


def build_crops(directory, balance=False, **fields):
    dataset = load(directory)
    return CropBatches(dataset.split("train"), dataset.classes, Recipe(**{"imgsz": 96, "gsd_m": 0.1} | fields), balance)


def iter_crowns(batch):
    """Each crown's image, label and box in pixels."""
    side = batch["img"].shape[1]
    for index, label, (x, y, width, height) in zip(
        batch["batch_idx"], batch["cls"], batch["bboxes"] * side, strict=True
    ):
        yield batch["img"][index], label, np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2])


def test_without_augmentation_a_crop_is_the_image_in_rgb_with_its_boxes(discs):
    crops = build_crops(discs, batch=1)
    batch = crops[0]
    (sample,) = [
        candidate
        for candidate in crops.samples
        if (cv2.imread(str(candidate.image))[..., ::-1] == batch["img"][0]).all()
    ]
    np.testing.assert_allclose([box for *_, box in iter_crowns(batch)], sample.boxes, atol=1e-3)


@pytest.mark.parametrize("balance", [False, True])
def test_boxes_follow_their_crowns_through_every_transform(discs, balance):
    errors = []
    for pixels, label, box in iter_crowns(build_crops(discs, balance, batch=64, imgsz=160, augment=GEOMETRY)[0]):
        disc = pixels[..., 2 if label else 0].astype(int) - pixels[..., 1] > 75
        _, parts, extents, _ = cv2.connectedComponentsWithStats(disc.astype(np.uint8))
        part = parts[int(box[1::2].mean()), int(box[::2].mean())]
        left, top, width, height, _ = extents[part]
        errors.append(np.abs(box - (left, top, left + width, top + height)).max() if part else np.inf)
    assert len(errors) > 200
    assert np.median(errors) < 1
    assert np.percentile(errors, 90) < 3  # a disc cut at a seam may be narrower than its box, or touch another


def test_round_crown_keeps_its_size_when_rotated():
    turn = cv2.getRotationMatrix2D((10, 10), 45, 2)
    np.testing.assert_allclose(transform_boxes(np.array([[5.0, 5, 15, 15]]), turn), [[0, 0, 20, 20]], atol=1e-9)


def test_images_are_scaled_by_ground_resolution(discs):
    native, coarse = (np.median(build_crops(discs, gsd_m=gsd_m, batch=64)[0]["bboxes"][:, 2]) for gsd_m in (0.1, 0.2))
    assert coarse == pytest.approx(native / 2, rel=0.1)


def test_a_batch_depends_on_its_step_and_the_seed_alone(discs):
    first, second, other = (build_crops(discs, seed=seed, augment=GEOMETRY | {"colour": 0.3}) for seed in (1, 1, 2))
    assert not np.array_equal(first[2]["img"], first[3]["img"])
    np.testing.assert_equal(first[3], second[3])
    assert not np.array_equal(first[3]["img"], other[3]["img"])


def test_every_eighth_batch_is_of_whole_tiles_with_as_many_pixels(discs):
    crops = build_crops(discs, imgsz=128, crop=64, batch=8)
    assert [crops[step]["img"].shape[:2] for step in (6, 7)] == [(8, 64), (2, 128)]


def test_rare_classes_count_up_to_five_times():
    def make_sample(*labels):
        return Sample(None, 1, 1, np.zeros((len(labels), 4)), np.array(labels, int))

    samples = [make_sample(0)] * 9 + [make_sample(1)] * 4 + [make_sample(0, 1), make_sample(2), make_sample()]
    assert compute_repeat_factors(samples, 4).tolist() == [1] * 9 + [2] * 5 + [5, 1]


def test_balance_shows_the_rare_class_more_often(discs):
    plain, balanced = (build_crops(discs, balance, batch=256)[0]["cls"].mean() for balance in (False, True))
    assert balanced > 1.7 * plain


def test_unlabelled_vegetation_gets_the_sources_background_weight(tmp_path):
    pixels = np.full((96, 96, 3), 100, np.uint8)
    pixels[:48] = (40, 140, 40)
    cv2.imwrite(str(tmp_path / "patchy.png"), pixels)
    sample = Sample(tmp_path / "patchy.png", 96, 96, np.array([[0.0, 0, 24, 24]]), np.array([1]))
    recipe = Recipe(imgsz=96, batch=1, sources={"patchy*": {"unlabelled": ["oak"], "trust": 0.25}})
    oak, pine = CropBatches([sample], ["oak", "pine"], recipe, False)[0]["trust"][0]
    # In the box, among other plants, and on bare ground.
    assert (oak[1, 1], oak[1, 9], oak[10, 9]) == (1, 0.25, 1)
    assert (pine == 1).all()
    assert (CropBatches([sample], ["oak", "pine"], Recipe(imgsz=96), False)[0]["trust"] == 1).all()


def test_copy_paste_adds_labelled_crowns(discs):
    plain, pasted = (
        build_crops(discs, imgsz=192, batch=32, augment={"transplant": fraction}, sources={"*": {"donor": True}})[0]
        for fraction in (0, 1)
    )
    assert len(pasted["cls"]) > 1.5 * len(plain["cls"])


def test_synthetic_orchard_has_crowns_of_similar_size(discs):
    batch = build_crops(discs, imgsz=320, batch=8, augment={"orchard": 1}, sources={"*": {"donor": True}})[0]
    assert len(batch["cls"]) > 8 * 10
    for make_sample in range(8):
        widths = batch["bboxes"][batch["batch_idx"] == make_sample, 2]
        assert np.percentile(widths, 75) < 1.7 * np.median(widths)


@pytest.mark.parametrize(("coarsest_m", "low", "high"), [(0.1, 0.8, 1.2), (0.3, 0.3, 0.7)])
def test_images_are_coarsened_no_further_than_their_source_allows(tmp_path, coarsest_m, low, high):
    pixels = np.random.default_rng(0).integers(0, 255, (96, 96), np.uint8)
    cv2.imwrite(str(tmp_path / "noise.png"), pixels)
    sample = Sample(tmp_path / "noise.png", 96, 96, np.zeros((0, 4)), np.zeros(0, int), 0.1)
    recipe = Recipe(imgsz=96, gsd_m=0.1, augment={"coarsen": 1}, sources={"*": {"coarsest_m": coarsest_m}})
    assert low < CropBatches([sample], ["oak"], recipe, False)[0]["img"].std() / pixels.std() < high


def test_letterboxed_species_is_relabelled_as_the_fallback(discs):
    named, unnamed = (build_crops(discs, batch=32, fallback="oak", sources={"*": {"letterbox": p}})[0] for p in (0, 1))
    assert (set(named["cls"]), set(unnamed["cls"])) == ({0, 1}, {0})


def test_clipped_crown_is_labelled_only_if_enough_is_visible(discs):
    slivers, halves = (build_crops(discs, batch=64, augment=GEOMETRY | {"least_visible": s})[0] for s in (0.05, 0.6))
    assert np.array_equal(slivers["img"], halves["img"])
    narrowest = [(batch["bboxes"][:, 2:].min(1) / batch["bboxes"][:, 2:].max(1)).min() for batch in (slivers, halves)]
    assert narrowest[0] < 0.3 and narrowest[1] > 0.45


def test_leaves_are_added_to_a_canopy_and_not_to_smooth_ground(tmp_path):
    pixels = np.random.default_rng(0).integers(50, 200, (96, 96), np.uint8)
    pixels[48:] = 100
    cv2.imwrite(str(tmp_path / "edge.png"), pixels)
    sample = Sample(tmp_path / "edge.png", 96, 96, np.array([[8.0, 4, 48, 44]]), np.zeros(1, int), 0.1)
    recipe = Recipe(imgsz=96, gsd_m=0.1, batch=1, sources={"*": {"donor": True, "leafy": 1}})
    changed = CropBatches([sample], ["oak"], recipe, False)[0]["img"][0, ..., 0] != pixels
    assert changed[:48].mean() > 0.5 and not changed[64:].any()
