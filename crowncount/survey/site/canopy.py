"""Estimates a map of the canopy's depth below the cameras. Lengths are in pixels of the site's grid.

Features match well on open ground and poorly on foliage, so the matched points alone would put a tall forest at the
level of the road beside it. Crowns would then be too wide, and strips would be lost between photos. A plane sweep
therefore compares each thumbnail with its neighbours at a range of depths, and takes the depth of highest correlation.
The depth map is the local median of all points, smoothed so that crowns keep their shape.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import KDTree

# These three are fractions of the typical distance to the canopy.
_NODE_SPACING, _SMOOTHING, _MIN_BASELINE = 0.04, 0.1, 0.1
_MAX_NODES = 500_000
_NEAREST, _FARTHEST = 0.4, 1.3  # the swept depths, as multiples of the matched points' depth below the camera
_DEPTHS, _PARTNERS = 56, 4
_PATCH_PX, _SAMPLE_STEP_PX = 13, 6
_MIN_CORRELATION = 0.35
_NEAR_POINTS, _WIDER_POINTS = 15, 120


class PhotoProjection(NamedTuple):
    """One photo's projection onto the grid."""

    camera: np.ndarray  # the 3 x 4 projection from x, y and depth to normalised photo coordinates
    position: np.ndarray
    box: np.ndarray  # the bounds of its footprint
    thumbnail: np.ndarray


def estimate_depth_map(
    views: Sequence[PhotoProjection],
    matched: np.ndarray,
    size: tuple[int, int],
    distance: float,
    check: Callable[[], None],
) -> np.ndarray:
    """Return a depth map over a grid of `size`. `matched` has the x, y and depth of the triangulated points."""
    positions = np.array([view.position for view in views])
    depth_below = _query_depths(matched, positions[:, :2], _NEAR_POINTS)[0] - positions[:, 2]
    baselines, others = KDTree(positions).query(positions, min(4 * _PARTNERS, len(positions)))
    clouds = [matched]
    for photo, view in enumerate(views):
        check()
        partners = others[photo, baselines[photo] > _MIN_BASELINE * distance][:_PARTNERS]
        clouds.append(_sweep_planes(view, [views[index] for index in partners], max(depth_below[photo], distance / 4)))

    spacing = max(_NODE_SPACING * distance, math.sqrt(math.prod(size) / _MAX_NODES))
    points, width = _drop_isolated(np.concatenate(clouds)), _SMOOTHING * distance
    depths, distances = _query_depths(points, _make_nodes(size, spacing), _NEAR_POINTS)
    # Only one photo sees the ground at the flight's edge, so the depth there is extrapolated from a wider area.
    wider = _query_depths(points, _make_nodes(size, 4 * spacing), _WIDER_POINTS)[0]
    wider = _smooth_depths(cv2.resize(wider, depths.shape[::-1]), 2 * width / spacing)
    return _smooth_depths(np.where(distances < width, depths, wider), width / spacing)


def _make_nodes(size: tuple[int, int], spacing: float) -> np.ndarray:
    """Return the pixel centres (x, y) of a map whose pixels are about `spacing` wide, over a grid of `size`."""
    counts = [math.ceil(side / spacing) for side in size]
    return np.dstack(
        np.meshgrid(*((np.arange(count) + 0.5) * side / count for side, count in zip(size, counts, strict=True)))
    )


def _sweep_planes(view: PhotoProjection, partners: list[PhotoProjection], depth_below: float) -> np.ndarray:
    """Return the canopy points at which `view` correlates with its `partners`."""
    image, to_rays = _normalize_patches(view.thumbnail), np.linalg.inv(_get_thumbnail_camera(view)[:, :3])
    sampled = np.s_[_SAMPLE_STEP_PX // 2 :: _SAMPLE_STEP_PX, _SAMPLE_STEP_PX // 2 :: _SAMPLE_STEP_PX]
    depths = depth_below / np.linspace(1 / _FARTHEST, 1 / _NEAREST, _DEPTHS)
    scores, view_counts = np.zeros((2, _DEPTHS, *image[sampled].shape), np.float32)
    for partner in partners:
        other, camera = _normalize_patches(partner.thumbnail), _get_thumbnail_camera(partner)
        # The homography of a level plane is that of the plane at infinity plus a term in 1 / depth.
        far, parallax = camera[:, :3] @ to_rays, np.outer(camera @ (*view.position, 1), to_rays[2])
        for step, depth in enumerate(depths):
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            warped = cv2.warpPerspective(other, far + parallax / depth, image.shape[::-1], flags=flags)
            scores[step] += _average_patches(image * warped)[sampled]
            view_counts[step] += warped[sampled] != 0
    scores /= np.maximum(view_counts, 1) ** 0.75  # nearly a mean, which favours agreement of several views
    best = scores.argmax(axis=0)
    accepted = (scores.max(axis=0) > _MIN_CORRELATION) & (best > 0) & (best < _DEPTHS - 1)
    rows, columns = np.mgrid[: image.shape[0], : image.shape[1]]
    rays = np.column_stack([columns[sampled][accepted], rows[sampled][accepted], np.ones(accepted.sum())]) @ to_rays.T
    return view.position + rays / rays[:, 2:] * depths[best[accepted], None]


def _get_thumbnail_camera(view: PhotoProjection) -> np.ndarray:
    """Return the projection to thumbnail pixels, whose centres are at integer coordinates as in OpenCV."""
    height, width = view.thumbnail.shape[:2]
    return np.array([[width, 0, -0.5], [0, height, -0.5], [0, 0, 1]]) @ view.camera


def _normalize_patches(thumbnail: np.ndarray) -> np.ndarray:
    """Normalise brightness to mean 0 and variance 1 in each patch, so that a product's mean is a correlation."""
    grey = cv2.GaussianBlur(cv2.cvtColor(thumbnail, cv2.COLOR_RGB2GRAY).astype(np.float32), (0, 0), 0.7)
    grey -= _average_patches(grey)
    return grey / np.sqrt(_average_patches(grey * grey) + 1)


def _average_patches(values: np.ndarray) -> np.ndarray:
    return cv2.blur(values, (_PATCH_PX, _PATCH_PX))


def _drop_isolated(points: np.ndarray) -> np.ndarray:
    """Return the points that have near neighbours. True points cluster on the canopy, and false ones scatter."""
    radii = KDTree(points).query(points, [min(_NEAR_POINTS, len(points))])[0][:, 0]
    return points[radii <= 1.5 * np.median(radii)]


def _query_depths(points: np.ndarray, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the median depth of the `count` points nearest each query, and the distance to the nearest."""
    distances, nearest = KDTree(points[:, :2]).query(queries, range(1, min(count, len(points)) + 1))
    return np.median(points[nearest, 2], axis=-1), distances[..., 0]


def _smooth_depths(depths: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(depths.astype(np.float32), (0, 0), sigma, borderType=cv2.BORDER_REPLICATE)
