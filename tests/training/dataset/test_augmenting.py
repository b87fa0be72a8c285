import cv2
import numpy as np
import pytest

from crowncount.errors import BadInput
from crowncount.training.dataset import Dataset, load
from crowncount.training.dataset.augmenting import augment_dataset, augment_sample
from tests.training.dataset.factories import list_crowns, make_canopy, make_sample, write_file


@pytest.mark.parametrize("seed", range(8))
def test_a_box_still_fits_its_crown_tightly(seed):
    rgb = np.zeros((200, 300, 3), np.uint8)
    cv2.ellipse(rgb, (120, 80), (40, 20), 0, 0, 360, (255, 0, 0), cv2.FILLED)
    augmented, pixels = augment_sample(
        make_sample("a.jpg", [(80, 60, 161, 101)], size=(300, 200)), rgb, np.random.default_rng(seed)
    )
    left, top, width, height = cv2.boundingRect(((pixels[..., 0] > 110) & (pixels[..., 1] < 9)).astype(np.uint8))
    assert augmented.boxes[0] == pytest.approx([left, top, left + width, top + height], abs=1.5)


def test_crown_rotated_out_of_the_image_loses_its_label():
    crowns = make_sample("a.jpg", [(0, 0, 6, 6), (90, 90, 110, 110)], [0, 1], size=(200, 200))
    assert augment_sample(crowns, make_canopy(200, 200), np.random.default_rng(0))[0].labels.tolist() == [1]


def test_only_training_images_of_the_chosen_species_are_copied(tmp_path):
    def write_sample(name, label):
        return make_sample(write_file(tmp_path / f"{name}.jpg", make_canopy(100, 100)), [(40, 40, 60, 60)], [label])

    dataset = Dataset(
        ["oak", "pine"], {"train": [write_sample("a", 0), write_sample("b", 1)], "test": [write_sample("c", 1)]}
    )
    augment_dataset(dataset, tmp_path / "out", copies=2, species=["Pine"])
    names = [("train", "a"), ("train", "b"), ("train", "b_aug1"), ("train", "b_aug2"), ("test", "c")]
    assert list(list_crowns(load(tmp_path / "out"))) == names
    assert (tmp_path / "out/images/test/c.jpg").read_bytes() == (tmp_path / "c.jpg").read_bytes()


def test_augmenting_before_the_split_is_refused(tmp_path):
    with pytest.raises(BadInput, match="dataset split"):
        augment_dataset(Dataset(["oak"], {"all": [make_sample("a.jpg")]}), tmp_path / "out")
