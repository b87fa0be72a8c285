"""The plausible range of an unchecked count. It is a rule of thumb, not a confidence interval.

A count is unreliable when many of its trees score just above the threshold, because then many that score just below it
are probably trees too, and many of those counted are probably not. The sensitivity measures this: it is the count
divided by the count at a threshold that is `_SCORE_STEP` higher. The range runs from the count divided by a factor to
the count multiplied by it, and the factor grows with the sensitivity. Only counted trees' scores are needed, so the
rule applies to any model at any threshold, and to stored surveys.
"""

import math

import numpy as np

_SCORE_STEP = 0.15
_MIN_SENSITIVITY, _MAX_SENSITIVITY = 1.25, 2.0
_MIN_FACTOR, _MAX_FACTOR = 1.19, 2.3
_PSEUDOCOUNT = 3


def compute_range_factor(scores: np.ndarray, threshold: float) -> float:
    """Return the factor by which the count may be wrong, given the scores of the trees that the model counts."""
    confident_count = np.count_nonzero(scores >= threshold + _SCORE_STEP)
    sensitivity = (len(scores) + _PSEUDOCOUNT * _MIN_SENSITIVITY) / (confident_count + _PSEUDOCOUNT)
    fraction = min(max((sensitivity - _MIN_SENSITIVITY) / (_MAX_SENSITIVITY - _MIN_SENSITIVITY), 0), 1)
    return float(_MIN_FACTOR + fraction * (_MAX_FACTOR - _MIN_FACTOR))


def compute_plausible_range(count: int, factor: float) -> dict[str, int]:
    """Return `low` and `high`. A small count varies by chance, so the margin is at least its square root."""
    min_margin = max(math.sqrt(count), 1)
    low, high = min(count / factor, count - min_margin), max(count * factor, count + min_margin)
    return {"low": max(round(low), 0), "high": round(high)}


def describe_plausible_range(limits: dict[str, int]) -> str:
    return (
        f"The plausible range is {limits['low']:,} to {limits['high']:,} trees, a rough guide from the model's scores. "
        "To narrow it, check a random sample of patches."
    )
