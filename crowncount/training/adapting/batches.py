"""Samples training crops from the checked patches. Pixels outside a patch are excluded from the background loss."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import shapely

from crowncount.survey.detection.merging import compute_centres
from crowncount.training.adapting.examples import InputGeometry, PatchExample
from crowncount.training.augment import colours
from crowncount.training.augment.crops import warp_image
from crowncount.training.dataset.samples import clip_boxes, transform_boxes

ZOOM_RANGE = (0.8, 1.25)
BRIGHTNESS_JITTER = 0.2
COLOUR_JITTER = 0.08  # mild, since colour tells species apart
STRIDE = 8  # of the network's finest grid
# A tree centred just outside a patch has no label, but extends this fraction of a crown's width into the patch.
IGNORED_EDGE_FRACTION = 0.25


class PatchBatchSampler:
    def __init__(self, examples: Sequence[PatchExample], geometry: InputGeometry, seed: int) -> None:
        self._examples, self._side, self._rng = examples, geometry.crop_px, np.random.default_rng(seed)
        margin = IGNORED_EDGE_FRACTION * geometry.crown_px
        self._labelled_regions = [example.ground.buffer(-margin) for example in examples]
        shapely.prepare(self._labelled_regions)
        areas = shapely.area([example.ground for example in examples])
        self._probabilities = areas / areas.sum()
        steps = np.arange(STRIDE / 2, self._side, STRIDE)
        self._grid = np.stack(np.meshgrid(steps, steps), axis=-1)

    def sample_batch(self, count: int) -> dict[str, np.ndarray]:
        """Return `count` crops in the format that `Learner.train_step` takes."""
        indices = self._rng.choice(len(self._examples), count, p=self._probabilities)
        pixels, trust, boxes, labels, is_point = zip(*map(self._sample_crop, indices), strict=True)
        corners = np.concatenate(boxes) / self._side
        return {
            "img": np.stack(pixels),
            "trust": np.stack(trust)[:, None].astype(np.float32),
            "bboxes": np.hstack([compute_centres(corners), corners[:, 2:] - corners[:, :2]]),
            "cls": np.concatenate(labels),
            "is_point": np.concatenate(is_point),
            "batch_idx": np.repeat(np.arange(count), [len(crop_labels) for crop_labels in labels]),
        }

    def _sample_crop(self, index: int) -> tuple[np.ndarray, ...]:
        """Return a crop's pixels, the mask of its fully labelled grid cells, and its boxes, labels and point flags."""
        example, side, rng = self._examples[index], self._side, self._rng
        top_left, bottom_right = np.reshape(example.ground.bounds, (2, 2))
        max_offset = np.maximum(bottom_right - top_left - side / 2, 2 * STRIDE) / 2
        centre = (top_left + bottom_right) / 2 + rng.uniform(-max_offset, max_offset)
        degrees, zoom = rng.uniform(0, 360), math.exp(rng.uniform(*np.log(ZOOM_RANGE)))
        rotation = cv2.getRotationMatrix2D((0, 0), degrees, zoom)[:, :2]
        linear = rotation * np.array([rng.choice((-1, 1)), 1])
        matrix = np.column_stack([linear, side / 2 - linear @ centre])

        pixels = warp_image(example.pixels, matrix, side, side)
        colour_map = colours.sample_jitter(np.array(cv2.mean(pixels)[:3]), BRIGHTNESS_JITTER, COLOUR_JITTER, rng)
        cells = (self._grid - matrix[:, 2]) @ np.linalg.inv(linear).T
        trust = shapely.contains_xy(self._labelled_regions[index], cells[..., 0], cells[..., 1])
        boxes, keep_mask = clip_boxes(transform_boxes(example.boxes, matrix), side, side)
        augmented = cv2.transform(pixels, colour_map[:3])
        return augmented, trust, boxes[keep_mask], example.labels[keep_mask], example.is_point[keep_mask]
