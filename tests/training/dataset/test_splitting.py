from itertools import combinations, product

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from crowncount.errors import BadInput
from crowncount.training.dataset import Dataset
from crowncount.training.dataset.augmenting import augment_sample
from crowncount.training.dataset.related import RelatedImageFinder, find_leaks
from crowncount.training.dataset.samples import count_crowns
from crowncount.training.dataset.splitting import split_dataset
from tests.training.dataset.factories import make_canopy, make_sample, write_file

BOX = (0, 0, 9, 9)


def make_unsplit_dataset(samples, classes=("oak",)):
    return Dataset(list(classes), {"all": samples})


def iter_cross_split_pairs(dataset):
    for first_split, second_split in combinations(dataset.splits.values(), 2):
        yield from product(first_split, second_split)


def write_sample(path, rgb):
    return make_sample(write_file(path, np.ascontiguousarray(rgb)), [BOX], size=rgb.shape[1::-1])


def test_each_class_is_split_eight_to_one_to_one_even_a_rare_one():
    rng = np.random.default_rng(0)
    labels = [[0] * rng.integers(1, 30) + [1] * rng.integers(0, 5) + [2] * (index % 20 == 0) for index in range(200)]
    samples = [make_sample(f"{index}.jpg", [BOX] * len(item), item) for index, item in enumerate(labels)]
    result = split_dataset(make_unsplit_dataset(samples, "abc"), by_pixels=False)
    crowns = np.array([count_crowns(item, 3).sum(axis=0) for item in result.splits.values()])
    assert crowns / crowns.sum(axis=0) == pytest.approx(np.repeat([[0.8], [0.1], [0.1]], 3, axis=1), abs=0.015)
    assert [len(item) for item in result.splits.values()] == pytest.approx([160, 20, 20], abs=3)
    assert sorted(sample.image for sample in result.samples) == sorted(sample.image for sample in samples)


def test_the_seed_decides_the_split():
    dataset = make_unsplit_dataset([make_sample(f"{index}.jpg", [BOX]) for index in range(50)])
    first, repeated, other = (split_dataset(dataset, seed=seed, by_pixels=False).splits["test"] for seed in (0, 0, 1))
    assert first == repeated != other


@settings(max_examples=10)
@given(st.lists(st.integers(1, 6), min_size=3, max_size=12), st.integers(0, 99))
def test_copies_are_matched_by_name_and_never_separated_or_dropped(copies, seed):
    suffixes = ["", "_aug1", "_flipH_rot-15", "_jpg.rf.0a1b2c", " - Copy", "_bright1.2"]
    samples = [
        make_sample(f"plot{n}/plot{n}{suffix}.jpg", [BOX])
        for n, count in enumerate(copies)
        for suffix in suffixes[:count]
    ]
    result = split_dataset(make_unsplit_dataset(samples), seed=seed, by_pixels=False)
    assert len(result.samples) == len(samples)
    assert all(a.image.parent != b.image.parent for a, b in iter_cross_split_pairs(result))


def test_augmented_copies_with_unrelated_names_stay_together(tmp_path):
    rng = np.random.default_rng(0)
    samples = []
    for plot in range(6):
        rgb = make_canopy(200, 200, plot)
        versions = [rgb, rgb[:, ::-1], augment_sample(make_sample("a", size=(200, 200)), rgb, rng)[1]]
        samples += [write_sample(tmp_path / f"{plot}/{rng.integers(10**9)}.jpg", item) for item in versions]
    result = split_dataset(make_unsplit_dataset(samples))
    assert len(result.samples) == len(samples)
    assert all(a.image.parent != b.image.parent for a, b in iter_cross_split_pairs(result))


def test_frames_of_one_flight_with_unrelated_names_share_no_ground_across_splits(tmp_path):
    ground = make_canopy(200 + 50 * 30, 150)
    samples = [write_sample(tmp_path / f"{left}.jpg", ground[:, left : left + 200]) for left in range(0, 50 * 30, 50)]
    result = split_dataset(make_unsplit_dataset(samples))
    assert min(abs(int(a.image.stem) - int(b.image.stem)) for a, b in iter_cross_split_pairs(result)) >= 200
    assert len(result.splits["train"]) >= 12
    assert "share ground with another split were left out" in result.warnings[0]


def test_neighbouring_frames_are_matched_by_name():
    samples = [make_sample(f"flight_frame{10 * index:06d}.jpg", [BOX]) for index in range(100)]
    result = split_dataset(make_unsplit_dataset(samples), by_pixels=False)
    assert min(abs(int(a.image.stem[-6:]) - int(b.image.stem[-6:])) for a, b in iter_cross_split_pairs(result)) > 30
    assert len(result.samples) >= 85


@pytest.mark.parametrize(("side", "min_retained"), [(1.0, 400), (1.2, 320)], ids=["abutting", "overlapping"])
def test_tiles_of_one_orthophoto_are_split_by_blocks_of_ground(side, min_retained):
    samples = [
        make_sample(f"{x}-{y}.jpg", [BOX], footprint=shapely.box(*np.multiply((x, y, x + side, y + side), 5e-4)))
        for x, y in product(range(20), repeat=2)
    ]
    result = split_dataset(make_unsplit_dataset(samples), by_pixels=False)
    assert not any(a.footprint.overlaps(b.footprint) for a, b in iter_cross_split_pairs(result))
    assert len(result.samples) >= min_retained
    assert all(25 <= len(result.splits[name]) <= 55 for name in ("val", "test"))


def test_a_logo_on_every_image_does_not_relate_them(tmp_path):
    images = [make_canopy(384, 384, seed) for seed in range(3)]
    for rgb in images:
        rgb[:90, :90] = make_canopy(90, 90, 99)
    samples = [write_sample(tmp_path / f"{index}.jpg", rgb) for index, rgb in enumerate(images)]
    assert RelatedImageFinder(samples).find_pairs(range(3), range(3)) == set()


def test_leak_in_existing_splits_is_detected(tmp_path):
    ground = make_canopy(300, 200)
    left, right = (
        write_sample(tmp_path / "a.jpg", ground[:, :200]),
        write_sample(tmp_path / "b.jpg", ground[::-1, 100:]),
    )
    blank, other = (
        write_sample(tmp_path / "c.jpg", ground * 0),
        write_sample(tmp_path / "d.jpg", make_canopy(200, 200, 1)),
    )
    dataset = Dataset(["oak"], {"train": [left, other], "val": [blank], "test": [right]})
    assert find_leaks(dataset) == [(("train", left), ("test", right))]


def test_copies_of_one_image_cannot_be_split():
    with pytest.raises(BadInput, match="too little separate ground"):
        split_dataset(
            make_unsplit_dataset([make_sample(f"a_aug{copy}.jpg", [BOX]) for copy in range(20)]), by_pixels=False
        )


def test_a_ratio_of_zero_leaves_that_split_out():
    result = split_dataset(
        make_unsplit_dataset([make_sample(f"{index}.jpg", [BOX]) for index in range(20)]), (3, 1, 0), by_pixels=False
    )
    assert {name: len(item) for name, item in result.splits.items()} == {"train": 15, "val": 5}
