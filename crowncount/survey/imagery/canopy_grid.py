"""Maps where an image shows tree canopy, for finding gaps in rows whose crowns the model cannot separate.

No fixed vegetation index tells canopy from grass, soil and shadow at every site. Its appearance is learned from
the image itself instead: a cell's score is the frequency of its colour and texture in the middle of the detected
crowns, divided by their frequency in the whole image. Crowns that the model missed look alike, and score as highly.
"""

import math

import cv2
import numpy as np

from crowncount.survey.imagery.source import ImageSource

_CELL_M, _MAX_CELLS = 0.33, 12_000_000
_BINS = 10, 8, 8, 4  # of the green and the blue fraction, the brightness and the texture
_CORE_FRACTION = 0.5  # of a box's sides
MAX_SCORE = 15  # few levels compress well


def map_canopy(source: ImageSource, boxes: np.ndarray) -> np.ndarray:
    """Return a grid of square cells over the image, from 0 for open ground to `MAX_SCORE` for canopy."""
    assert source.ground.gsd_xy_m
    size = np.array([source.width, source.height])
    extent_m = size * source.ground.gsd_xy_m
    cell_m = max(_CELL_M, 2 * max(source.ground.gsd_xy_m), math.sqrt(extent_m.prod() / _MAX_CELLS))
    pixels = source.read_preview(tuple((2 * np.maximum(extent_m // cell_m, 1)).astype(int).tolist()))
    return score_canopy(pixels, boxes * np.tile(pixels.shape[1::-1] / size, 2))


def score_canopy(pixels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the canopy score of each 2 x 2 cell of RGB `pixels`, given the boxes of some of the crowns."""
    size = max(pixels.shape[1] // 2, 1), max(pixels.shape[0] // 2, 1)
    is_core = np.zeros(size[::-1], bool)
    margins = np.tile(boxes[:, 2:] - boxes[:, :2], 2) * (1, 1, -1, -1) * (1 - _CORE_FRACTION) / 2
    for left, top, right, bottom in ((boxes + margins) / 2).astype(int).tolist():
        is_core[top : bottom + 1, left : right + 1] = True
    if not is_core.any():
        return is_core.view(np.uint8)
    colours, green = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.ascontiguousarray(pixels[..., 1])
    texture = cv2.resize(cv2.absdiff(green, cv2.medianBlur(green, 3)), size, interpolation=cv2.INTER_AREA)
    brightness, bins = colours.sum(axis=2, dtype=np.float32) + 1, np.zeros(is_core.shape, np.int16)
    features = colours[..., 1], colours[..., 2], brightness * brightness, cv2.boxFilter(texture, cv2.CV_32F, (3, 3))
    for feature, bin_count in zip(features, _BINS, strict=True):
        values = feature / brightness
        # Equal samples of the crowns and of the whole image set the edges, so that the bins resolve both.
        samples = [
            part[np.linspace(0, len(part) - 1, 50_000).astype(int)] for part in (values[is_core], values.ravel())
        ]
        edges = np.quantile(np.concatenate(samples), np.arange(1, bin_count) / bin_count).astype(np.float32)
        bins = bins * bin_count + edges.searchsorted(values).astype(np.int16)
    in_cores, overall = (np.bincount(part.ravel(), minlength=math.prod(_BINS)) for part in (bins[is_core], bins))
    ratios = in_cores / (overall + 5)  # the pseudocount keeps a rare colour from scoring highly by chance
    scores = np.minimum(ratios / np.median(ratios[bins[is_core]]), 1)
    return np.rint(scores * MAX_SCORE).astype(np.uint8)[bins]
