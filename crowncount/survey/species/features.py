"""Computes the features of crowns: the backbone's embedding of a square crop, followed by 9 colour statistics."""

from collections.abc import Callable, Iterator
from itertools import batched

import cv2
import numpy as np

from crowncount.engines.backbone.graph import CROP_PX, EMBEDDING_SIZE
from crowncount.engines.backbone.runner import Backbone
from crowncount.survey.detection.merging import compute_centres
from crowncount.survey.imagery.source import ImageSource, read_crop

COLOUR_SIZE = 9
FEATURE_SIZE = EMBEDDING_SIZE + COLOUR_SIZE
_CONTEXT = 1.1  # a crop's side, as a multiple of its box's longer side
_MIN_SIDE_PX = 4
_BLOCK_UNIT_PX = 512  # `ImageSource.block_shape` counts tiles of about this side


def compute_features(
    source: ImageSource, boxes: np.ndarray, backbone: Backbone, progress: Callable[[int, int], None] | None = None
) -> np.ndarray:
    """Return a float16 row for each box. `progress` receives the finished and total counts, and may raise to cancel."""
    features = np.empty((len(boxes), FEATURE_SIZE), np.float16)
    finished_count = 0
    for batch in batched(read_crown_crops(source, boxes), backbone.batch_size, strict=False):
        rows, crops = zip(*batch, strict=True)
        features[list(rows)] = describe_crops(np.array(crops), backbone)
        finished_count += len(rows)
        if progress:
            progress(finished_count, len(boxes))
    return features


def describe_crops(crops: np.ndarray, backbone: Backbone) -> np.ndarray:
    """Return the features of up to `backbone.batch_size` crops.

    The colour statistics are the mean and standard deviation of each band, and the mean of its share of the brightness.
    They are taken from the middle of the crop, where there is little of the ground and of other crowns.
    """
    middle = slice(CROP_PX // 4, -(CROP_PX // 4))
    pixels = crops[:, middle, middle].reshape(len(crops), -1, 3).astype(np.float32)
    chromaticities = pixels / (pixels.sum(axis=2, keepdims=True) + 1)
    colours = pixels.mean(axis=1), pixels.std(axis=1), chromaticities.mean(axis=1)
    return np.hstack([backbone.embed_crops(list(crops)), *colours])


def read_crown_crops(source: ImageSource, boxes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the row and the crop of every box, block by block, so that each part of the image is read about once."""
    if not len(boxes):
        return
    sides = (boxes[:, 2:] - boxes[:, :2]).max(axis=1) * _CONTEXT
    reduction = max(int(np.median(sides) / (1.5 * CROP_PX)), 1)  # Fine imagery is read at a lower resolution.
    sides = np.maximum(sides / reduction, _MIN_SIDE_PX).round()[:, None]
    corners = (compute_centres(boxes) / reduction - sides / 2).round()
    squares = np.hstack([corners, corners + sides]).astype(int)
    for rows in _group_by_block(squares, source.block_shape):
        region = np.concatenate([squares[rows, :2].min(axis=0), squares[rows, 2:].max(axis=0)])
        pixels = read_crop(source, (region * reduction).tolist(), tuple((region[2:] - region[:2]).tolist()))
        for row, (left, top, right, bottom) in zip(rows, squares[rows] - np.tile(region[:2], 2), strict=True):
            method = cv2.INTER_AREA if right - left > CROP_PX else cv2.INTER_CUBIC
            yield row, cv2.resize(pixels[top:bottom, left:right], (CROP_PX, CROP_PX), interpolation=method)


def _group_by_block(squares: np.ndarray, block_shape: tuple[int, int] | None) -> list[np.ndarray]:
    """Return the rows of the squares that start in each block, with the blocks in row-major order."""
    if block_shape is None:  # A photo is decoded whole for every read.
        return [np.arange(len(squares))]
    blocks = squares[:, :2].clip(0) // np.multiply(block_shape, _BLOCK_UNIT_PX)
    order = np.lexsort(blocks.T)
    return np.split(order, np.flatnonzero(np.diff(blocks[order], axis=0).any(axis=1)) + 1)
