"""Assigns each cell of the ground to one photo. Lengths are in pixels of the site's grid.

A cell goes to the photo whose nadir is nearest. Photos are projected onto the canopy's depth map, so they meet without
a duplicated or missing strip. A tree that stands above that surface is still displaced differently in two photos, and a
seam through it would lose or duplicate it. A graph cut therefore moves each seam, within a limit, to where its two
photos agree.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from scipy.spatial import KDTree

from crowncount.survey.imagery.window import Window
from crowncount.survey.site.canopy import PhotoProjection
from crowncount.survey.site.photos import project_points, sample_photo, upsample_window

_MAX_SHIFT = 0.18  # of a seam, as a fraction of the distance to the canopy
_BLUR_SIGMA = 0.03  # in the same unit; stops a seam from passing between two views of one tree
_MIN_BASELINE = 0.01
_MAX_CELLS = 16_000_000


class SeamRegion(NamedTuple):
    """The cells that may be assigned to a photo, and their colours in it."""

    photo: int
    window: Window
    image: np.ndarray
    mask: np.ndarray


def assign_photos(
    views: Sequence[PhotoProjection],
    depths: np.ndarray,
    size: tuple[int, int],
    distance: float,
    step: float,
    check: Callable[[], None],
) -> np.ndarray:
    """Return a map of the index of each cell's photo, or -1. Cells are about `step` wide."""
    step = max(step, math.sqrt(math.prod(size) / _MAX_CELLS))
    coarse = math.ceil(size[0] / step), math.ceil(size[1] / step)
    steps = np.divide(size, coarse)
    windows = [Window(*np.clip(view.box / np.tile(steps, 2), 0, coarse * 2).astype(int).tolist()) for view in views]

    def project_window(view: PhotoProjection, window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each cell's photo coordinates and its distance from the nadir, which is infinite out of frame."""
        x = (np.arange(window.left, window.right)[None] + 0.5) * steps[0]
        y = (np.arange(window.top, window.bottom)[:, None] + 0.5) * steps[1]
        across, down = project_points(view.camera, x, y, upsample_window(depths, window, coarse))
        in_frame = (np.abs(across - 0.5) < 0.5) & (np.abs(down - 0.5) < 0.5)
        return across, down, np.where(in_frame, np.hypot(x - view.position[0], y - view.position[1]), np.inf)

    nearest = np.full(coarse[::-1], np.inf, np.float32)
    owners = np.full(coarse[::-1], -1, np.int32)
    for photo, (view, window) in enumerate(zip(views, windows, strict=True)):
        radii, inside = project_window(view, window)[2], _to_slices(window)
        owners[inside][radii < nearest[inside]] = photo
        nearest[inside] = np.minimum(nearest[inside], radii)

    # A second photo from the same position would only repeat the cuts of the first.
    duplicates = KDTree([view.position for view in views]).query_pairs(_MIN_BASELINE * distance, output_type="ndarray")[
        :, 1
    ]
    regions = []
    for photo, (view, window) in enumerate(zip(views, windows, strict=True)):
        if photo in duplicates:
            continue
        across, down, radii = project_window(view, window)
        allowed = (radii < nearest[_to_slices(window)] + 2 * _MAX_SHIFT * distance).astype(np.uint8) * 255
        left, top, width, height = cv2.boundingRect(allowed)
        if width:
            part = Window(left, top, left + width, top + height)
            image = sample_photo(view.thumbnail, across[_to_slices(part)], down[_to_slices(part)], cv2.INTER_LINEAR)
            image = cv2.GaussianBlur(image, (0, 0), _BLUR_SIGMA * distance / step)
            regions.append(
                SeamRegion(
                    photo, Window(*np.add(part, window[:2] * 2).tolist()), image, allowed[_to_slices(part)].copy()
                )
            )
    boxes = shapely.box(*np.transpose([region.window for region in regions]))
    for first, second in sorted(shapely.STRtree(boxes).query(boxes).T.tolist()):
        if first < second:
            check()
            _cut_seam(regions[first], regions[second])
    for region in regions:
        owners[_to_slices(region.window)][region.mask > 0] = region.photo
    return owners


def _cut_seam(first: SeamRegion, second: SeamRegion) -> None:
    """Divide the overlap of two regions with a graph cut, updating their masks in place."""
    start, end = np.maximum(first.window[:2], second.window[:2]), np.minimum(first.window[2:], second.window[2:])
    pair = first, second
    overlaps = [
        region.mask[_to_slices(Window(*(start - region.window[:2]), *(end - region.window[:2])))] for region in pair
    ]
    if not np.logical_and(*overlaps).any():
        return
    images, corners = [region.image.astype(np.float32) for region in pair], [region.window[:2] for region in pair]
    cut = cv2.detail.GraphCutSeamFinder("COST_COLOR").find(images, corners, [first.mask, second.mask])  # type: ignore[arg-type, list-item]
    for region, mask in zip(pair, cut, strict=True):
        region.mask[:] = mask.get()


def _to_slices(window: Window) -> tuple[slice, slice]:
    return slice(window.top, window.bottom), slice(window.left, window.right)
