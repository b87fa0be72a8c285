"""Aligning two surveys by their trees, and matching the trees one to one. Points are in metres east and north.

Flights without RTK differ by metres, and by different amounts across a site. The earlier survey is divided into
windows of about `_WINDOW_TREES` trees. In each, every nearby pair of trees votes for its displacement, with a weight
for how alike the two crowns are in size. A regular planting gives a peak of votes at every multiple of its spacing, so
each strong peak of the central window is a hypothesis. It is propagated from window to window, following the nearest
peak. Those with nearly the most votes over the whole site are scored tree by tree: only the true one also aligns the
gaps, the edges and the irregularities of the planting. The winner is then refined from the matched trees themselves.
"""

from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy.ndimage import gaussian_filter, maximum_filter
from scipy.spatial import KDTree

MAX_SHIFT_M = 12.0
_WINDOW_TREES, _MAX_WINDOWS = 150, 300
_MAX_HYPOTHESES = 30
_MAX_CONTROL_POINTS, _REFINEMENT_NEIGHBOURS = 5000, 25
_SIZE_TOLERANCE = 0.2  # the standard deviation of the logarithm of the ratio of a crown's two widths
# These are multiples of the spacing, which is the median distance from a tree to its nearest neighbour.
_VOTE_SIGMA, _SCORE_SIGMA, _MAX_WINDOW_STEP, _INLIER_RADIUS = 0.08, 0.2, 0.35, 0.35
_SHORTLIST_FRACTION = 0.85  # of the most votes
_TIE_SIGMAS = 2.0  # a smaller lead over another hypothesis may be noise


@dataclass(frozen=True)
class ShiftField:
    """The displacement from the earlier survey to the later one, interpolated between control points."""

    points: np.ndarray
    shifts: np.ndarray
    is_ambiguous: bool = False  # whether a shift by another row fitted as well, so that the smallest was chosen

    def interpolate(self, points: np.ndarray) -> np.ndarray:
        distances, rows = KDTree(self.points).query(points, list(range(1, min(len(self.points), 4) + 1)))
        weights = 1 / (distances + 1e-6) ** 2
        return (weights[..., None] * self.shifts[rows]).sum(axis=1) / weights.sum(axis=1, keepdims=True)

    def to_after(self, points: np.ndarray) -> np.ndarray:
        return points + self.interpolate(points)

    def to_before(self, points: np.ndarray) -> np.ndarray:
        return points - self.interpolate(points - self.interpolate(points))


def measure_spacing(points: np.ndarray) -> float:
    if len(points) < 2:
        return 5.0
    sample = points[:: len(points) // _MAX_CONTROL_POINTS + 1]
    return max(float(np.median(KDTree(points).query(sample, [2])[0])), 0.5)


def estimate_shift_field(
    before: np.ndarray, before_widths: np.ndarray, after: np.ndarray, after_widths: np.ndarray, spacing: float
) -> ShiftField:
    if not (len(before) and len(after)):
        return ShiftField(np.zeros((1, 2)), np.zeros((1, 2)))
    windows, after_index = _split_into_windows(before, np.arange(len(before))), KDTree(after)
    windows = windows[:: len(windows) // _MAX_WINDOWS + 1]
    centres, peaks = np.array([before[rows].mean(axis=0) for rows in windows]), []
    for rows in windows:
        pairs = KDTree(before[rows]).sparse_distance_matrix(after_index, MAX_SHIFT_M, output_type="ndarray")
        first, second = rows[pairs["i"]], pairs["j"]
        weights = _weigh_sizes(before_widths[first], after_widths[second])
        peaks.append(_find_vote_peaks(after[second] - before[first], weights, _VOTE_SIGMA * spacing))

    seed = int(
        np.argmin(np.linalg.norm(centres - centres.mean(axis=0), axis=1) / [len(item) > 0 or 1e-9 for item in peaks])
    )
    order = _order_by_proximity(centres, seed)
    starts = [np.zeros(2), *peaks[seed][:_MAX_HYPOTHESES, :2]]
    hypotheses = [_propagate_shift(start, order, peaks, _MAX_WINDOW_STEP * spacing) for start in starts]
    min_votes, voters = _SHORTLIST_FRACTION * max(votes for votes, _ in hypotheses), np.concatenate(windows)
    shortlist = [ShiftField(centres, shifts) for votes, shifts in hypotheses if votes >= min_votes]
    scores = np.zeros((len(shortlist), len(voters)))
    for row, candidate in enumerate(shortlist):
        nearest = after_index.query(moved := candidate.to_after(before[voters]))[1]
        residuals = after[nearest] - moved
        distances = np.linalg.norm(residuals - np.median(residuals, axis=0), axis=1)  # peaks are rounded to a grid
        weights = _weigh_sizes(before_widths[voters], after_widths[nearest])
        scores[row] = weights * np.exp(-0.5 * (distances / (_SCORE_SIGMA * spacing)) ** 2)
    deficits = scores[scores.sum(axis=1).argmax()] - scores
    is_tied = deficits.sum(axis=1) <= 1 + _TIE_SIGMAS * np.linalg.norm(deficits, axis=1)  # a paired test
    tied = sorted((field.shifts for field in compress(shortlist, is_tied)), key=lambda shifts: np.abs(shifts).sum())
    is_ambiguous = any(np.median(np.linalg.norm(shifts - tied[0], axis=1)) > spacing / 2 for shifts in tied)

    field = ShiftField(centres, tied[0], is_ambiguous)
    control_points = before[:: len(before) // _MAX_CONTROL_POINTS + 1]
    for _ in range(3):
        moved = field.to_after(before)
        distances, nearest = after_index.query(moved, distance_upper_bound=_INLIER_RADIUS * spacing)
        if not len(inliers := np.flatnonzero(np.isfinite(distances))):
            break
        ranks = list(range(1, min(len(inliers), _REFINEMENT_NEIGHBOURS) + 1))
        residuals = (after[nearest[inliers]] - moved[inliers])[KDTree(before[inliers]).query(control_points, ranks)[1]]
        field = ShiftField(
            control_points, field.interpolate(control_points) + np.median(residuals, axis=1), is_ambiguous
        )
    return field


def match_points(
    first: np.ndarray, first_radii: np.ndarray, second: np.ndarray, second_radii: np.ndarray
) -> np.ndarray:
    """Return rows of matched indexes. Mutual nearest neighbours match if they are within the larger of their radii."""
    pairs, free_first, free_second = [np.empty((0, 2), np.intp)], np.arange(len(first)), np.arange(len(second))
    for _ in range(4):  # each round matches points whose nearer neighbours were taken in the round before
        if not (len(free_first) and len(free_second)):
            break
        distances, forward = KDTree(second[free_second]).query(first[free_first])
        is_mutual = KDTree(first[free_first]).query(second[free_second])[1][forward] == np.arange(len(free_first))
        is_match = is_mutual & (distances <= np.maximum(first_radii[free_first], second_radii[free_second[forward]]))
        pairs.append(np.column_stack([free_first[is_match], free_second[forward[is_match]]]))
        free_first, free_second = free_first[~is_match], np.delete(free_second, forward[is_match])
    return np.concatenate(pairs)


def _weigh_sizes(first_widths: np.ndarray, second_widths: np.ndarray) -> np.ndarray:
    """Return 1 for crowns of equal width, falling to 0.3, so that a crown which has grown still counts."""
    return 0.3 + 0.7 * np.exp(-0.5 * (np.log(first_widths / second_widths) / _SIZE_TOLERANCE) ** 2)


def _split_into_windows(points: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """Halve `rows` along their longer extent until each part has under 1.5 times `_WINDOW_TREES`."""
    if len(rows) < 1.5 * _WINDOW_TREES:
        return [rows]
    ordered = rows[np.argsort(points[rows, np.ptp(points[rows], axis=0).argmax()])]
    return [window for half in np.array_split(ordered, 2) for window in _split_into_windows(points, half)]


def _find_vote_peaks(displacements: np.ndarray, weights: np.ndarray, sigma: float) -> np.ndarray:
    """Return the local maxima of the smoothed votes as rows of x, y and votes, the strongest first."""
    step = sigma / 2
    radius = int(np.ceil(MAX_SHIFT_M / step))
    side, cells = 2 * radius + 1, np.rint(displacements / step).astype(int) + radius
    votes = np.bincount(cells[:, 0] * side + cells[:, 1], weights, side**2).reshape(side, side).astype(np.float32)
    votes = gaussian_filter(votes, 2, mode="constant", truncate=3) * 8 * np.pi  # one exact pair then gives one vote
    cells = np.argwhere((votes == maximum_filter(votes, 5)) & (votes > 0.25 * votes.max()))
    peaks = np.column_stack([(cells - radius) * step, votes[*cells.T]])
    return peaks[np.argsort(-peaks[:, 2])]


def _order_by_proximity(centres: np.ndarray, seed: int) -> list[tuple[int, list[int]]]:
    """Return each window, outwards from `seed`, with its three nearest among the windows before it."""
    distances = np.linalg.norm(centres[:, None] - centres, axis=2)
    order = np.argsort(distances[seed], kind="stable")
    return [(row, order[np.argsort(distances[row, order[:rank]])[:3]].tolist()) for rank, row in enumerate(order)]


def _propagate_shift(
    start: np.ndarray, order: list[tuple[int, list[int]]], peaks: list[np.ndarray], max_step: float
) -> tuple[float, np.ndarray]:
    """Return the total votes and each window's shift, taking the strongest peak near its neighbours' shift."""
    total, shifts = 0.0, np.zeros((len(peaks), 2))
    for row, neighbours in order:
        shifts[row] = shifts[neighbours].mean(axis=0) if neighbours else start
        if len(near := peaks[row][np.hypot(*(peaks[row][:, :2] - shifts[row]).T) <= max_step]):
            shifts[row], total = near[0, :2], total + near[0, 2]
    return total, shifts
