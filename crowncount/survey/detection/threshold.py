"""Chooses a survey's confidence threshold from its own scores, for the bundled model.

On imagery like its training data, the model gives crowns high scores and few boxes score near its nominal threshold.
On unfamiliar imagery it still ranks the crowns well, but gives many of them low scores. The score ratio tells the two
apart: it is the count at `MIN_THRESHOLD` divided by the count at the nominal threshold. The threshold falls from 0.45
to `MIN_THRESHOLD` as the ratio rises from 1.2 to 1.5. Pseudocounts keep a small image near the nominal threshold.

Two limits stop the threshold from falling further. The count may grow to `_MAX_COUNT_GAIN` times the nominal count, so
ground without confident crowns gains no false ones. The boxes may cover `_MAX_COVER` of the ground, because the further
boxes in a closed canopy are fragments of crowns that are already counted.

The input is the merged detections of the whole image, so the choice does not depend on blocks or on a job's parts.
"""

import math

import numpy as np

from crowncount.engines.model import Model

MIN_THRESHOLD = 0.2
# The constants were measured on these weights. Any other model uses the threshold in its metadata.
_CALIBRATED_SHA256 = "5f71e4fbf3a0ea8a74a3b9a28ef94b9c4b9f4dc4068a77a41eea392905df0b71"
_NOMINAL_RATIO, _NOMINAL_THRESHOLD = 1.3, 0.37
_RATIOS = np.array([1.2, _NOMINAL_RATIO, 1.5])
_THRESHOLDS = np.array([0.45, _NOMINAL_THRESHOLD, MIN_THRESHOLD])
_PSEUDOCOUNT = 10
_MAX_COUNT_GAIN = 1.9
_MAX_COVER = 0.8  # the sum of the boxes' areas, as a fraction of the imaged area


def has_adaptive_threshold(model: Model) -> bool:
    return model.sha256 == _CALIBRATED_SHA256


def choose_threshold(boxes: np.ndarray, scores: np.ndarray, imaged_px: float) -> float:
    """Return a multiple of 0.01, given every detection that reaches `MIN_THRESHOLD`, by descending score."""
    nominal_count = np.count_nonzero(scores >= _NOMINAL_THRESHOLD)
    max_count = np.count_nonzero(scores >= MIN_THRESHOLD)
    ratio = (max_count + _PSEUDOCOUNT * _NOMINAL_RATIO) / (nominal_count + _PSEUDOCOUNT)
    threshold = round(float(np.interp(ratio, _RATIOS, _THRESHOLDS)), 2)
    if threshold >= _NOMINAL_THRESHOLD:
        return threshold
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    count_limit = min(round(_MAX_COUNT_GAIN * nominal_count), int(areas.cumsum().searchsorted(_MAX_COVER * imaged_px)))
    if count_limit >= max_count:
        return threshold
    lowest_allowed = math.floor(scores[count_limit] * 100 + 1) / 100
    return min(max(threshold, lowest_allowed), _NOMINAL_THRESHOLD)
