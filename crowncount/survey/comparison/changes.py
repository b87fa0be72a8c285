"""Matching the trees of two surveys, and deciding what became of each tree that only one of them lists.

A tree that a model missed once has not been lost or planted, so such a tree is looked for in the other survey. A user's
removal of a tree there, or a checked patch, makes it certainly absent. Otherwise the imagery decides, if both images
are given, and a detection below the threshold makes it present unless the imagery has changed. Without imagery, a tree
is absent only if it scored too high for a chance miss and no other crown overlaps it. Any other tree is uncertain. The
imagery also tests the matched pairs whose scores or sizes disagree, because a model may detect weeds in a tree's place.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from scipy.spatial import KDTree

from crowncount.errors import BadInput
from crowncount.survey.comparison import appearance
from crowncount.survey.comparison.alignment import (
    MAX_SHIFT_M,
    ShiftField,
    estimate_shift_field,
    match_points,
    measure_spacing,
)
from crowncount.survey.geo.placement import WGS84
from crowncount.survey.imagery.source import ImageSource
from crowncount.survey.inventory.result import Result

ImageOpener = Callable[[], ImageSource]
_DEFAULT_WIDTH_M = 3.0
_OVERLAP_DISTANCE = 0.9  # in crown widths: a nearer crown may have absorbed a tree, or suppressed its detection
_MIN_VOTERS = 30
_MIN_ALIGNED_FRACTION, _ALIGNED_RADIUS = 0.35, 0.25  # of the trees must lie within this many spacings of their match
_MAX_SCORE_CHANGE, _MAX_SIZE_CHANGE = (
    0.15,
    0.25,
)  # beyond either (the latter in log width), a pair is checked in the imagery
_SCORE_SIGMAS, _MIN_SCORE_SIGMA = 4, 0.05


@dataclass(frozen=True)
class LocalFrame:
    """Metres east and north of an origin. Both surveys use the same frame, so its distortion cancels."""

    origin: np.ndarray

    @cached_property
    def _metres_per_degree(self) -> np.ndarray:
        lon, lat = self.origin
        return np.array([WGS84.inv(lon, lat, lon + dx, lat + dy)[2] for dx, dy in ((1e-3, 0), (0, 1e-3))]) * 1e3

    def to_metres(self, lonlat: np.ndarray) -> np.ndarray:
        return ((lonlat - self.origin + 180) % 360 - 180) * self._metres_per_degree

    def to_lonlat(self, points: np.ndarray) -> np.ndarray:
        return (points / self._metres_per_degree + self.origin + 180) % 360 - 180


class LocatedSurvey:
    """A result with its listed trees in a `LocalFrame`."""

    def __init__(self, result: Result, frame: LocalFrame) -> None:
        assert result.ground.placement
        self.result, self._frame, self._placement = result, frame, result.ground.placement
        self.points = self.to_metres(result.listed.centres)
        widths = np.full(result.count, np.nan) if result.crowns_m is None else result.crowns_m
        self.median_width = float(np.nanmedian(widths)) if np.isfinite(widths).any() else _DEFAULT_WIDTH_M
        self.widths = np.nan_to_num(widths, nan=self.median_width)
        try:
            self.ground, self.has_outline = shapely.make_valid(shapely.transform(result.imaged, self.to_metres)), True
        except BadInput:  # version 1 of the stored format has no outline of the empty ground
            hull = shapely.concave_hull(shapely.multipoints(self.points), 0.1)
            self.ground, self.has_outline = hull.buffer(self.median_width), False

    @property
    def is_confirmed(self) -> np.ndarray:
        """The mask of the listed trees that a user has edited, or accepted in a checked patch."""
        review = self.result.review
        mask = np.isin(self.result.ids, list(review.corrections))
        for rows in review.find_points_in_patches(review.checked, self.result.listed.centres):
            mask[rows] = True
        return mask

    def to_metres(self, pixels: np.ndarray) -> np.ndarray:
        return self._frame.to_metres(self._placement.to_lonlat(pixels))

    def to_pixels(self, points: np.ndarray) -> np.ndarray:
        return self._placement.to_pixels(self._frame.to_lonlat(points))

    def contains_points(self, points: np.ndarray, margins: np.ndarray | float) -> np.ndarray:
        """Mask the points that are on imaged ground, at least their margin away from its edge."""
        shapely.prepare(self.ground)
        offsets = np.reshape(margins, (-1, 1, 1)) * np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]])
        probes = points[:, None] + offsets
        return shapely.intersects_xy(self.ground, probes[..., 0], probes[..., 1]).all(axis=1)

    def find_evidence(self, points: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return three masks of points with no listed tree: ruled out by a user, weakly detected, and under a crown."""
        result, review = self.result, self.result.review
        removed = [
            tree.point or result.detections.centres[id - 1]
            for id, tree in review.corrections.items()
            if not tree.listed
        ]
        hidden = result.detections[~np.isin(result.detections.ids, [*result.ids, *review.corrections])]
        is_ruled_out, is_detected, is_covered = np.zeros((3, len(points)), bool)
        for mask, pixels in ((is_ruled_out, np.reshape(removed, (-1, 2))), (is_detected, hidden.centres)):
            mask[match_points(points, widths / 2, self.to_metres(pixels), np.zeros(len(pixels)))[:, 0]] = True
        for rows in review.find_points_in_patches(review.checked, self.to_pixels(points).clip(0)):
            is_ruled_out[rows] = True
        if result.count:
            distances, rows = KDTree(self.points).query(points, list(range(1, min(result.count, 3) + 1)))
            is_covered = (distances < _OVERLAP_DISTANCE * np.maximum(self.widths[rows], widths[:, None])).any(axis=1)
        return is_ruled_out, is_detected, is_covered


@dataclass(frozen=True)
class TreeChanges:
    """One row for each tree on the ground that both surveys imaged."""

    before_rows: np.ndarray  # into the earlier survey's listed trees, or -1
    after_rows: np.ndarray
    statuses: np.ndarray
    evidence: np.ndarray  # what decided each status
    before_points: np.ndarray  # where the tree is, or would be, in the earlier survey
    after_points: np.ndarray
    field: ShiftField


def classify_trees(
    before: LocatedSurvey, after: LocatedSurvey, openers: tuple[ImageOpener, ImageOpener] | None
) -> TreeChanges:
    field, pairs = _align_surveys(before, after)
    lone_before = np.delete(np.arange(before.result.count), pairs[:, 0])
    lone_after = np.delete(np.arange(after.result.count), pairs[:, 1])
    before_rows = np.concatenate([pairs[:, 0], lone_before, np.full(len(lone_after), -1)])
    after_rows = np.concatenate([pairs[:, 1], np.full(len(lone_before), -1), lone_after])
    listed_before = before_rows[before_rows >= 0]
    before_points = np.vstack([before.points[listed_before], field.to_before(after.points[lone_after])])
    after_points = np.vstack(
        [after.points[pairs[:, 1]], field.to_after(before.points[lone_before]), after.points[lone_after]]
    )
    widths = np.concatenate([before.widths[listed_before], after.widths[lone_after]])

    # A crown that an image's edge cuts may be missed for that reason alone, so it is compared only if it is matched.
    is_paired = np.arange(len(widths)) < len(pairs)
    is_inside = before.contains_points(before_points, widths / 2) & after.contains_points(after_points, widths / 2)
    statuses = np.where(is_paired, "matched", "uncertain").astype(object)
    evidence = np.where(is_paired, "both_surveys", np.array(None))
    absent_statuses = np.where(before_rows >= 0, "lost", "new")
    is_conclusive, is_doubtful = np.zeros((2, len(widths)), bool)
    score_changes = before.result.confidences[pairs[:, 0]] - after.result.confidences[pairs[:, 1]]
    known_changes = score_changes[np.isfinite(score_changes)]
    score_sigma = max(np.sqrt(np.mean(known_changes**2)) if len(known_changes) else 0, _MIN_SCORE_SIGMA)
    for own, own_rows, other, points in (
        (before, before_rows, after, after_points),
        (after, after_rows, before, before_points),
    ):
        rows = np.flatnonzero(is_inside & ~is_paired & (own_rows >= 0))
        is_ruled_out, is_detected, is_covered = other.find_evidence(points[rows], widths[rows])
        statuses[rows[is_detected]], evidence[rows[is_detected]] = "matched", "low_confidence"
        statuses[rows[is_ruled_out]], evidence[rows[is_ruled_out]] = absent_statuses[rows[is_ruled_out]], "user"
        is_doubtful[rows] = ~is_ruled_out
        # A tree that a user added has no score. The model missed it once, and may have missed it in the other survey.
        min_score = other.result.min_confidence + _SCORE_SIGMAS * score_sigma
        is_conclusive[rows] = ~is_covered & ~is_detected & (own.result.confidences[own_rows[rows]] >= min_score)
    size_changes = np.abs(np.log(after.widths[pairs[:, 1]] / before.widths[pairs[:, 0]]))
    is_doubtful[is_paired] = (np.abs(score_changes) > _MAX_SCORE_CHANGE) | (size_changes > _MAX_SIZE_CHANGE)
    is_doubtful[is_paired] &= ~after.is_confirmed[pairs[:, 1]]

    doubtful, replaced = np.flatnonzero(is_inside & is_doubtful), np.empty(0, np.intp)
    if openers and len(doubtful):
        calibration = np.flatnonzero(is_inside & is_paired & ~is_doubtful)
        rows = np.concatenate([calibration[:: len(calibration) // appearance.CALIBRATION_TREES + 1], doubtful])
        # Every sample is placed by the field, not by a matched box, so that all are equally misaligned.
        positions, samples = (before_points[rows], field.to_after(before_points[rows])), []
        for survey, open_source, points in zip((before, after), openers, positions, strict=True):
            with closing(open_source()) as source:
                samples.append(appearance.sample_crowns(source, survey.to_pixels, points, widths[rows]))
        is_same, is_changed = appearance.classify_samples(samples[0], samples[1], len(rows) - len(doubtful))
        same, changed = doubtful[is_same & (statuses[doubtful] == "uncertain")], doubtful[is_changed]
        statuses[same], statuses[changed], evidence[[*same, *changed]] = "matched", absent_statuses[changed], "imagery"
        replaced = changed[is_paired[changed]]
    else:
        rows = doubtful[is_conclusive[doubtful]]
        statuses[rows], evidence[rows] = absent_statuses[rows], "scores"

    # A pair whose earlier tree is lost becomes two rows. What was detected in its position is uncertain.
    rows = np.flatnonzero(is_paired | is_inside)
    order = [*rows, *replaced]
    changes = TreeChanges(
        before_rows[order],
        after_rows[order],
        statuses[order],
        evidence[order],
        before_points[order],
        after_points[order],
        field,
    )
    extra = slice(len(rows), None)
    changes.before_rows[extra], changes.statuses[extra], changes.evidence[extra] = -1, "uncertain", None
    changes.after_rows[replaced], changes.after_points[replaced] = -1, field.to_after(before_points[replaced])
    return changes


def _align_surveys(before: LocatedSurvey, after: LocatedSurvey) -> tuple[ShiftField, np.ndarray]:
    """Return the shift field and the rows of the matched trees. Raise BadInput if the surveys do not correspond."""
    if not before.ground.intersection(after.ground).area:
        raise BadInput("The two surveys have no imaged ground in common. Check that they are of the same site.")
    # Near the later image's edge a tree has partners under some shifts only, which would bias the vote towards those.
    voters = after.contains_points(before.points, MAX_SHIFT_M)
    if voters.sum() < max(_MIN_VOTERS, 0.3 * after.contains_points(before.points, 0).sum()):
        voters = after.contains_points(before.points, 0)
    spacing = measure_spacing(before.points)
    field = estimate_shift_field(before.points[voters], before.widths[voters], after.points, after.widths, spacing)
    moved = field.to_after(before.points)
    pairs = match_points(moved, before.widths / 2, after.points, after.widths / 2)

    common_count = min(after.contains_points(moved, 0).sum(), before.contains_points(after.points, 0).sum())
    residuals = np.linalg.norm(moved[pairs[:, 0]] - after.points[pairs[:, 1]], axis=1)
    aligned_count = np.count_nonzero(residuals <= _ALIGNED_RADIUS * spacing)
    if common_count >= _MIN_VOTERS and aligned_count < _MIN_ALIGNED_FRACTION * common_count:
        raise BadInput(
            f"The surveys cannot be aligned: only {aligned_count:,} of {common_count:,} trees coincide under any shift "
            f"of up to {MAX_SHIFT_M:g} m. Check that they are of the same site, and that both are georeferenced well."
        )
    return field, pairs
