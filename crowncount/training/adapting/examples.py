"""Turns a survey's checked patches into labelled images, at the scale that the adapted model will work at.

A tree that the survey's model detected keeps its box, and trains both position and size. A tree that a user added is a
point, and trains only position. It gets a placeholder box, the median of its species, whose only purpose is to select
the anchors that should detect it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
import shapely.affinity
from scipy.spatial import KDTree

from crowncount.survey.detection.merging import compute_centres
from crowncount.survey.detection.scale import TYPICAL_CROWN_FRACTION
from crowncount.survey.imagery.source import ImageSource, read_crop
from crowncount.survey.inventory.result import Result
from crowncount.survey.records.review import SamplePatch

CROWN_PX = 32  # a typical crown's width in the model's input
NATIVE_SCALE_RANGE = (0.8, 1.25)  # a scale in this range is rounded to 1
MAX_UPSCALE = 2.4  # a survey warns above this factor
CROWN_TO_SPACING_RANGE = (0.5, 1.5)
# Boxes that are typically wider than this many tree spacings enclose groups of trees, so their sizes are not used.
MAX_BOX_SPACINGS = 3
MIN_BOX_PX = 10  # a box must contain a point of the network's 8 px grid
MIN_BOXES = 5
CONTEXT_PX = 64
MAX_PATCH_PX = 1536  # bounds memory when a sparse survey has very large patches


class TreePoints(NamedTuple):
    """Detected trees: their centres, species and mean box sides."""

    points: np.ndarray
    species: np.ndarray
    widths: np.ndarray

    @classmethod
    def from_boxes(cls, boxes: np.ndarray, species: np.ndarray) -> TreePoints:
        return cls(compute_centres(boxes), species, (boxes[:, 2:] - boxes[:, :2]).mean(axis=1))


@dataclass(frozen=True, eq=False)
class PatchExample:
    """A checked patch, in an image that also shows unchecked ground around it. Positions are in its pixels."""

    pixels: np.ndarray
    ground: shapely.Geometry  # the patch
    boxes: np.ndarray
    labels: np.ndarray
    is_point: np.ndarray  # which of `boxes` are placeholders
    surveyed: TreePoints  # the detections of the survey's model in the patch


@dataclass(frozen=True)
class InputGeometry:
    """The scale and crown sizes of the adapted model's input. Lengths are in the model's pixels."""

    scale: np.ndarray  # model pixels per image pixel, across and down
    crown_px: float
    large_crown_px: float

    @property
    def tile_px(self) -> int:
        return _round_up_to_stride(min(5 * self.large_crown_px, 640))

    @property
    def crop_px(self) -> int:
        return _round_up_to_stride(min(2 * self.large_crown_px, 320))


def read_examples(
    result: Result, patches: Sequence[SamplePatch], source: ImageSource
) -> tuple[list[PatchExample], list[str], InputGeometry]:
    """Return an example for each patch, the species in the patches, and the geometry that suits their trees."""
    rows_by_patch = result.review.find_points_in_patches(patches, result.listed.centres)
    trees = result.listed[np.concatenate(rows_by_patch)]
    patch_indices = np.repeat(np.arange(len(patches)), [len(rows) for rows in rows_by_patch])
    used_labels, labels = np.unique(trees.labels, return_inverse=True)

    # A raster in degrees has oblong pixels, and the model sees square ones.
    ground = result.ground
    aspect_scale = np.divide(ground.gsd_xy_m, ground.gsd_m) if ground.gsd_xy_m and ground.gsd_m else np.ones(2)
    sizes = (trees.boxes[:, 2:] - trees.boxes[:, :2]) * aspect_scale
    sizes, is_point, crown_width = _estimate_sizes(trees.centres * aspect_scale, sizes, labels)
    scale = min(CROWN_PX / crown_width, MAX_UPSCALE)
    if NATIVE_SCALE_RANGE[0] <= scale <= NATIVE_SCALE_RANGE[1]:
        scale = 1.0
    max_patch_px = max(max(right - left, bottom - top) for left, top, right, bottom in (patch.box for patch in patches))
    scale = min(scale, MAX_PATCH_PX / max_patch_px)
    sizes = np.maximum(sizes * scale, MIN_BOX_PX)
    large_crown_px = max(
        float(np.percentile(sizes.max(axis=1), 95)), crown_width * scale / TYPICAL_CROWN_FRACTION, CROWN_PX
    )
    geometry = InputGeometry(scale * aspect_scale, crown_width * scale, large_crown_px)

    detected = result.classified[result.counted]
    species = np.array(result.classes)[detected.labels]
    detected_rows = result.review.find_points_in_patches(patches, detected.centres)
    examples = []
    for index, (patch, rows) in enumerate(zip(patches, detected_rows, strict=True)):
        pixels, corner = _read_patch_image(source, patch, geometry)
        in_patch = patch_indices == index
        points, half_sizes = trees.centres[in_patch] * geometry.scale - corner, sizes[in_patch] / 2
        boxes = np.hstack([points - half_sizes, points + half_sizes])
        outline = shapely.affinity.affine_transform(patch.shape, [geometry.scale[0], 0, 0, geometry.scale[1], *-corner])
        detected_boxes = detected.boxes[rows] * np.tile(geometry.scale, 2) - np.tile(corner, 2)
        surveyed = TreePoints.from_boxes(detected_boxes, species[rows])
        examples.append(PatchExample(pixels, outline, boxes, labels[in_patch], is_point[in_patch], surveyed))
    return examples, [result.classes[label] for label in used_labels], geometry


def _estimate_sizes(points: np.ndarray, sizes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return `sizes` with placeholders for the points, the mask of the points, and the typical crown width.

    The typical width, which sets the scale, is bounded by the spacing of the trees, because a model that is new to a
    site may have detected single fronds or whole rows. Detected boxes are never resized.
    """
    spacing = max(float(np.median(KDTree(points).query(points, k=2)[0][:, 1])), 1)
    widths, has_box = sizes.mean(axis=1), sizes.all(axis=1)
    median_width = float(np.median(widths[has_box])) if has_box.sum() >= MIN_BOXES else spacing
    crown_width = float(np.clip(median_width, *np.multiply(CROWN_TO_SPACING_RANGE, spacing)))
    if median_width > MAX_BOX_SPACINGS * spacing:
        has_box[:] = False
    sizes = sizes.copy()
    for label in np.unique(labels):
        peer_widths = widths[has_box & (labels == label)]
        sizes[~has_box & (labels == label)] = np.median(peer_widths) if len(peer_widths) >= MIN_BOXES else crown_width
    return sizes, ~has_box, crown_width


def _read_patch_image(
    source: ImageSource, patch: SamplePatch, geometry: InputGeometry
) -> tuple[np.ndarray, np.ndarray]:
    """Read at least a tile around the patch. Return its pixels, and its top left corner in the scaled image."""
    top_left, bottom_right = np.reshape(patch.box, (2, 2)) * geometry.scale
    width, height = (
        max(_round_up_to_stride(side + 2 * CONTEXT_PX), geometry.tile_px) for side in bottom_right - top_left
    )
    corner = np.rint((top_left + bottom_right - (width, height)) / 2)
    box = np.array([corner, np.add(corner, (width, height))]) / geometry.scale
    return read_crop(source, box.ravel().tolist(), (width, height)), corner


def _round_up_to_stride(length: float) -> int:
    return 32 * math.ceil(length / 32)
