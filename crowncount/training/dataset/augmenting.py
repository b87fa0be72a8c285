"""Offline augmentation. It applies to the train split only, so that no copy can leak into val or test."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from crowncount.engines.runtime import PADDING_VALUE
from crowncount.errors import BadInput
from crowncount.names import get_name_key
from crowncount.training.dataset.images import read_rgb
from crowncount.training.dataset.samples import Dataset, Sample, clip_boxes, transform_boxes
from crowncount.training.dataset.writing import LabelFormat, open_dataset_writer

ANGLES = (-45, -30, -15, 15, 30, 45)
BRIGHTNESS = (0.8, 1.2)
SCALE = (0.9, 1.1)


def augment_dataset(
    dataset: Dataset, output_directory: Path, *, copies: int = 4, species: Sequence[str] = (), seed: int = 0
) -> Dataset:
    """Write the dataset with `copies` variants of each training image that has one of `species` (default: any)."""
    keys = [get_name_key(name) for name in dataset.classes]
    if unknown := [name for name in species if get_name_key(name) not in keys]:
        raise BadInput(f"There is no class named {unknown[0]!r}; the classes are {', '.join(dataset.classes)}.")
    requested_labels = [keys.index(get_name_key(name)) for name in species]
    selected = dataset.split("train")
    if requested_labels:
        selected = [sample for sample in selected if np.isin(sample.labels, requested_labels).any()]
    rng = np.random.default_rng(seed)
    with open_dataset_writer(output_directory, dataset.classes, LabelFormat.YOLO, dataset.warnings) as writer:
        writer.add_all(dataset)
        for sample in selected:
            rgb = read_rgb(sample.image)
            for copy in range(1, copies + 1):
                augmented, pixels = augment_sample(sample, rgb, rng)
                writer.add_sample("train", replace(augmented, image=Path(f"{sample.image.stem}_aug{copy}.jpg")), pixels)
    return writer.dataset


def augment_sample(sample: Sample, rgb: np.ndarray, rng: np.random.Generator) -> tuple[Sample, np.ndarray]:
    """Randomly rotate, scale, flip and brighten the image, and return the transformed sample and pixels."""
    linear = cv2.getRotationMatrix2D((0, 0), rng.choice(ANGLES).item(), rng.uniform(*SCALE))[:, :2]
    linear *= rng.choice([-1, 1], size=2)
    centre = np.array([sample.width, sample.height]) / 2
    pixel_centre = centre - 0.5  # OpenCV's origin is the first pixel's centre, not its corner
    pixels = cv2.warpAffine(
        cv2.convertScaleAbs(rgb, alpha=rng.uniform(*BRIGHTNESS)),
        np.column_stack([linear, pixel_centre - linear @ pixel_centre]),
        (sample.width, sample.height),
        borderValue=(PADDING_VALUE,) * 3,
    )
    moved_boxes = transform_boxes(sample.boxes, np.column_stack([linear, centre - linear @ centre]))
    boxes, keep_mask = clip_boxes(moved_boxes, sample.width, sample.height)
    return replace(sample, boxes=boxes[keep_mask], labels=sample.labels[keep_mask]), pixels
