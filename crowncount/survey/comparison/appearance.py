"""Deciding from the imagery whether the ground under a crown has changed between two flights.

Both images are sampled on the same small grid over the crown. Two measures compare the samples: the correlation of
their brightness, which a change of lighting hardly affects, and the difference of their mean colours, after a linear
correction for lighting. Trees that both surveys found calibrate the measures, so that seasons which differ a great deal
give more undecided trees, and not more false changes.
"""

from collections.abc import Callable

import cv2
import numpy as np

from crowncount.survey.imagery.source import ImageSource, read_crop

CALIBRATION_TREES = 200
_MIN_CALIBRATION_TREES = 10
_CROP_PX, _SEARCH_PX = 20, 3  # the side of a sample, and the residual misalignment that is searched in each direction
_CROWN_FRACTION = 0.75  # of a crown's width that is sampled, which leaves out most of its neighbours
_BLOCK_PX = 1024  # the side of one read, at the resolution of the samples
_SAME_CORRELATION, _CHANGED_CORRELATION = 0.6, 0.5
_COLOUR_SIGMAS = 5.0
ToPixels = Callable[[np.ndarray], np.ndarray]


def sample_crowns(source: ImageSource, to_pixels: ToPixels, points: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Return a north-up square of RGB pixels around each point, with a margin of `_SEARCH_PX`."""
    side = _CROP_PX + 2 * _SEARCH_PX
    steps = (_CROWN_FRACTION * widths / _CROP_PX)[:, None]  # metres per sample
    centres = to_pixels(points)
    across, down = (to_pixels(points + steps * direction) - centres for direction in ([1, 0], [0, -1]))
    reaches = (np.abs(across) + np.abs(down)) * (side / 2 + 1)
    scale = min(1 / np.median(np.linalg.norm(across, axis=1)), 1)
    samples = np.empty((len(points), side, side, 3), np.uint8)
    block_px = _BLOCK_PX / scale if source.block_shape else np.inf  # a photo is decoded whole on every read
    blocks = np.unique((centres.clip(0) // block_px)[:, ::-1], axis=0, return_inverse=True)[1]
    for rows in np.split(np.argsort(blocks), np.cumsum(np.bincount(blocks))[:-1]):
        start = np.floor((centres[rows] - reaches[rows]).min(axis=0) * scale)
        size = (np.ceil((centres[rows] + reaches[rows]).max(axis=0) * scale) - start).astype(int)
        pixels = read_crop(source, np.concatenate([start, start + size]) / scale, tuple(size.tolist()))
        for row in rows:
            axes = np.column_stack([across[row], down[row]]) * scale
            origin = centres[row] * scale - start - 0.5 - axes.sum(axis=1) * (side - 1) / 2
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            samples[row] = cv2.warpAffine(pixels, np.column_stack([axes, origin]), (side, side), flags=flags)
    return samples


def classify_samples(before: np.ndarray, after: np.ndarray, calibration_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return which crowns look the same and which look changed. Some are neither.

    The first `calibration_count` samples are of trees that both surveys found, and are left out of the result.
    """
    inner = np.s_[:, _SEARCH_PX:-_SEARCH_PX, _SEARCH_PX:-_SEARCH_PX]
    templates, images = before[inner].mean(axis=3, dtype=np.float32), after.mean(axis=3, dtype=np.float32)
    # OpenCV gives a flat template the correlation 1.
    correlations = np.array(
        [
            cv2.matchTemplate(image, template, cv2.TM_CCOEFF_NORMED).max() if template.std() > 0.5 else 0
            for template, image in zip(templates, images, strict=True)
        ]
    )
    reference, correlations = np.split(correlations, [calibration_count])
    if calibration_count < _MIN_CALIBRATION_TREES:
        return correlations >= _SAME_CORRELATION, np.zeros(len(correlations), bool)

    before_colours, after_colours = (samples[inner].mean(axis=(1, 2)) for samples in (before, after))
    predictors = np.column_stack([before_colours, np.ones(len(before))])
    residuals = (
        after_colours
        - predictors @ np.linalg.lstsq(predictors[:calibration_count], after_colours[:calibration_count])[0]
    )
    precision = np.linalg.inv(np.cov(residuals[:calibration_count].T) + np.eye(3))  # no finer than one grey level
    is_recoloured = np.einsum("ni,ij,nj->n", residuals, precision, residuals)[calibration_count:] > _COLOUR_SIGMAS**2

    low, median = np.quantile(reference, [0.01, 0.5])
    is_same = (correlations >= max(_SAME_CORRELATION, low)) & ~is_recoloured
    is_changed = (correlations < min(low, max(_CHANGED_CORRELATION, median - 0.25))) | (
        is_recoloured & (correlations < max(low, _CHANGED_CORRELATION))
    )
    return is_same, is_changed & ~is_same
