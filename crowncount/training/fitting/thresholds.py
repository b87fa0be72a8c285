"""Chooses the confidence and NMS thresholds with the lowest count error among those with nearly the best F1."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logit

from crowncount.training.evaluation.matching import Matches
from crowncount.training.evaluation.metrics import CONFIDENCES, compute_count_scores, compute_f1_curves

IOUS = (0.3, 0.4, 0.5, 0.6)
DEFAULT_CONFIDENCE, DEFAULT_IOU = 0.25, 0.5
GRID = CONFIDENCES[1:-1]
SHIFT_FRACTIONS = (1.0, 0.5, 0.0)
F1_TOLERANCE = 0.02
OVERCOUNT_TOLERANCE = 0.05
MIN_F1 = 0.1
MIN_CROWNS = 30  # the minimum for a species to get its own threshold


@dataclass(frozen=True)
class TunedThresholds:
    confidence: float
    iou: float
    shifts: list[float]  # added to each species' logit, these move its own best threshold to `confidence`


def filter_matches(matches: Matches, confidence: float) -> Matches:
    """Return the matches at or above `confidence`. Removing weaker detections never changes stronger ones' matches."""
    keep_mask = matches.confidences >= confidence
    columns = {name: getattr(matches, name)[..., keep_mask] for name in ("images", "labels", "confidences", "hits")}
    return replace(matches, **columns)


def _compute_curves(matches: Matches, labelled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return F1 and the relative count error at each confidence of GRID (rows), per species and then overall."""
    counts = [
        compute_count_scores(filter_matches(matches, confidence), labelled, np.ones((1, len(labelled))))
        for confidence in GRID
    ]
    # The per-image error alone favours undercounting, so the bias of the total is added.
    errors = [(scores["mae"] + abs(scores["bias"]))[0] / scores["labelled"][0].clip(1) for scores in counts]
    return np.nan_to_num(compute_f1_curves(matches, labelled)[1:-1]), np.array(errors)


def _select_row(f1: np.ndarray, errors: np.ndarray, best_f1: float) -> int:
    """Return the row with the lowest count error among those whose F1 is near `best_f1`, or else the highest."""
    errors = np.where(f1 >= min(max(best_f1 - F1_TOLERANCE, best_f1 / 2), f1.max()), errors, np.inf)
    first = np.lexsort((-f1, errors))[0]
    # On a small split a range of thresholds ties. Its midpoint has the widest margin on other imagery.
    tied = np.flatnonzero((errors == errors[first]) & (f1 == f1[first]))
    return int(tied[len(tied) // 2])


def _select_setting(curves: Mapping[float, tuple[np.ndarray, np.ndarray]], default: float) -> tuple[float, np.ndarray]:
    """Return the setting with the lowest count error (ties: nearest to `default`), and each column's confidence."""
    best_f1 = np.max([f1.max(0) for f1, _ in curves.values()], axis=0)
    ranked = []
    for setting, (f1, errors) in curves.items():
        rows = [_select_row(*column) for column in zip(f1.T, errors.T, best_f1, strict=True)]
        shortfall = (best_f1 - F1_TOLERANCE - f1.max(0)).clip(0).sum()
        ranked.append((shortfall, errors[rows, np.arange(len(rows))].sum(), abs(setting - default), setting, rows))
    *_, setting, rows = min(ranked)
    return setting, GRID[rows]


def choose_thresholds(
    matches_by_iou: Mapping[float, Matches], labelled: np.ndarray, views: int = 1, by_species: bool = True
) -> TunedThresholds | None:
    """Choose the NMS IoU, the confidence and the logit shifts. Return None if the model detects no crown.

    Each species gets the confidence with the lowest count error within F1_TOLERANCE of its best F1. A model has one
    threshold, so their mean is used, and each species' logit is shifted to move its own optimum there. `labelled`
    counts the crowns by image and species, and includes each image `views` times.
    """
    curves = {iou: _compute_curves(matches, labelled) for iou, matches in matches_by_iou.items()}
    best_f1 = np.max([f1.max(0) for f1, _ in curves.values()], axis=0)
    if not best_f1.any():
        return None
    # Rare species, and those with an F1 below MIN_F1, use the threshold of all species together.
    has_own_threshold = (labelled.sum(0) >= MIN_CROWNS * views) & (best_f1[:-1] >= MIN_F1)
    columns = np.where(has_own_threshold & by_species, np.arange(len(has_own_threshold)), -1)
    iou, confidences = _select_setting(
        {iou: (f1[:, columns], errors[:, columns]) for iou, (f1, errors) in curves.items()}, DEFAULT_IOU
    )
    common = confidences.mean().round(2)
    return TunedThresholds(float(common), iou, (logit(common) - logit(confidences.round(2))).tolist())


def compute_overcount_shifts(matches: Matches, labelled: np.ndarray, confidence: float, fallback: int) -> list[float]:
    """Return the logit shifts that reduce each species that `confidence` overcounts to its labelled count.

    No shift is positive, and the `fallback` class has none, so no crown of that class is renamed as a species.
    """
    shifts = [0.0] * labelled.shape[1]
    for label, crowns in enumerate(labelled.sum(0).tolist()):
        scores = np.sort(matches.confidences[matches.labels == label])[::-1]
        is_overcounted = np.count_nonzero(scores >= confidence) > crowns * (1 + OVERCOUNT_TOLERANCE)
        if is_overcounted and label != fallback and crowns >= MIN_CROWNS:
            shifts[label] = float(logit(confidence) - logit(scores[crowns - 1 : crowns + 1].mean()))
    return shifts


def validate_shifts(
    thresholds: TunedThresholds, match_with_shifts: Callable[[list[float]], Matches], labelled: np.ndarray
) -> TunedThresholds:
    """Scale the shifts by the one of SHIFT_FRACTIONS that counts best when `match_with_shifts` runs the model.

    A crown takes the class of its highest score, so shifting a species up also takes crowns from the others.
    """
    if not np.any(thresholds.shifts):
        return thresholds
    shifts = {fraction: [fraction * shift for shift in thresholds.shifts] for fraction in SHIFT_FRACTIONS}
    weights = np.minimum(labelled.sum(0), MIN_CROWNS)  # a rare species must not outweigh a common one
    curves = {}
    for fraction in SHIFT_FRACTIONS:
        f1, errors = (
            curve[:, :-1] @ weights / weights.sum()
            for curve in _compute_curves(match_with_shifts(shifts[fraction]), labelled)
        )
        curves[fraction] = f1[:, None], errors[:, None]
    fraction, (confidence,) = _select_setting(curves, 1)
    return TunedThresholds(round(float(confidence), 2), thresholds.iou, shifts[fraction])
