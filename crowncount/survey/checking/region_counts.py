"""The inputs of the estimator: tree counts by species for a region and for each checked patch in it."""

from dataclasses import dataclass

import numpy as np
import shapely

from crowncount.survey.checking.sampling import PatchSample
from crowncount.survey.records.record import SurveyRecord


@dataclass(frozen=True)
class RegionCounts:
    """Areas are in grid cells. A count vector has the total first, followed by each species."""

    area: float
    cell_count: int
    model: np.ndarray  # the model's count vector for the whole region
    cell_totals: np.ndarray  # the model's total in each cell that has any tree
    patch_areas: np.ndarray  # the region's part of each checked patch
    patch_model: np.ndarray  # one count vector per checked patch
    patch_true: np.ndarray
    is_random: np.ndarray  # for each checked patch, whether it is in the random sample
    passed_over_area: float
    added: np.ndarray  # the count vector of the trees that users added outside the checked patches
    named: np.ndarray  # the same for the model's trees whose species users set

    @property
    def unchecked_area(self) -> float:
        area = self.area - float(self.patch_areas.sum())
        return area if area > 1e-3 * min(self.area, 1) else 0

    @property
    def unchecked_model(self) -> np.ndarray:
        return self.model - self.patch_model.sum(axis=0)

    @property
    def confirmed(self) -> np.ndarray:
        """The count vector of the trees that are known to exist."""
        return self.patch_true.sum(axis=0) + self.added


class SpeciesCounts:
    """Builds the `RegionCounts` of the regions of one record."""

    def __init__(self, record: SurveyRecord) -> None:
        assert record.review.grid
        self._record, self._cell_px = record, float(record.review.grid.cell_size.prod())
        self._cells = record.review.grid.locate_cells(record.detections.centres)
        patches, edits = record.review.checked, record.review.edit_state.table
        self._detection_rows, self._listed_rows = (
            dict(
                zip(
                    (patch.id for patch in patches),
                    record.review.find_points_in_patches(patches, trees.centres),
                    strict=True,
                )
            )
            for trees in (record.detections, record.listed)
        )
        self._is_added = record.ids > len(record.detections)
        self._is_named = np.isin(record.ids, edits["id"][edits["species"] >= 0]) & ~self._is_added

    def count_region(
        self, region: shapely.Geometry, sample: PatchSample, detections: np.ndarray, listed: np.ndarray
    ) -> RegionCounts:
        """Count the rows `detections` and `listed` of the record, which are the trees in `region`, in sorted order."""
        record = self._record
        shapely.prepare(region)
        patches = [patch for patch in (*sample.random, *sample.known) if region.intersects(patch.shape)]
        areas = shapely.area(shapely.intersection(np.array([patch.shape for patch in patches], object), region))
        patches, areas = [patch for patch, area in zip(patches, areas, strict=True) if area > 0], areas[areas > 0]
        counted = detections[record.counted[detections]]
        model_rows = [_intersect_sorted(self._detection_rows[patch.id], counted) for patch in patches]
        true_rows = [_intersect_sorted(self._listed_rows[patch.id], listed) for patch in patches]
        edited = listed[self._is_added[listed] | self._is_named[listed]]
        edited = np.setdiff1d(edited, np.concatenate([edited[:0], *true_rows]))
        passed_over = shapely.union_all([patch.shape for patch in sample.passed_over])
        random_ids = {patch.id for patch in sample.random}
        added, named = self._count_species(
            record.labels, [edited[self._is_added[edited]], edited[self._is_named[edited]]]
        )
        return RegionCounts(
            area=region.area / self._cell_px,
            cell_count=sample.cell_count,
            model=self._count_species(record.detections.labels, [counted])[0],
            cell_totals=np.unique(self._cells[counted], return_counts=True)[1],
            patch_areas=areas / self._cell_px,
            patch_model=self._count_species(record.detections.labels, model_rows),
            patch_true=self._count_species(record.labels, true_rows),
            is_random=np.array([patch.id in random_ids for patch in patches], bool),
            passed_over_area=passed_over.intersection(region).area / self._cell_px,
            added=added,
            named=named,
        )

    def _count_species(self, labels: np.ndarray, row_groups: list[np.ndarray]) -> np.ndarray:
        """Return one count vector for each group of rows."""
        class_count = len(self._record.classes)
        vectors = [[len(rows), *np.bincount(labels[rows], minlength=class_count)] for rows in row_groups]
        return np.array(vectors, float).reshape(-1, class_count + 1)


def _intersect_sorted(rows: np.ndarray, sorted_rows: np.ndarray) -> np.ndarray:
    """Return the `rows` that are in `sorted_rows`, in a time that hardly depends on the length of the latter."""
    return rows[np.searchsorted(sorted_rows, rows, "right") > np.searchsorted(sorted_rows, rows)]
