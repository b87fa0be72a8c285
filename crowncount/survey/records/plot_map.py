"""Plots projected onto one image: the imaged area of each, and the trees that each contains."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from crowncount.names import format_truncated_list
from crowncount.survey.geo.placement import Placement
from crowncount.survey.geo.plots import FieldValue, Plots, compute_area_ha, project_shapes

_MIN_IMAGED_FRACTION = 0.98


@dataclass(frozen=True)
class PlotCount:
    index: int  # in the plots file, from 0
    name: str
    shape: shapely.Geometry  # in longitude and latitude
    fields: dict[str, FieldValue]
    area_ha: float
    imaged_ha: float
    trees: np.ndarray  # indexes into the result's trees


@dataclass(frozen=True)
class PlotMap:
    plots: Plots
    placement: Placement
    size: tuple[int, int]
    imaged_ha: np.ndarray
    pairs: np.ndarray  # rows of a plot's index and the row of a detection in that plot

    @classmethod
    def from_plots(
        cls, plots: Plots, placement: Placement, size: tuple[int, int], imaged: shapely.Geometry, centres: np.ndarray
    ) -> PlotMap:
        clipped = plots.clip_to_image(placement, size)
        outlines = project_shapes(clipped, placement)
        imaged_ha = np.zeros(len(clipped))
        shapely.prepare(imaged)
        for index in np.flatnonzero(shapely.area(outlines) > 0).tolist():
            outline = outlines[index]
            fraction = 1 if imaged.contains(outline) else outline.intersection(imaged).area / outline.area
            imaged_ha[index] = min(fraction * compute_area_ha(clipped[index]), plots.areas_ha[index])
        return cls(plots, placement, size, imaged_ha, _assign_points(outlines, centres))

    @cached_property
    def outlines(self) -> np.ndarray:
        """Each plot in image pixels, or None for a plot that is far from the image."""
        return self.plots.project_to_pixels(self.placement, self.size)

    @cached_property
    def union(self) -> shapely.Geometry:
        return shapely.union_all(self.outlines)

    def assign_points(self, centres: np.ndarray) -> np.ndarray:
        """Return rows of a plot's index and the index of one of `centres` that lies in the plot."""
        return _assign_points(self.outlines, centres) if len(centres) else np.empty((0, 2), np.intp)

    def group_by_plot(self, pairs: np.ndarray, imaged_only: bool) -> list[PlotCount]:
        plots, pairs = self.plots, pairs[np.argsort(pairs[:, 0], kind="stable")]
        starts = np.searchsorted(pairs[:, 0], np.arange(len(plots.names) + 1))
        return [
            PlotCount(
                index,
                plots.names[index],
                plots.shapes[index],
                {name: values[index] for name, values in plots.fields.items()},
                plots.areas_ha[index],
                imaged_ha,
                np.sort(pairs[starts[index] : starts[index + 1], 1]),
            )
            for index, imaged_ha in enumerate(self.imaged_ha.tolist())
            if imaged_ha or not imaged_only
        ]


def get_overlap_warnings(plots: list[PlotCount]) -> list[str]:
    trees = np.concatenate([np.empty(0, np.intp), *(plot.trees for plot in plots)])
    if not (duplicate_count := len(trees) - np.count_nonzero(np.bincount(trees))):
        return []
    return [f"Plots overlap, and a tree counts in each that holds it: their sum is {duplicate_count} too high."]


def get_unimaged_warnings(names: list[str], plot_count: int) -> list[str]:
    if len(names) == plot_count:
        return ["No plot overlaps the imaged ground. Check the plots' coordinate reference system."]
    return [f"Plots that were not imaged have no count: {format_truncated_list(names)}."] if names else []


def get_partial_warnings(plots: list[PlotCount], named: bool) -> list[str]:
    fractions = {plot.name: plot.imaged_ha / plot.area_ha for plot in plots}
    partial = [
        f"{name} ({fraction:.0%})" for name, fraction in fractions.items() if 0 < fraction < _MIN_IMAGED_FRACTION
    ]
    suffix = f": {format_truncated_list(partial)}" if named else ""
    return [f"Some plots were only partly imaged, and their counts are of that part alone{suffix}."] if partial else []


def _assign_points(outlines: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Assign each centre to every plot that contains it. A centre on a shared edge goes to the first plot."""
    order = np.argsort(centres[:, 0])
    xs, ys = centres[order].T
    is_assigned = np.zeros(len(centres), bool)
    pairs = [np.empty((0, 2), np.intp)]
    for index in np.flatnonzero(shapely.area(outlines) > 0).tolist():
        outline = outlines[index]
        left, top, right, bottom = outline.bounds
        band = np.arange(np.searchsorted(xs, left), np.searchsorted(xs, right, "right"))
        candidates = band[(ys[band] >= top) & (ys[band] <= bottom)]
        shapely.prepare(outline)
        contained = candidates[shapely.intersects_xy(outline, xs[candidates], ys[candidates])]
        contested = contained[is_assigned[contained]]
        contained = np.concatenate(
            [contained[~is_assigned[contained]], contested[shapely.contains_xy(outline, xs[contested], ys[contested])]]
        )
        is_assigned[contained] = True
        pairs.append(np.column_stack([np.full(len(contained), index), order[contained]]))
    return np.concatenate(pairs)
