"""The part of an image that `within_plots` reads and counts.

The plots are grown by a margin of half a large crown, so that the model sees whole any crown whose centre is in a
plot. Only the tiles that touch this grown outline are run, and only its pixels are read: the rest of a tile is padding.
Trees whose centres lie outside the plots are then dropped, and that ground counts as not imaged.
"""

from collections.abc import Callable

import numpy as np
import shapely

from crowncount.errors import BadInput
from crowncount.survey.detection.tiling import Cell
from crowncount.survey.geo.placement import Placement
from crowncount.survey.geo.plots import Plots
from crowncount.survey.imagery.window import Window


class PlotExtent:
    def __init__(
        self,
        plots: Plots,
        placement: Placement,
        size: tuple[int, int],
        to_source_pixels: Callable[[np.ndarray], np.ndarray],
        margin_px: int,
    ) -> None:
        """`to_source_pixels` maps boxes from the tile grid's pixels, in which `margin_px` is given, to the image's."""
        image_box = shapely.box(0, 0, *size)
        self.outline = shapely.union_all(plots.project_to_pixels(placement, size)).intersection(image_box)
        if not self.outline.area:
            raise BadInput("No plot overlaps the image, so `within_plots` leaves nothing to count.", parameter="plots")
        self._outside = image_box.difference(self.outline)
        origin, *axis_ends = to_source_pixels(np.tile([[0.0, 0], [1, 0], [0, 1]], 2))[:, :2]
        to_grid = np.linalg.inv(axis_ends - origin)
        grid_outline = shapely.transform(self.outline, lambda points: (points - origin) @ to_grid)
        self._grown = grid_outline.buffer(margin_px, join_style="mitre", mitre_limit=1.5)
        shapely.prepare([self.outline, self._grown])

    def select_cells(self, cells: list[Cell]) -> list[Cell]:
        """Return the cells whose cores reach at least a pixel into the grown outline."""
        inset_cores = np.array([cell.core for cell in cells]) + np.array([1, 1, -1, -1])
        is_touched = shapely.intersects(self._grown, shapely.box(*inset_cores.T))
        return [cell for cell, touched in zip(cells, is_touched, strict=True) if touched]

    def get_windows(self, cells: list[Cell]) -> tuple[Window, Window]:
        """Return the window to read for a block's selected cells, and the part of it that no other block owns."""
        view, core = _unite_windows([cell.view for cell in cells]), _unite_windows([cell.core for cell in cells])
        bounds = self._grown.intersection(shapely.box(*view)).bounds
        low, high = np.floor(bounds[:2]).astype(int), np.ceil(bounds[2:]).astype(int)
        clipped_core = np.clip(core, np.tile(low, 2), np.tile(high, 2))
        return Window(*low.tolist(), *high.tolist()), Window(*clipped_core.tolist())

    def contains_boxes(self, boxes: np.ndarray) -> np.ndarray:
        return shapely.intersects_xy(self.outline, *((boxes[:, :2] + boxes[:, 2:]) / 2).T)

    def extend_empty(self, empty: shapely.Geometry | None) -> shapely.Geometry:
        """Add the ground outside the plots to the image's no-data region."""
        return self._outside if empty is None else self._outside.union(empty)


def _unite_windows(windows: list[Window]) -> Window:
    lefts, tops, rights, bottoms = zip(*windows, strict=True)
    return Window(min(lefts), min(tops), max(rights), max(bottoms))
