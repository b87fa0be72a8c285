"""Finds the points that neighbouring photos have in common.

Each photo's SIFT features are matched against those of its neighbours by GPS. A pair's matches are kept if enough of
them agree on one rotation and one essential matrix, which rejects false matches between the similar crowns of a
plantation. Matches are then linked across photos into tracks, each of which is one point.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import Delaunay, KDTree

MATCHED_SIDE_PX = 640  # photos are downsampled to this for matching
MIN_MATCHES = 15
_FEATURES = 2000
_NEAREST_PHOTOS = 5
_MAX_DISTANCE_RATIO = 0.85  # Lowe's ratio test
_ROTATION_TOLERANCE_DEG = 25
_TOLERANCE_PX = 1.5
_CELLS = 12  # along each side of a photo, to distribute keypoints evenly


class Keypoints(NamedTuple):
    rays: np.ndarray  # in the camera's axes: top, right, and 1 along the optical axis
    angles_deg: np.ndarray
    cells: np.ndarray
    descriptors: np.ndarray
    pixel: float  # the width of a pixel, in the units of `rays`


class PairMatches(NamedTuple):
    """The keypoints that match between two photos."""

    first: int
    second: int
    first_indexes: np.ndarray
    second_indexes: np.ndarray


class Observations(NamedTuple):
    """One row for each observation of a point in a photo."""

    photos: np.ndarray
    points: np.ndarray
    rays: np.ndarray

    def select_rows(self, mask: np.ndarray) -> Observations:
        """Return the rows in `mask`, without points that then have one observation. Points are renumbered."""
        mask = mask & (np.bincount(self.points, mask)[self.points] > 1)
        return Observations(self.photos[mask], np.unique(self.points[mask], return_inverse=True)[1], self.rays[mask])


def find_keypoints(pixels: np.ndarray, to_rays: np.ndarray) -> Keypoints:
    """Return the strongest keypoints in each cell of the photo, so that low-contrast areas have some too."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    sift = cv2.SIFT.create(0, 3, 0.02, 10, 1.6, cv2.CV_8U, True)
    detected = sorted(sift.detect(grey), key=lambda point: -point.response)
    positions = np.reshape([point.pt for point in detected], (-1, 2)) + 0.5
    cells = (positions * _CELLS / grey.shape[::-1]).astype(int) @ (1, _CELLS)
    selected = np.argsort(_rank_within_groups(cells), kind="stable")[:_FEATURES]
    subset, descriptors = sift.compute(grey, [detected[index] for index in selected])
    rays = np.column_stack([positions[selected], np.ones(len(selected))]) @ to_rays.T
    angles_deg = np.array([point.angle for point in subset])
    return Keypoints(rays, angles_deg, cells[selected], descriptors, float(to_rays[1, 0]))


def select_pairs(positions: np.ndarray) -> list[tuple[int, int]]:
    """Return the pairs of photos to match: nearest neighbours, plus Delaunay edges to link the flight lines."""
    nearest = KDTree(positions).query(positions, range(1, min(_NEAREST_PHOTOS + 1, len(positions)) + 1))[1]
    pairs = [(photo, other) for photo, others in enumerate(nearest.tolist()) for other in others]
    if len(positions) > _NEAREST_PHOTOS + 1:
        for one, two, three in Delaunay(positions, qhull_options="QJ Qbb").simplices.tolist():
            pairs += [(one, two), (two, three), (one, three)]
    return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})


def match_pair(keypoints: Sequence[Keypoints], first: int, second: int) -> PairMatches | None:
    one, other = keypoints[first], keypoints[second]
    if min(len(one.rays), len(other.rays)) < MIN_MATCHES:
        return None
    # SIFT descriptors have equal norms, so the nearest has the largest dot product.
    similarity = one.descriptors.astype(np.float32) @ other.descriptors.astype(np.float32).T
    rows, best = np.arange(len(similarity)), similarity.argmax(axis=1)
    mutual = similarity[rows, best] == similarity.max(axis=0)[best]
    similarity[rows, best] = 0
    distance, runner_up = (
        np.linalg.norm(one.descriptors.astype(np.float32) - other.descriptors[subset], axis=1)
        for subset in (best, similarity.argmax(axis=1))
    )
    first_rows = np.flatnonzero(mutual & (distance < _MAX_DISTANCE_RATIO * runner_up))
    second_rows = best[first_rows]
    if len(first_rows) < MIN_MATCHES:
        return None

    rotations = one.angles_deg[first_rows] - other.angles_deg[second_rows]
    votes = np.abs((rotations - np.arange(0, 360, 5)[:, None] + 180) % 360 - 180) < _ROTATION_TOLERANCE_DEG
    consensus = votes[votes.sum(axis=1).argmax()]
    first_rows, second_rows = first_rows[consensus], second_rows[consensus]
    if len(first_rows) < MIN_MATCHES:
        return None

    rays = one.rays[first_rows, :2], other.rays[second_rows, :2]
    try:
        inliers = cv2.findEssentialMat(*rays, np.eye(3), cv2.RANSAC, 0.999, _TOLERANCE_PX * one.pixel, 300)[1]
    except cv2.error:  # two copies of one photo have no baseline
        return None
    if inliers is None or np.count_nonzero(inliers) < MIN_MATCHES:
        return None
    return PairMatches(first, second, first_rows[inliers.ravel() > 0], second_rows[inliers.ravel() > 0])


def build_tracks(keypoints: Sequence[Keypoints], matches: Sequence[PairMatches]) -> Observations:
    """Link matches into tracks, keeping each pair's longest track in each cell: more would only add cost."""
    starts = np.cumsum([0, *(len(photo_keypoints.rays) for photo_keypoints in keypoints)])
    links = np.hstack(
        [(starts[pair.first] + pair.first_indexes, starts[pair.second] + pair.second_indexes) for pair in matches]
    )
    tracks = label_components(starts[-1], links)
    lengths, retained = np.bincount(tracks), np.zeros(tracks.max() + 1, bool)
    for pair in matches:
        pair_tracks = tracks[starts[pair.first] + pair.first_indexes]
        order = np.argsort(-lengths[pair_tracks], kind="stable")
        ranks = _rank_within_groups(keypoints[pair.first].cells[pair.first_indexes][order])
        retained[pair_tracks[order][ranks == 0]] = True
        retained[pair_tracks[order][:MIN_MATCHES]] = True
    photos = np.repeat(np.arange(len(keypoints)), np.diff(starts))
    return Observations(
        photos, tracks, np.concatenate([photo_keypoints.rays for photo_keypoints in keypoints])
    ).select_rows(retained[tracks])


def label_components(count: int, links: np.ndarray) -> np.ndarray:
    """Return the connected-component label of each of `count` nodes. `links` has the shape [2, n]."""
    return connected_components(coo_array((np.ones(links.shape[1], bool), tuple(links)), (count, count)), False)[1]


def _rank_within_groups(labels: np.ndarray) -> np.ndarray:
    """Return, for each item, the number of earlier items with the same label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks
