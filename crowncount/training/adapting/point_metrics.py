"""Compares detections with checked trees, and calibrates class scores to the checked counts.

Checked trees are points, so a detection matches one if it lies within half a crown's width, whatever its box. The main
metric is the number of corrections: the trees that a user would have to add, remove or rename.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.special import softmax

from crowncount.training.adapting.examples import MIN_BOXES, PatchExample, TreePoints

ITERATIONS = 500
TEMPERATURE = 0.2  # in logits, like the two limits
MAX_SHIFT = 3.5  # this counts scores from 0.03
MAX_CLASS_BIAS = 2.0  # between a class's shift and the median shift, because a rare class gives a noisy estimate


class PointErrors(NamedTuple):
    corrections: int
    miscount: int  # the sum over the patches of the absolute count error
    counts: dict[str, int]  # the detections by species
    mean_width_px: float | None
    width_ratio: float | None  # the median of detected over checked width; None if under MIN_BOXES trees have both


def compute_errors(
    predictions: Sequence[TreePoints], examples: Sequence[PatchExample], classes: Sequence[str], crown_px: float
) -> PointErrors:
    """Score one prediction per example. A detection outside the patch can match a tree, but is never false."""
    corrections = miscount = 0
    counts: Counter[str] = Counter()
    widths: list[float] = []
    width_ratios: list[float] = []
    for prediction, example in zip(predictions, examples, strict=True):
        checked = TreePoints.from_boxes(example.boxes, np.array(classes)[example.labels])
        distances = cdist(prediction.points, checked.points) / (np.maximum(checked.widths, crown_px) / 2)
        rows, columns = linear_sum_assignment(np.where(distances < 1, distances, distances.size))
        paired = distances[rows, columns] < 1
        rows, columns = rows[paired], columns[paired]
        in_patch = shapely.intersects_xy(example.ground, prediction.points)
        in_patch[rows] = True
        false_count, missed_count = int(in_patch.sum()) - len(rows), len(example.labels) - len(rows)
        misnamed_count = int((prediction.species[rows] != checked.species[columns]).sum())
        corrections += false_count + missed_count + misnamed_count
        miscount += abs(false_count - missed_count)
        counts.update(prediction.species[in_patch].tolist())
        widths.extend(prediction.widths[in_patch])
        width_ratios.extend((prediction.widths[rows] / checked.widths[columns])[~example.is_point[columns]])
    width_ratio = float(np.median(width_ratios)) if len(width_ratios) >= MIN_BOXES else None
    return PointErrors(corrections, miscount, dict(counts), float(np.mean(widths)) if widths else None, width_ratio)


def fit_logit_shifts(logits: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the shift of each class's logit at which the candidates above 0 number `counts`, class by class.

    A candidate takes the class of its highest logit, so shifting one class changes the counts of the others, and all
    shifts are updated together until they converge. Counts are soft (a softmax at TEMPERATURE); otherwise one extra
    tree could put the threshold inside a cluster of equal scores, where the count is unstable.
    """
    shifts = np.zeros(len(counts))
    background_logit = np.zeros((len(logits), 1))
    for _ in range(ITERATIONS):
        soft_counts = softmax(np.hstack([logits + shifts, background_logit]) / TEMPERATURE, axis=1)[:, :-1].sum(axis=0)
        shifts += TEMPERATURE * np.log((counts + 1) / (soft_counts + 1))
        shifts = shifts.clip(np.median(shifts) - MAX_CLASS_BIAS, np.median(shifts) + MAX_CLASS_BIAS).clip(max=MAX_SHIFT)
    return shifts
