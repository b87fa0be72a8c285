"""Reads a window of a large image at another size, one strip at a time."""

import math
from collections.abc import Callable
from itertools import pairwise

import cv2
import numpy as np

from crowncount.engines.pixels import ExifOrientation
from crowncount.engines.runtime import PADDING_VALUE
from crowncount.survey.imagery.source import ImageRegion
from crowncount.survey.imagery.window import Window

Strip = tuple[np.ndarray, np.ndarray | None]  # RGB pixels, and a mask that is 0 on empty ground if there is any
_STRIP_PIXELS = 8_000_000
_MAX_BILINEAR_STEP = 1.25  # up to this reduction, bilinear skips no pixel and is six times faster than area averaging


def read_resampled(
    read: Callable[[Window], Strip],
    stored: tuple[int, int],
    window: Window,
    size: tuple[int, int],
    orientation: ExifOrientation,
) -> ImageRegion:
    """Return `window` of an image of size `stored`, after reorienting it and resampling it to `size`.

    This function only downsamples. The engine upsamples, so the region may have fewer pixels than its window.
    """
    unrotated = size[::-1] if orientation.swap else size
    requested = orientation.restore_boxes(np.array(window), *size)
    limits = np.tile(stored, 2)
    step = limits / np.tile(unrotated, 2)  # stored pixels per output pixel, for each side of the window
    margin = np.where(step < 1, (-1, -1, 1, 1), 0)  # for interpolation when the engine upsamples
    source = Window(*(np.rint(requested * step) + margin).clip(0, limits).astype(int).tolist())
    covered = np.where(step < 1, np.rint(np.array(source) / step), requested).astype(int)
    width, height = np.minimum(source.size, covered[2:] - covered[:2]).tolist()

    method = cv2.INTER_LINEAR if step.max() <= _MAX_BILINEAR_STEP else cv2.INTER_AREA
    pixels, valid = np.empty((height, width, 3), np.uint8), None
    strips = min(math.ceil(math.prod(source.size) / _STRIP_PIXELS), height)
    for top, bottom in pairwise(np.linspace(0, height, strips + 1).astype(int).tolist()):
        first, last = (source.top + round(row * source.size[1] / height) for row in (top, bottom))
        strip, mask = read(Window(source.left, first, source.right, last))
        cv2.resize(strip, (width, bottom - top), pixels[top:bottom], interpolation=method)
        if mask is not None:
            valid = np.full((height, width), 255, np.uint8) if valid is None else valid
            cv2.resize(mask, (width, bottom - top), valid[top:bottom], interpolation=cv2.INTER_AREA)
    if valid is not None:
        cv2.threshold(valid, 127, 255, cv2.THRESH_BINARY, valid)
        pixels = cv2.copyTo(pixels, valid, np.full_like(pixels, PADDING_VALUE))
        valid = orientation.orient_pixels(valid)
    return ImageRegion(
        orientation.orient_pixels(pixels),
        Window(*orientation.inverse.restore_boxes(covered, *unrotated).tolist()),
        valid,
    )
