"""The in-memory form of a dataset, independent of its label format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import numpy as np
from shapely import Polygon

from crowncount.errors import BadInput

SPLITS = ("train", "val", "test")
UNSPLIT = "all"

# Training's scale jitter is wider than this, so images this close can share one nominal resolution.
GSD_TOLERANCE = 0.05

# A crown cut by an edge stays a label if this fraction of its box is visible. Some tile always shows a quarter.
MIN_VISIBLE_FRACTION = 0.24


@dataclass(frozen=True, eq=False)
class Sample:
    """One image and its crowns: `boxes` are left, top, right, bottom in pixels of the upright image."""

    image: Path
    width: int
    height: int
    boxes: np.ndarray
    labels: np.ndarray
    gsd_m: float | None = None
    footprint: Polygon | None = None  # the ground shown, in longitude and latitude


@dataclass(frozen=True, eq=False)
class Dataset:
    """Samples by split. Data that has not been split has the one split `all`."""

    classes: list[str]
    splits: dict[str, list[Sample]]
    warnings: list[str] = field(default_factory=list)

    @property
    def samples(self) -> list[Sample]:
        return [sample for samples in self.splits.values() for sample in samples]

    @property
    def gsd_m(self) -> float | None:
        """The ground resolution that all the images share, or None if it is unknown or mixed."""
        known = [sample.gsd_m for sample in self.samples if sample.gsd_m is not None]
        if not known or len(known) < len(self.samples):
            return None
        return median(known) if math.isclose(min(known), max(known), rel_tol=GSD_TOLERANCE) else None

    @property
    def held_out(self) -> str:
        """The split that is evaluated by default."""
        return UNSPLIT if list(self.splits) == [UNSPLIT] else "test"

    def with_default_gsd(self, gsd_m: float | None) -> Dataset:
        """Return the dataset with `gsd_m` set on the images whose ground resolution is unknown."""
        if gsd_m is not None and not 0 < gsd_m < math.inf:
            raise BadInput("`gsd_m` is metres per pixel, and must be above 0.")
        splits = {
            name: [replace(sample, gsd_m=sample.gsd_m or gsd_m) for sample in samples]
            for name, samples in self.splits.items()
        }
        return replace(self, splits=splits)

    def split(self, name: str) -> list[Sample]:
        """Return the samples of one split, or raise BadInput with the names of the existing splits."""
        if self.splits.get(name):
            return self.splits[name]
        hint = " `crowncount dataset split` makes train, val and test." if UNSPLIT in self.splits else ""
        raise BadInput(f"The data has no images in a split named {name!r}; it has {', '.join(self.splits)}.{hint}")


def count_crowns(samples: Sequence[Sample], class_count: int) -> np.ndarray:
    """Count the crowns per image (rows) and class (columns)."""
    counts = [np.bincount(sample.labels, minlength=class_count) for sample in samples]
    return np.array(counts, dtype=np.int64).reshape(len(samples), class_count)


def transform_boxes(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply a 2x3 affine map to the ellipses inscribed in `boxes`, and return their bounding boxes.

    A crown is closer to an ellipse than to a rectangle. Rotating a box's corners would widen it by 41% at 45 degrees.
    """
    linear, offset = matrix[:, :2], matrix[:, 2]
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 @ linear.T + offset
    radii = np.sqrt(((boxes[:, 2:] - boxes[:, :2]) / 2) ** 2 @ (linear**2).T)
    return np.hstack((centres - radii, centres + radii))


def clip_boxes(boxes: np.ndarray, width: float, height: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes clipped to the image, and the mask of those with at least MIN_VISIBLE_FRACTION inside it."""
    clipped = np.clip(boxes, 0, [width, height, width, height]).astype(np.float32)
    full, visible = ((xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1) for xyxy in (boxes, clipped))
    return clipped, (visible > 0) & (visible >= MIN_VISIBLE_FRACTION * full)
