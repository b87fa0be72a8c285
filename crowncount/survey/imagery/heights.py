"""Measures the heights of an image's trees in a canopy height model of any CRS and resolution.

A tree's height is the highest cell within the ellipse that fills 80% of its box, which stops short of where a taller
neighbour may overhang. The model is read in chunks, and each chunk is mapped to the image by one homography. A crown
that spans several chunks or files takes the maximum over all of them.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from crowncount.errors import BadInput
from crowncount.survey.geo.drone import MIN_CLEARANCE_M, estimate_photo_ground
from crowncount.survey.geo.ground import Ground
from crowncount.survey.geo.placement import Placement, apply_homography, get_outline
from crowncount.survey.imagery.height_model import (
    MAX_TREE_M,
    CanopyHeightModel,
    HeightTile,
    find_outliers,
    make_elevation_error,
)
from crowncount.survey.imagery.photo import Photo
from crowncount.survey.imagery.source import ImageSource
from crowncount.survey.imagery.window import Window
from crowncount.survey.options import Options

_CHUNK_PX = 1024
_CROWN_FRACTION = 0.8
_GRID_CELL_M, _MAX_GRID_CELLS = 1.0, 4_000_000
_TREETOP_RADIUS_M = 1.0  # a tree that is added as a point takes the highest cell within this distance
_MIN_CANOPY_M = 2
_BATCH_CELLS = 2_000_000


class TreeHeights(NamedTuple):
    heights_m: np.ndarray  # NaN where the model has no data
    grid: np.ndarray  # a coarse map of the heights over the image, for trees that are added later
    warnings: list[str]


def check_coverage(model: CanopyHeightModel, sources: Iterable[ImageSource]) -> None:
    """Raise BadInput if `model` overlaps none of the georeferenced `sources`."""
    is_checked = False
    for source in sources:
        if placement := source.ground.placement:
            if any(_get_image_window(tile, placement, (source.width, source.height)) for tile in model.tiles):
                return
            is_checked = True
    if is_checked:
        raise BadInput(f"{model.name} covers none of the imagery. Check that it is of this site.", parameter="heights")


def measure_heights(model: CanopyHeightModel, ground: Ground, size: tuple[int, int], boxes: np.ndarray) -> TreeHeights:
    """Return the heights of the crowns in `boxes`, which are in the pixels of a georeferenced image of `size`."""
    assert ground.placement and ground.gsd_m
    cell_px = max(_GRID_CELL_M / ground.gsd_m, math.sqrt(math.prod(size) / _MAX_GRID_CELLS))
    grid = np.full((math.ceil(size[1] / cell_px), math.ceil(size[0] / cell_px)), np.nan, np.float32)
    heights_m, is_covered, outlier_count = np.full(len(boxes), np.nan), np.zeros(len(boxes), bool), 0
    centres, half_sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    for values, to_image, chunk_outliers in _read_chunks(model, ground.placement, size):
        outlier_count += chunk_outliers
        corners, to_chunk = apply_homography(to_image, get_outline(values.shape[::-1])), np.linalg.inv(to_image)
        low, high = corners.min(axis=0), corners.max(axis=0)
        rows = np.flatnonzero(((boxes[:, 2:] >= low) & (boxes[:, :2] <= high)).all(axis=1))
        middles, across, down = (
            apply_homography(to_chunk, centres[rows] + half_sizes[rows] * offset) for offset in ((0, 0), (1, 0), (0, 1))
        )
        axes = np.stack([across - middles, down - middles], axis=2) * _CROWN_FRACTION
        heights_m[rows] = np.fmax(heights_m[rows], _find_ellipse_maxima(values, middles, axes))
        is_covered[rows] |= ((middles >= 0) & (middles < values.shape[::-1])).all(axis=1)
        cell_m = ground.gsd_m * math.dist(corners[0], corners[1]) / values.shape[1]
        _draw_chunk(grid, values, np.diag([*np.divide(grid.shape[::-1], size), 1]) @ to_image, cell_m)
    if np.isnan(grid).all() and np.isnan(heights_m).all():
        raise BadInput(f"{model.name} has no data under the imagery.", parameter="heights")
    heights_m[~is_covered] = np.nan
    warnings = list(model.warnings)
    if np.isnan(heights_m).any():
        warnings.append("The canopy height model does not cover every tree. Those are counted, with no height.")
    if outlier_count:
        warnings.append(f"The canopy height model has outliers, far above any tree. Cells ignored: {outlier_count:,}.")
    return TreeHeights(heights_m.clip(0), grid.clip(0).round(1).astype(np.float16), warnings)


def measure_photo_ground(model: CanopyHeightModel, photo: Photo, options: Options) -> Ground:
    """Return the ground of a drone photo, at the median height of the treetops that `model` shows under it."""
    assert photo.camera and photo.camera.height_m
    grid = measure_heights(model, photo.ground, (photo.width, photo.height), np.empty((0, 4))).grid
    treetops = grid[grid > _MIN_CANOPY_M].astype(float)
    canopy_height_m = round(float(np.median(treetops)), 1) if len(treetops) else 0.0
    if canopy_height_m > photo.camera.height_m - MIN_CLEARANCE_M:  # so the drone took off above the trees' ground
        return photo.ground
    return estimate_photo_ground(photo.camera, options.model_copy(update={"canopy_height_m": canopy_height_m}))


def _get_image_window(tile: HeightTile, placement: Placement, size: tuple[int, int]) -> Window | None:
    """Return the cells of `tile` under the image, or None if there are none."""
    with np.errstate(invalid="ignore"):  # an image outside the tile's CRS projects to infinity
        corners = tile.placement.to_pixels(placement.to_lonlat(get_outline(size)))
    low, high = np.maximum(np.floor(corners.min(axis=0)), 0), np.minimum(np.ceil(corners.max(axis=0)), tile.size)
    return Window(*map(int, (*low, *high))) if np.isfinite(corners).all() and (low < high).all() else None


def _read_chunks(
    model: CanopyHeightModel, placement: Placement, size: tuple[int, int]
) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Yield each chunk's heights without outliers, its homography to image pixels, and its number of outliers."""
    for tile in model.tiles:
        if not (extent := _get_image_window(tile, placement, size)):
            continue
        with tile.open_dataset() as dataset:
            for top, left in product(
                range(extent.top, extent.bottom, _CHUNK_PX), range(extent.left, extent.right, _CHUNK_PX)
            ):
                window = Window(left, top, min(left + _CHUNK_PX, extent.right), min(top + _CHUNK_PX, extent.bottom))
                values = tile.read_metres(dataset, window)
                if np.count_nonzero(values > MAX_TREE_M) > max(int(np.count_nonzero(values <= MAX_TREE_M)), 100):
                    raise make_elevation_error(tile.name, float(np.nanmin(values)), float(np.nanmax(values)))
                is_outlier = find_outliers(values)
                values[is_outlier] = np.nan
                corners = get_outline(window.size)
                in_image = placement.to_pixels(tile.placement.to_lonlat(corners + window[:2]))
                to_image = cv2.getPerspectiveTransform(corners.astype(np.float32), in_image.astype(np.float32))
                yield values, to_image, int(np.count_nonzero(is_outlier))


def _find_ellipse_maxima(values: np.ndarray, centres: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return the highest cell in each ellipse, whose two semi-axes are the columns of `axes`, in cells.

    Each semi-axis is lengthened by half a cell, so that the cells that the ellipse only partly covers are included.
    """
    lengths = np.maximum(np.linalg.norm(axes, axis=1, keepdims=True), 1e-9)
    axes = np.where(lengths > 1e-9, axes / lengths, np.eye(2)) * np.maximum(lengths + 0.5, 0.75)
    to_circle, radii = np.linalg.inv(axes), np.ceil(np.linalg.norm(axes, axis=2).max(axis=1)).astype(int)
    maxima = np.full(len(centres), np.nan)
    for radius in np.unique(radii).tolist():
        width, height = np.minimum(2 * radius + 1, values.shape[::-1]).tolist()
        squares = np.lib.stride_tricks.sliding_window_view(values, (height, width))
        group = np.flatnonzero(radii == radius)
        for rows in np.array_split(group, min(len(group) * width * height // _BATCH_CELLS + 1, len(group))):
            left, top = (centres[rows].astype(int) - radius).clip(0, np.subtract(squares.shape[1::-1], 1)).T
            x = (np.arange(width) + (left + 0.5 - centres[rows, 0])[:, None])[:, None, :]
            y = (np.arange(height) + (top + 0.5 - centres[rows, 1])[:, None])[:, :, None]
            (a, b), (c, d) = to_circle[rows, :, :, None, None].transpose(1, 2, 0, 3, 4)
            is_inside = (a * x + b * y) ** 2 + (c * x + d * y) ** 2 <= 1
            maxima[rows] = np.fmax.reduce(np.where(is_inside, squares[top, left], np.nan), axis=(1, 2))
    return maxima


def _draw_chunk(grid: np.ndarray, values: np.ndarray, to_grid: np.ndarray, cell_m: float) -> None:
    """Write into `grid` the highest value within `_TREETOP_RADIUS_M` of each of its cells that the chunk covers."""
    corners = apply_homography(to_grid, get_outline(values.shape[::-1]))
    left, top = np.floor(corners.min(axis=0)).clip(0, grid.shape[::-1]).astype(int)
    right, bottom = np.ceil(corners.max(axis=0)).clip(0, grid.shape[::-1]).astype(int)
    centres = np.mgrid[top:bottom, left:right][::-1].reshape(2, -1).T
    cells = np.floor(apply_homography(np.linalg.inv(to_grid), centres + 0.5)).astype(int)
    is_inside = ((cells >= 0) & (cells < values.shape[::-1])).all(axis=1)
    kernel = np.ones((2 * round(_TREETOP_RADIUS_M / cell_m) + 1,) * 2, np.uint8)
    treetops = np.where(np.isnan(values), values, cv2.dilate(np.nan_to_num(values), kernel))
    (x, y), (columns, rows) = centres[is_inside].T, cells[is_inside].T
    grid[y, x] = np.fmax(grid[y, x], treetops[rows, columns])
