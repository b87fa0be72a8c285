"""Measures the agreement between two sets of detections of the same images."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_SPECIES_OFFSET_PX = 1e6


class Agreement(NamedTuple):
    detected_count: int
    expected_count: int
    matched_count: int

    @classmethod
    def from_box_pairs(cls, pairs: Iterable[tuple[np.ndarray, np.ndarray]], iou: float) -> Agreement:
        """Sum the counts over `pairs`, which holds the detected and the expected boxes of each image."""
        counts = [(len(boxes), len(expected), count_matches(boxes, expected, iou)) for boxes, expected in pairs]
        return cls(*np.sum([(0, 0, 0), *counts], axis=0).tolist())

    @property
    def f1(self) -> float:
        return 2 * self.matched_count / max(self.detected_count + self.expected_count, 1)

    @property
    def count_error(self) -> float:
        return (self.detected_count - self.expected_count) / max(self.expected_count, 1)

    def __str__(self) -> str:
        counts = f"{self.detected_count:,} trees against {self.expected_count:,}"
        return f"F1 {self.f1:.3f}, and {counts} ({self.count_error:+.1%})"


def offset_boxes_by_species(boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Translate the boxes by a large offset for each label, so that only boxes of the same species can match."""
    return boxes + labels[:, None].astype(np.float64) * _SPECIES_OFFSET_PX


def count_matches(first: np.ndarray, second: np.ndarray, iou: float) -> int:
    """Count the one-to-one matches with an IoU of at least `iou`, matching greedily from the highest IoU."""
    first, second = np.reshape(first, (-1, 1, 4)), np.reshape(second, (1, -1, 4))
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    intersection = sides.clip(0).prod(-1)
    total_area = sum((boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (first, second))
    overlap = intersection / (total_area - intersection)
    rows, columns = (overlap >= iou).nonzero()
    paired_rows, paired_columns = set(), set()
    for pair in np.argsort(-overlap[rows, columns], kind="stable"):
        if rows[pair] not in paired_rows and columns[pair] not in paired_columns:
            paired_rows.add(rows[pair])
            paired_columns.add(columns[pair])
    return len(paired_rows)
