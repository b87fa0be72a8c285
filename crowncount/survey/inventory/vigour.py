"""Ranks the listed trees by crown area and vegetation index, and flags the weak ones.

Light differs between flights, so an index means little by itself. Ranks are therefore percentiles within the plot. A
flag compares a tree with its neighbours: the trees of its species and plot in a square that holds about 50 trees. A
tree is flagged if it lies far below their median, both absolutely and relative to how much that plot's trees vary.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from crowncount.survey.records.record import SurveyRecord

_NEIGHBOURHOOD_TREES, _MIN_NEIGHBOURS = 50, 8
_MAX_AREA_RATIO, _MIN_INDEX_DEFICIT = 0.5, 0.03
_MIN_DEVIATIONS = 2.5  # robust standard deviations
_SIZE_CLASSES_M2 = 0, 1, 2, 5, 10, 20, 50, 100  # fixed, so that plots and seasons are comparable


@dataclass(frozen=True)
class Vigour:
    """Columns for the listed trees. A tree that a user added has no measurements, and so no rank or flag."""

    size_ranks: np.ndarray
    vigour_ranks: np.ndarray
    is_small: np.ndarray
    is_pale: np.ndarray

    @classmethod
    def from_record(cls, record: SurveyRecord) -> Vigour:
        trees, plots = record.listed, np.zeros(record.count, np.int64)
        for plot in reversed(record.plots or []):
            plots[plot.trees] = plot.index + 1
        rows = np.flatnonzero(trees.crown_areas_m2 > 0)
        ranks, flags = np.full((2, len(trees)), np.nan), np.zeros((2, len(trees)), bool)
        if len(rows):
            plots, centres, boxes = plots[rows], trees.centres[rows], trees.boxes[rows]
            stands = plots * len(record.classes) + trees.labels[rows]
            side = math.sqrt(record.imaged.area * _NEIGHBOURHOOD_TREES / len(rows))
            x, y = (centres // side).astype(np.int64).T
            neighbourhoods = (stands * (x.max() + 1) + x) * (y.max() + 1) + y
            measures = np.log(trees.crown_areas_m2[rows]), trees.vegetation_indexes[rows]
            for column, min_deficit in enumerate([-math.log(_MAX_AREA_RATIO), _MIN_INDEX_DEFICIT]):
                ranks[column, rows] = _rank_in_groups(measures[column], plots)
                flags[column, rows] = _find_low_outliers(measures[column], neighbourhoods, stands, min_deficit)
            # A crown that the image's edge cuts only looks small.
            flags[0, rows] &= ((boxes[:, :2] > 1) & (boxes[:, 2:] < (record.width - 1, record.height - 1))).all(axis=1)
        return cls(ranks[0], ranks[1], flags[0], flags[1])

    def get_weaknesses(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        names = np.array([None, "small", "pale", "small and pale"], object)
        return names[self.is_small[rows] + 2 * self.is_pale[rows]]

    def summarize_trees(self, record: SurveyRecord, rows: np.ndarray | slice, area_ha: float | None) -> dict[str, Any]:
        """Return the canopy cover, size classes and vigour of the listed trees in `rows`, which stand on `area_ha`."""
        areas_m2, indexes = record.listed.crown_areas_m2[rows], record.listed.vegetation_indexes[rows]
        areas_m2, indexes = areas_m2[areas_m2 > 0], indexes[areas_m2 > 0]
        counts = np.bincount(np.digitize(areas_m2, _SIZE_CLASSES_M2) - 1, minlength=len(_SIZE_CLASSES_M2)).tolist()
        classes = zip(pairwise([*_SIZE_CLASSES_M2, None]), counts, strict=True)
        return {
            "canopy_cover": round(min(float(areas_m2.sum()) / 1e4 / area_ha, 1), 4) if area_ha else None,
            "size_classes": [{"min_m2": low, "max_m2": high, "count": count} for (low, high), count in classes],
            "vigour": {
                "index": record.vegetation_index_name,
                "mean_index": round(float(indexes.mean()), 3) if len(indexes) else None,
                "mean_crown_area_m2": round(float(areas_m2.mean()), 2) if len(areas_m2) else None,
                "small": int(self.is_small[rows].sum()),
                "pale": int(self.is_pale[rows].sum()),
            },
        }


def _sort_in_groups(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return sorted keys that order the items by group and then value, each item's key, and its group's base key."""
    bases = groups * (np.ptp(values) + 1.0)
    keys = bases + (values - values.min())
    return np.sort(keys), keys, bases


def _rank_in_groups(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each value's percentile in its group, from 0 to 100. Equal values share a rank."""
    ordered, keys, _ = _sort_in_groups(values, groups)
    sizes = np.bincount(groups)
    positions = (ordered.searchsorted(keys) + ordered.searchsorted(keys, "right")) / 2
    return np.rint(100 * (positions - (sizes.cumsum() - sizes)[groups]) / sizes[groups])


def _get_group_medians(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the median and the size of each item's group."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    ordered, _, bases = _sort_in_groups(values, groups)
    return ordered[sizes.cumsum() - (sizes + 1) // 2][groups] - bases + values.min(), sizes[groups]


def _find_low_outliers(
    values: np.ndarray, neighbourhoods: np.ndarray, stands: np.ndarray, min_deficit: float
) -> np.ndarray:
    """Mask the values far below their neighbourhood's median, or their stand's if the neighbourhood has few trees."""
    local_medians, neighbour_counts = _get_group_medians(values, neighbourhoods)
    stand_medians, stand_counts = _get_group_medians(values, stands)
    deficits = np.where(neighbour_counts >= _MIN_NEIGHBOURS, local_medians, stand_medians) - values
    deviations = 1.4826 * _get_group_medians(np.abs(deficits), stands)[0]
    return (deficits > np.maximum(min_deficit, _MIN_DEVIATIONS * deviations)) & (stand_counts >= _MIN_NEIGHBOURS)
