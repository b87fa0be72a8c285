"""Finds the gaps in a pattern of separate trees, from their positions alone. All coordinates are in metres.

No global lattice is fitted, because rows bend and change spacing. In a planting, the step from a neighbour to a tree
usually continues to a third tree. Where that holds for the surrounding trees, and their spacing is even, the trees are
classified as planted. From each planted tree, each step is extrapolated over empty positions until it reaches another
tree, and the positions that it crossed are gaps. A step that reaches no tree has left the block, so block edges produce
no gaps. The exception is a step that leaves the surveyed ground: its position is a gap if the nearby trees stand
equally close to that boundary. Finally, a position in a straight treeless corridor is discarded as a road or a
clearing.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

_MIN_TREES = 20
_NEIGHBOUR_COUNT, _LOCAL_COUNT = 6, 30
# Regularity is the fraction of steps that continue to a tree, minus the relative spread of neighbour distances. It is
# about 0.1 in natural forests, 0.4 among roughly planted palms, and 0.9 in a surveyed orchard.
_MIN_BLOCK_REGULARITY, _MIN_TREE_REGULARITY = 0.32, 0.15  # for a block's mean, and for each of its trees
_MAX_RUN_LENGTH = 3  # consecutive empty positions that a step may cross
_MAX_STEP = 1.4  # times the median distance to the fourth neighbour, which may be in the next row
# The remaining constants are multiples of the spacing, which is the median distance to the nearest neighbours.
_MATCH_RADIUS, _OCCUPIED_RADIUS = 0.4, 0.6
_MIN_CLEARANCE = 0.75  # from a gap to the nearest tree
_ROAD_HALF_WIDTH, _ROAD_HALF_LENGTH = 0.65, 3.2
_TRACK_LINK, _TRACK_GAPS = 1.9, 8  # the distance between the gaps of a chain, and their minimum number


@dataclass(frozen=True)
class Planting:
    MIN_TREES: ClassVar[int] = _MIN_TREES
    planted: np.ndarray  # for each tree, whether it stands in a pattern
    offsets: np.ndarray  # [trees, neighbours, 2]: the steps to its nearest neighbours, the shortest first
    gaps: np.ndarray  # [gaps, 2]

    @classmethod
    def from_trees(cls, trees: np.ndarray, ground: shapely.Geometry) -> Planting:
        if len(trees) < _MIN_TREES or not ground.area:
            return cls(np.zeros(len(trees), bool), np.empty((len(trees), 0, 2)), np.empty((0, 2)))
        shapely.prepare(ground)
        index = KDTree(trees)
        local_trees = index.query(trees, min(_LOCAL_COUNT, len(trees)))[1]
        neighbours = local_trees[:, 1 : _NEIGHBOUR_COUNT + 1]
        offsets = trees[neighbours] - trees[:, None]
        lengths = np.linalg.norm(offsets, axis=2)
        spacing = np.median(lengths[:, :2].mean(axis=1)[local_trees], axis=1)
        continues = index.query(trees[:, None] - offsets[:, :4])[0] < _MATCH_RADIUS * spacing[:, None]
        unevenness = np.abs(lengths[:, 0] / np.maximum(np.median(lengths[local_trees, 0], axis=1), 1e-9) - 1)
        regularity = continues.mean(axis=1) - unevenness
        planted = _find_planted_trees(regularity[local_trees].mean(axis=1)[local_trees].mean(axis=1), neighbours)

        max_step = _MAX_STEP * np.median(lengths[local_trees, 3], axis=1)
        usable = planted[:, None] & (lengths > _OCCUPIED_RADIUS * spacing[:, None]) & (lengths < max_step[:, None])
        starts = np.nonzero(usable)[0]
        gaps = merge_positions(_find_empty_positions(index, trees[starts], -offsets[usable], spacing[starts], ground))
        gaps = gaps[
            shapely.intersects_xy(ground, gaps[:, :2]) & (index.query(gaps[:, :2])[0] > _MIN_CLEARANCE * gaps[:, 2])
        ]
        gaps = gaps[~_is_on_road(index, gaps[:, :2], gaps[:, 2], ground)]
        return cls(planted, offsets, gaps[~_is_on_track(gaps[:, :2], gaps[:, 2]), :2])

    def classify_block(self, trees: np.ndarray | slice) -> tuple[str, float, float | None] | None:
        """Return the pattern of these `trees`, their spacing and that of their rows, or None if they have none."""
        planted = self.planted[trees]
        return _classify_pattern(self.offsets[trees][planted]) if planted.sum() >= _MIN_TREES / 2 else None


def _find_planted_trees(regularity: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Mask the trees in regular blocks. A few forest trees may align by chance, but not `_MIN_TREES` of them."""
    is_regular = regularity > _MIN_TREE_REGULARITY
    first, ranks = np.nonzero(is_regular[:, None] & is_regular[neighbours])
    links = coo_array((np.ones(len(first)), (first, neighbours[first, ranks])), (len(regularity), len(regularity)))
    block = connected_components(links, directed=False)[1]
    sizes = np.bincount(block)
    return ((sizes >= _MIN_TREES) & (np.bincount(block, regularity) > _MIN_BLOCK_REGULARITY * sizes))[block]


def _find_empty_positions(
    index: KDTree, starts: np.ndarray, steps: np.ndarray, spacing: np.ndarray, ground: shapely.Geometry
) -> np.ndarray:
    """Return the empty positions that the steps cross, as rows of x, y and the local spacing."""
    is_empty = index.query(starts + steps)[0] > _OCCUPIED_RADIUS * spacing
    starts, steps, spacing = starts[is_empty], steps[is_empty], spacing[is_empty]
    distances, behind = index.query(starts - 2 * steps)
    in_row = distances < _MATCH_RADIUS * spacing
    steps[in_row] = (starts - index.data[behind])[in_row] / 2  # halves the error of the step

    edge_positions = np.column_stack([starts + steps, spacing])[~shapely.intersects_xy(ground, starts + 2 * steps)]
    edge_positions = edge_positions[shapely.intersects_xy(ground, edge_positions[:, :2])]
    positions = [edge_positions[_is_within_planted_margin(index, edge_positions[:, :2], ground)]]
    for run_length in range(1, _MAX_RUN_LENGTH + 1):
        distances, nearest = index.query(starts + (run_length + 1) * steps)
        hits_tree = distances < _OCCUPIED_RADIUS * spacing
        span = index.data[nearest[hits_tree]] - starts[hits_tree]
        for position_index in range(1, run_length + 1):
            positions.append(
                np.column_stack([starts[hits_tree] + span * position_index / (run_length + 1), spacing[hits_tree]])
            )
        starts, steps, spacing = starts[~hits_tree], steps[~hits_tree], spacing[~hits_tree]
    rows = np.concatenate(positions)
    return rows[index.query(rows[:, :2])[0] > _OCCUPIED_RADIUS * rows[:, 2]]


def _is_within_planted_margin(index: KDTree, points: np.ndarray, ground: shapely.Geometry) -> np.ndarray:
    """Return whether some nearby tree is at least as close to the boundary of `ground` as each point is."""
    rings = shapely.STRtree(shapely.get_rings(shapely.get_parts(ground)))

    def measure_margins(positions: np.ndarray) -> np.ndarray:
        distances = rings.query_nearest(shapely.points(positions), return_distance=True, all_matches=False)[1]
        return np.where(shapely.intersects_xy(ground, positions), distances, 0)

    trees, near = np.unique(index.query(points, _MIN_TREES)[1], return_inverse=True)
    return measure_margins(index.data[trees])[near].min(axis=1) <= measure_margins(points)


def merge_positions(positions: np.ndarray) -> np.ndarray:
    """Average the positions that coincide, starting with the largest cluster."""
    near = KDTree(positions[:, :2]).query_ball_point(positions[:, :2], _OCCUPIED_RADIUS * positions[:, 2])
    is_unmerged, gaps = np.ones(len(positions), bool), []
    for position_index in np.argsort([-len(cluster) for cluster in near], kind="stable").tolist():
        if is_unmerged[position_index]:
            gaps.append(positions[near[position_index]][is_unmerged[near[position_index]]].mean(axis=0))
            is_unmerged[near[position_index]] = False
    return np.reshape(gaps, (-1, 3))


def _is_on_road(index: KDTree, points: np.ndarray, spacing: np.ndarray, ground: shapely.Geometry) -> np.ndarray:
    """Return whether each point lies in a treeless corridor that has at least one end on `ground`."""
    distances, nearest = index.query(points, min(2 * _LOCAL_COUNT, index.n))
    # Where rows are far apart, a corridor must be longer to be distinguished from the alley between two rows.
    row_spacing = np.pi * distances[:, -1] ** 2 / nearest.shape[1] / spacing
    lengths = _ROAD_HALF_LENGTH * np.clip(row_spacing, spacing, 3 * spacing)
    offsets, road = index.data[nearest] - points[:, None], np.zeros(len(points), bool)
    for angle in np.linspace(0, np.pi, 36, endpoint=False):
        along, across = np.array([np.cos(angle), np.sin(angle)]), np.array([-np.sin(angle), np.cos(angle)])
        obstructs = np.abs(offsets @ along) < lengths[:, None]
        obstructs &= np.abs(offsets @ across) < _ROAD_HALF_WIDTH * spacing[:, None]
        clear = np.flatnonzero(~obstructs.any(axis=1))
        ends = points[clear, None] + lengths[clear, None, None] * np.array([along, -along])
        road[clear] |= shapely.intersects_xy(ground, ends[..., 0], ends[..., 1]).any(axis=1)
    return road


def _is_on_track(gaps: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Mask the gaps that form a long thin chain, as those on a track that is too narrow or curved for `_is_on_road`."""
    is_on_track = np.zeros(len(gaps), bool)
    if len(gaps) < _TRACK_GAPS:
        return is_on_track
    step = float(np.median(spacing))
    pairs = KDTree(gaps).query_pairs(_TRACK_LINK * step, output_type="ndarray")
    chains = connected_components(coo_array((np.ones(len(pairs)), tuple(pairs.T)), (len(gaps),) * 2), directed=False)[1]
    for chain in np.flatnonzero(np.bincount(chains) >= _TRACK_GAPS):
        across, along = np.sqrt(np.abs(np.linalg.eigvalsh(np.cov(gaps[chains == chain].T))))
        is_on_track[chains == chain] = along > 2 * step and across < along / 4
    return is_on_track


def _classify_pattern(offsets: np.ndarray) -> tuple[str, float, float | None]:
    """Return the pattern, the spacing within rows, and the spacing between rows if it can be measured."""
    steps = offsets[..., 0] + 1j * offsets[..., 1]
    lengths = np.abs(steps)
    angles = np.angle(steps) - np.angle(steps[:, :1])  # from the direction of the nearest neighbour
    close, off_row = lengths < 1.3 * np.median(lengths[:, :2]), np.abs(np.sin(angles)) > 0.5
    pattern = "rows"
    if off_row[close].mean() > 0.3:
        beside = angles[close & off_row]
        pattern = "triangular" if np.cos(6 * beside).mean() > np.cos(4 * beside).mean() else "square"
    sideways = np.abs(lengths * np.sin(angles))[off_row]
    row_spacing_m = round(float(np.median(sideways)), 2) if len(sideways) > len(steps) else None
    return pattern, round(float(np.median(lengths[close])), 2), row_spacing_m
