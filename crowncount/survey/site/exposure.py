"""Equalises the exposure of a flight's photos, so that a crown looks the same whichever photo it is rendered from."""

from collections.abc import Sequence

import cv2
import numpy as np

from crowncount.survey.site.canopy import PhotoProjection
from crowncount.survey.site.photos import project_points, sample_photo

_ITERATIONS = 15
_SHRINKAGE = 0.98  # draws the gains towards 1, so that real changes of brightness across a site are kept
_BLUR_PX = 2


def estimate_gains(views: Sequence[PhotoProjection], depths: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the factor by which to multiply each photo's pixels. `depths` is the depth map of a grid of `size`.

    Each photo's log gain is repeatedly set to its mean difference from the average of all photos of the same cells.
    """
    steps, cells, levels = np.divide(size, depths.shape[::-1]), [], []
    for view in views:
        left, top, right, bottom = np.clip(view.box / np.tile(steps, 2), 0, depths.shape[::-1] * 2).astype(int)
        rows, columns = np.mgrid[top:bottom, left:right]
        x, y = project_points(view.camera, (columns + 0.5) * steps[0], (rows + 0.5) * steps[1], depths[rows, columns])
        in_frame = (np.abs(x - 0.5) < 0.5) & (np.abs(y - 0.5) < 0.5)
        grey = cv2.GaussianBlur(cv2.cvtColor(view.thumbnail, cv2.COLOR_RGB2GRAY), (0, 0), _BLUR_PX)
        cells.append((rows * depths.shape[1] + columns)[in_frame])
        levels.append(np.log(sample_photo(grey, x, y, cv2.INTER_LINEAR)[in_frame] + 1.0))
    photo, cell, level = np.repeat(np.arange(len(views)), list(map(len, cells))), np.hstack(cells), np.hstack(levels)
    view_counts, log_gains = np.bincount(cell)[cell], np.zeros(len(views))
    cell_counts = np.maximum(np.bincount(photo, minlength=len(views)), 1)
    for _ in range(_ITERATIONS):
        averages = np.bincount(cell, level + log_gains[photo])[cell] / view_counts
        log_gains = _SHRINKAGE * np.bincount(photo, averages - level, len(views)) / cell_counts
    return np.exp(log_gains)
