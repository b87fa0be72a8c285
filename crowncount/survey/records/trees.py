"""Trees, as columns of arrays and as single rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from crowncount.survey.detection.merging import compute_centres


class Tree(NamedTuple):
    """One listed tree. `Result.get_columns` returns the same fields as arrays."""

    species: str
    confidence: float | None  # None for a tree that a person added
    box: list[float]  # left, top, right and bottom, in pixels of the upright image; a point for one that was added
    lon: float | None = None
    lat: float | None = None
    crown_m: float | None = None  # the mean of the box's two sides
    plot: str | None = None
    id: int | None = None  # stable across corrections and confidence thresholds
    height_m: float | None = None
    species_probability: float | None = None  # from a classifier; 1 for a tree that a person named
    crown_area_m2: float | None = None  # of the vegetation in the box
    vegetation_index: float | None = None  # the inventory's `vigour.index` names it
    size_rank: float | None = None  # the percentile of `crown_area_m2` in the tree's plot
    vigour_rank: float | None = None  # the percentile of `vegetation_index` in the tree's plot
    weakness: str | None = None  # "small", "pale" or "small and pale", compared with its neighbours


@dataclass(frozen=True)
class Trees:
    """The stored columns of a list of trees. An unknown number is NaN."""

    ids: np.ndarray
    boxes: np.ndarray
    confidences: np.ndarray
    labels: np.ndarray
    heights_m: np.ndarray
    crown_areas_m2: np.ndarray
    vegetation_indexes: np.ndarray

    @classmethod
    def from_detections(
        cls, boxes: np.ndarray, confidences: np.ndarray, labels: np.ndarray, first_id: int = 1
    ) -> Trees:
        unknown = np.full((3, len(boxes)), np.nan)
        return cls(np.arange(first_id, first_id + len(boxes)), boxes, confidences, labels, *unknown)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, selection: np.ndarray) -> Trees:
        rows = np.flatnonzero(selection) if selection.dtype == bool else selection  # `take` is faster than a mask
        return Trees(**{name: column.take(rows, axis=0) for name, column in self.to_arrays().items()})

    def __add__(self, other: Trees) -> Trees:
        return Trees(
            **{name: np.concatenate([column, getattr(other, name)]) for name, column in self.to_arrays().items()}
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def centres(self) -> np.ndarray:
        return compute_centres(self.boxes)


def meets_threshold(confidences: np.ndarray, threshold: float) -> np.ndarray:
    """Mask the confidences that are at least `threshold`. The comparison is in float32, as in the engine."""
    return confidences.astype(np.float32) >= np.float32(threshold)
