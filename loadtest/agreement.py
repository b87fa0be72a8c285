"""The F1 score between two sets of boxes."""

import numpy as np

from crowncount.survey.detection.agreement import Agreement


def compute_f1(first: np.ndarray, second: np.ndarray, iou: float = 0.5) -> float:
    return Agreement.from_box_pairs([(first, second)], iou).f1
