"""Finds images that show the same ground, from their pixels alone.

Labelling tools rarely preserve names and metadata, so copies, overlapping tiles and neighbouring frames are matched by
SIFT features that fit one similarity transform, with or without mirroring.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

SIDE_PX = 384
FEATURE_COUNT = 400
NEIGHBOURS = 4
MIN_INLIERS = 8
TOLERANCE_PX = 3.0
MAX_SCALE_RATIO = 3.0
# A logo or timestamp printed on every frame also matches, but only within a small region.
MIN_SPAN_FRACTION = 0.3
# Searching only the descriptors' principal components is faster and takes a quarter of the memory.
COMPONENTS = 32
# Descriptors have a norm of 512. True matches are rarely more distant than this, and most false ones are.
MAX_MATCH_DISTANCE = 160.0
# Keeps the search index to about 1.5 GB, whatever the number of images.
IMAGES_PER_INDEX = 8000

# A descriptor is 4 x 4 cells of 8 directions: in a mirror, the rows swap and the directions run the other way.
_MIRRORED = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8) % 8].ravel()


class ImageFeatures(NamedTuple):
    points: np.ndarray
    descriptors: np.ndarray

    @classmethod
    def from_rgb(cls, rgb: np.ndarray) -> ImageFeatures:
        grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        # A low contrast threshold keeps dull and darkened images from going featureless.
        keypoints, descriptors = cv2.SIFT.create(FEATURE_COUNT, contrastThreshold=0.01).detectAndCompute(grey, None)
        points = np.array([keypoint.pt for keypoint in keypoints], dtype=np.float32).reshape(-1, 2)
        return cls(points, np.array(descriptors if keypoints else [], dtype=np.uint8).reshape(-1, 128))

    def mirror_horizontally(self) -> ImageFeatures:
        return ImageFeatures(self.points * np.array([-1, 1], dtype=np.float32), self.descriptors[:, _MIRRORED])


def find_overlapping_pairs(
    features: Sequence[ImageFeatures], queries: Sequence[int], candidates: Sequence[int]
) -> set[tuple[int, int]]:
    """Return the pairs of a query image and a candidate image that show the same ground.

    Only each feature's nearest neighbours are tested, so an image with many overlaps is paired with only some of them.
    """
    pairs = set()
    for start in range(0, len(candidates), IMAGES_PER_INDEX):
        batch = candidates[start : start + IMAGES_PER_INDEX]
        image_ids = np.repeat(batch, [len(features[image].points) for image in batch])
        if len(image_ids) < MIN_INLIERS:
            continue
        points = np.concatenate([features[image].points for image in batch])
        descriptors = np.concatenate([features[image].descriptors for image in batch])
        _, basis = np.linalg.eigh(np.cov(descriptors[:: 1 + len(image_ids) // 20_000], rowvar=False))
        basis = basis[:, -COMPONENTS:].astype(np.float32)
        descriptors = np.concatenate([features[image].descriptors @ basis for image in batch])
        cv2.setRNGSeed(0)  # the k-d trees are randomised, and splits must be reproducible
        index = cv2.flann.Index(descriptors, {"algorithm": 1, "trees": 2})
        for image in queries:
            if len(features[image].points) < MIN_INLIERS:
                continue
            for view in (features[image], features[image].mirror_horizontally()):
                nearest, squared = index.knnSearch(view.descriptors @ basis, NEIGHBOURS, params={"checks": 32})
                query_rows, rank = np.nonzero((squared < MAX_MATCH_DISTANCE**2) & (image_ids[nearest] != image))
                matched_rows = nearest[query_rows, rank]
                others, votes = np.unique(image_ids[matched_rows], return_counts=True)
                for other in others[votes >= MIN_INLIERS].tolist():
                    match_mask = image_ids[matched_rows] == other
                    if (image, other) not in pairs and _fits_similarity(
                        view.points[query_rows[match_mask]], points[matched_rows[match_mask]]
                    ):
                        pairs.add((image, other))
    return pairs


def _fits_similarity(source: np.ndarray, target: np.ndarray) -> bool:
    """Return whether enough of the matched points, spread widely enough, fit one similarity transform."""
    transform, inliers = cv2.estimateAffinePartial2D(source, target, ransacReprojThreshold=TOLERANCE_PX, maxIters=300)
    if transform is None or not 1 / MAX_SCALE_RATIO < np.hypot(*transform[0, :2]) < MAX_SCALE_RATIO:
        return False
    # SIFT gives one location a feature for each dominant orientation.
    unique_points = np.unique(source[inliers.ravel() > 0].round(), axis=0)
    # Either image may show the shared ground small, if it is the coarser one.
    extent = max(np.ptp(unique_points, axis=0).max(), np.ptp(target[inliers.ravel() > 0], axis=0).max())
    return len(unique_points) >= MIN_INLIERS and extent >= MIN_SPAN_FRACTION * SIDE_PX
