"""The stored data of one image's survey, and the tree list that follows from it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from crowncount.engines.model import Model
from crowncount.errors import BadInput
from crowncount.names import get_name_key
from crowncount.survey.geo.ground import Ground
from crowncount.survey.records.grids import CanopyGrid, sample_grid
from crowncount.survey.records.plot_map import PlotCount, PlotMap
from crowncount.survey.records.predictions import UNCLASSIFIED, SpeciesPredictions
from crowncount.survey.records.review import Review
from crowncount.survey.records.trees import Trees, meets_threshold


@dataclass(frozen=True, eq=False)
class SurveyRecord:
    """An immutable record of the model's detections in one image, with the plots and the review that apply to them."""

    model: Model
    backend: str
    precision: str | None  # None in version 1 of the stored format
    options: dict[str, Any]  # the values that were applied, including defaults
    width: int
    height: int
    ground: Ground
    area_ha: float | None  # of imaged ground
    empty: shapely.Geometry | None  # the no-data region, in image pixels
    detections: Trees  # down to `min_confidence`, by descending confidence, with ids from 1
    min_confidence: float
    notes: tuple[str, ...]  # the warnings that do not depend on the threshold, the plots or the review
    plot_map: PlotMap | None = None
    review: Review = Review()  # noqa: RUF009 (it is frozen)
    height_grid: np.ndarray | None = field(default=None, repr=False)  # in metres, for the trees that a user adds
    canopy_grid: CanopyGrid | None = field(default=None, repr=False)  # for finding gaps
    vegetation_index_name: str | None = None  # None if the crowns' vegetation was not measured
    file: Path | None = None
    image_index: int | None = None  # None unless the image is one of a set
    preview: np.ndarray | None = field(default=None, repr=False)  # the reduced image, for formats that show it
    file_warnings: tuple[str, ...] = ()  # about the GeoPackage that it was opened from; they are not stored
    pictures: tuple[list[float], ...] = ()  # the index and box of each full-resolution picture that a job stored
    predictions: SpeciesPredictions | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the fields without the cached properties."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def classes(self) -> tuple[str, ...]:
        classes = self.review.extend_classes(self.model.classes) if self.review.edits else self.model.classes
        if self.predictions:
            keys = set(map(get_name_key, classes))
            classes += tuple(name for name in self.predictions.species if get_name_key(name) not in keys)
        return classes

    @property
    def classified(self) -> Trees:
        """The detections, with the classifier's species wherever it predicted one."""
        if self.predictions is None:
            return self.detections
        class_labels = {get_name_key(name): label for label, name in enumerate(self.classes)}
        labels = np.array([class_labels[get_name_key(name)] for name in self.predictions.species], np.intp)
        predicted = self.predictions.labels
        labels = np.where(predicted == UNCLASSIFIED, self.detections.labels, labels[predicted])
        return replace(self.detections, labels=labels)

    @cached_property
    def counted(self) -> np.ndarray:
        """The mask of the detections that the model counts, before corrections."""
        return meets_threshold(self.detections.confidences, self.options["confidence"]) & self._height_mask

    @cached_property
    def listed(self) -> Trees:
        """The trees that are counted after corrections."""
        detections = self.classified
        if self.review.edits or self.review.patches:
            trees = self.review.apply_corrections(detections, self.counted, self._height_mask, self.classes)
            if self.height_grid is not None:
                is_added = trees.ids > len(self.detections)
                points = trees.centres[is_added]
                trees.heights_m[is_added] = sample_grid(self.height_grid, points, (self.width, self.height))
            return trees
        return detections if self.counted.all() else detections[self.counted]

    @property
    def ids(self) -> np.ndarray:
        return self.listed.ids

    @property
    def boxes(self) -> np.ndarray:
        return self.listed.boxes

    @property
    def confidences(self) -> np.ndarray:
        return self.listed.confidences

    @property
    def labels(self) -> np.ndarray:
        """Each listed tree's index in `classes`."""
        return self.listed.labels

    @cached_property
    def named_by_user(self) -> np.ndarray:
        """The mask of the listed trees whose species an edit has set."""
        corrections = self.review.edit_state.table
        return np.isin(self.ids, corrections["id"][corrections["species"] >= 0])

    @cached_property
    def species_probabilities(self) -> np.ndarray | None:
        """The classifier's probability of each listed tree's species, or 1 for a tree that a person named."""
        if self.predictions is None:
            return None
        probabilities = np.ones(self.count)
        probabilities[~self.named_by_user] = self.predictions.probabilities[self.ids[~self.named_by_user] - 1]
        return probabilities

    @cached_property
    def predicted_in_checked_patches(self) -> np.ndarray:
        """The rows of the listed trees in checked patches whose species comes from the classifier, not the checker."""
        if self.predictions is None or not self.review.checked:
            return np.empty(0, np.intp)
        rows = np.concatenate(self.review.find_points_in_patches(self.review.checked, self.listed.centres))
        rows = rows[~self.named_by_user[rows]]
        return rows[self.labels[rows] != self.detections.labels[self.ids[rows] - 1]]

    @property
    def count(self) -> int:
        return len(self.listed)

    @property
    def counts(self) -> dict[str, int]:
        return self.count_by_species(self.labels)

    @cached_property
    def lonlat(self) -> np.ndarray | None:
        return self.ground.to_lonlat(self.listed.centres) if self.ground.to_lonlat else None

    @cached_property
    def crowns_m(self) -> np.ndarray | None:
        """Each listed crown's width. It is NaN for a tree that was added as a point."""
        return self.measure_widths_m(self.boxes)

    @property
    def heights_m(self) -> np.ndarray | None:
        return self.listed.heights_m if self.options.get("heights") else None

    @property
    def area_range_ha(self) -> tuple[float, float] | None:
        """The bounds of a photo's area if the height of its canopy is unknown, in which case `area_ha` is None."""
        if not (self.ground.min_scale and self.ground.pixel_area_m2):
            return None
        largest = self.width * self.height * self.ground.pixel_area_m2 / 1e4
        return largest * self.ground.min_scale**2, largest

    @cached_property
    def imaged(self) -> shapely.Geometry:
        """The imaged ground, in image pixels."""
        extent = shapely.box(0, 0, self.width, self.height)
        if self.empty is not None:
            return extent.difference(self.empty)
        if self.area_ha is not None and self.area_ha < 0.999 * extent.area * (self.ground.pixel_area_m2 or 0) / 1e4:
            raise BadInput("This survey did not keep which parts of its image are empty. Survey the image again.")
        return extent

    @cached_property
    def site(self) -> shapely.Geometry:
        """The ground that is sampled and estimated: the imaged ground, clipped to the plots if there are any."""
        return self.imaged.intersection(self.plot_map.union) if self.plot_map else self.imaged

    @property
    def site_area_ha(self) -> float | None:
        return self.area_ha and self.area_ha * self.site.area / self.imaged.area

    @cached_property
    def site_rows(self) -> np.ndarray:
        """The rows of the listed trees that are in `site`."""
        return np.flatnonzero(np.bincount(self.plot_pairs[:, 1])) if self.plot_map else np.arange(self.count)

    def get_plot_region(self, index: int) -> shapely.Geometry:
        """Return the imaged ground of one plot, in image pixels."""
        assert self.plot_map
        outline = self.plot_map.outlines[index]
        shapely.prepare(self.imaged)
        return outline if self.imaged.contains(outline) else outline.intersection(self.imaged)

    @cached_property
    def plot_pairs(self) -> np.ndarray:
        """Rows of a plot's index and the row of a listed tree in that plot."""
        if self.plot_map is None:
            return np.empty((0, 2), np.intp)
        corrections = self.review.edit_state.table
        is_positioned = np.isin(self.ids, corrections["id"][~np.isnan(corrections["point"][:, 0])])
        listed_rows = np.full(len(self.detections), -1)
        listed_rows[self.ids[~is_positioned] - 1] = np.flatnonzero(~is_positioned)
        detected_pairs = self.plot_map.pairs.compress(listed_rows[self.plot_map.pairs[:, 1]] >= 0, axis=0)
        detected_pairs[:, 1] = listed_rows[detected_pairs[:, 1]]
        positioned_pairs = self.plot_map.assign_points(self.listed[is_positioned].centres)
        positioned_pairs[:, 1] = np.flatnonzero(is_positioned)[positioned_pairs[:, 1]]
        return np.concatenate([detected_pairs, positioned_pairs])

    @cached_property
    def plots(self) -> list[PlotCount] | None:
        """Every plot with its trees. For an image of a set, only the plots that the image covers."""
        return self.plot_map.group_by_plot(self.plot_pairs, self.image_index is not None) if self.plot_map else None

    @cached_property
    def plot_names(self) -> np.ndarray:
        return self.broadcast_plot_values([plot.name for plot in self.plots or ()])

    def broadcast_plot_values(self, values: list[Any]) -> np.ndarray:
        """Return, for each listed tree, the value of the first of `plots` that contains it, or None."""
        column = np.full(self.count, None)
        for plot, value in zip(reversed(self.plots or []), reversed(values), strict=True):
            column[plot.trees] = value
        return column

    def count_by_species(self, labels: np.ndarray) -> dict[str, int]:
        return dict(zip(self.classes, np.bincount(labels, minlength=len(self.classes)).tolist(), strict=True))

    def measure_widths_m(self, boxes: np.ndarray) -> np.ndarray | None:
        """Return the mean side of each box, or None if the image has no uniform resolution."""
        if not (self.ground.gsd_xy_m and self.ground.pixel_area_m2):
            return None
        widths = (boxes[:, 2:] - boxes[:, :2]) @ self.ground.gsd_xy_m / 2
        return np.where(widths > 0, widths, np.nan)

    @property
    def _height_mask(self) -> np.ndarray:
        return ~(self.detections.heights_m < self.options.get("min_height_m", 0))  # an unknown height (NaN) passes
