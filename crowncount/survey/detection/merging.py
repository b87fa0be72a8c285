"""Reduces the candidates of all tiles to one box for each crown. A row is left, top, right, bottom, score and class.

Within a tile, non-maximum suppression removes each box that overlaps one with a higher score. Tiles overlap, so each
reports only the crowns whose centre lies in its core: the area that is nearer to its centre than to any other tile's.
Two errors remain at a seam. Both tiles may report a crown whose centre is on the seam, which a second suppression
resolves. And a crown wider than the overlap is complete in no tile, so each tile reports a truncated fragment. Two
boxes are fragments of one crown if they match within the area that both tiles cover.

Crowns are resolved in order of descending score. A truncated box grows to include its other fragments if they score at
least `FRAGMENT_SCORE_FRACTION` of its own score, and other fragments are dropped. So, given candidates down to that
fraction of a threshold, the crowns above the threshold are the same at every lower threshold.
"""

from collections import defaultdict
from collections.abc import Iterator

import cv2
import numpy as np
import shapely

from crowncount.errors import TooLarge
from crowncount.survey.detection.tiling import Cell

FRAGMENT_SCORE_FRACTION = 0.5
SEAM_COLUMNS = 11  # a row, then its tile's view, then 1 if it reaches out of its tile's core
_VIEW, _AT_SEAM = slice(6, 10), 10
_EDGE_PX = 6  # a box that ends this near a tile's inner edge may be a truncated fragment
_CORE_TOLERANCE_PX = 3  # two tiles can each place a centre on the other's side of the seam
_SAME_CROWN_IOU = 0.5
_MIN_AREA_PER_CROWN_PX = 100
_QUERY_BATCH_SIZE = 1024


def select_tile_crowns(candidates: np.ndarray, cell: Cell, size: tuple[int, int], iou: float) -> np.ndarray:
    """Return the crowns that this tile reports, by descending score, in the pixels of an image of `size`.

    Where the image has other tiles, each row has `SEAM_COLUMNS` columns, as `merge_tile_crowns` expects.
    """
    if len(candidates) > 1:
        rectangles = candidates[:, :4].astype(np.float64)
        rectangles[:, 2:] -= rectangles[:, :2]
        candidates = candidates[cv2.dnn.NMSBoxes(rectangles.tolist(), candidates[:, 4].tolist(), 0, iou)]
    crowns = candidates.astype(np.float64)
    view, boxes = cell.view, crowns[:, :4]
    boxes += (cell.x.origin, cell.y.origin) * 2
    boxes.clip(view[:2] * 2, view[2:] * 2, out=boxes)
    keep_mask = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    if view.size == size:
        return crowns[keep_mask]
    if np.count_nonzero(keep_mask) * _MIN_AREA_PER_CROWN_PX > max(view.size) ** 2:
        raise TooLarge("These thresholds leave more boxes than the area can hold. Raise `confidence` or lower `iou`.")
    core, centres = np.array(cell.core), compute_centres(boxes)
    tolerance = np.where(_find_truncated_axes(boxes, np.array(view), size), 0, _CORE_TOLERANCE_PX)
    keep_mask &= ((centres >= core[:2] - tolerance) & (centres < core[2:] + tolerance)).all(axis=1)
    at_seam = ((boxes[:, :2] < core[:2]) | (boxes[:, 2:] > core[2:])).any(axis=1)
    return np.column_stack([crowns, np.tile(view, (len(crowns), 1)), at_seam])[keep_mask]


def merge_tile_crowns(crowns: np.ndarray, size: tuple[int, int], iou: float) -> np.ndarray:
    """Merge the crowns of every tile, best first. Only boxes that touch across a seam are compared."""
    crowns = crowns[np.lexsort((crowns[:, 0], crowns[:, 1], -crowns[:, 4]))]
    boxes, views, at_seam = crowns[:, :4], crowns[:, _VIEW], crowns[:, _AT_SEAM] > 0
    truncated = np.logical_or(*_find_truncated_axes(boxes, views, size).T)
    fragments: dict[int, list[int]] = defaultdict(list)
    for first, second in _find_touching_pairs(boxes, np.flatnonzero(truncated)):
        shared = _intersect_boxes(views[first], views[second])
        matches = (
            _compute_iou(_intersect_boxes(boxes[first], shared), _intersect_boxes(boxes[second], shared))
            > _SAME_CROWN_IOU
        )
        matches &= (views[first] != views[second]).any(axis=1)
        for first_index, second_index in zip(first[matches].tolist(), second[matches].tolist(), strict=True):
            fragments[first_index].append(second_index)
            fragments[second_index].append(first_index)
    keep_mask = _merge_fragments(crowns, truncated, fragments)

    overlapping_pairs = []
    for first, second in _find_touching_pairs(boxes, np.flatnonzero(at_seam & keep_mask)):
        overlapping = (first != second) & keep_mask[second] & (_compute_iou(boxes[first], boxes[second]) > iou)
        overlapping_pairs += np.sort([first[overlapping], second[overlapping]], axis=0).T.tolist()
    for better, worse in sorted(overlapping_pairs):
        if keep_mask[better]:
            keep_mask[worse] = False
    return np.delete(crowns[keep_mask], slice(6, SEAM_COLUMNS), axis=1)  # a caller's further columns are kept


def compute_centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:4]) / 2


def _merge_fragments(crowns: np.ndarray, truncated: np.ndarray, fragments: dict[int, list[int]]) -> np.ndarray:
    """Grow each crown's best fragment, in place, over its other fragments. Returns a mask of the remaining rows."""
    keep_mask = np.ones(len(crowns), bool)
    for best in sorted(fragments):
        if not keep_mask[best]:
            continue
        members = [best]
        for member in members:  # a breadth-first search: the list grows during the loop
            for other in fragments[member]:
                if other > best and keep_mask[other]:
                    keep_mask[other] = False
                    if truncated[member] and crowns[other, 4] >= crowns[best, 4] * FRAGMENT_SCORE_FRACTION:
                        members.append(other)
        crowns[best, :4] = *crowns[members, :2].min(axis=0), *crowns[members, 2:4].max(axis=0)
    return keep_mask


def _find_touching_pairs(boxes: np.ndarray, selected: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of each `selected` box and of each box that touches it, in batches to bound memory."""
    if not len(selected):
        return
    index = shapely.STRtree(shapely.box(*boxes[selected].T))
    for start in range(0, len(boxes), _QUERY_BATCH_SIZE):
        others, selected_positions = index.query(shapely.box(*boxes[start : start + _QUERY_BATCH_SIZE].T))
        yield selected[selected_positions], others + start


def _find_truncated_axes(boxes: np.ndarray, views: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return, for each box and axis, whether it reaches an edge of its tile that is not an edge of the image."""
    near, far = views[..., :2], views[..., 2:]
    return ((near > 0) & (boxes[:, :2] < near + _EDGE_PX)) | ((far < size) & (boxes[:, 2:] > far - _EDGE_PX))


def _intersect_boxes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.hstack([np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])])


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(axis=1)


def _compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    intersection_area = _compute_areas(_intersect_boxes(first, second))
    return intersection_area / np.maximum(_compute_areas(first) + _compute_areas(second) - intersection_area, 1e-9)
