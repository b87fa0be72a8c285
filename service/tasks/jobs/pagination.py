"""Lists a survey's trees in pages, ordered by image and id."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from crowncount.errors import BadInput
from crowncount.names import format_truncated_list
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.serialization import table_to_rows
from crowncount.survey.inventory.survey import Survey, get_file_name

Bounds = tuple[float, float, float, float]


@dataclass(frozen=True)
class TreeFilter:
    plot: str | None = None
    species: str | None = None
    box: Bounds | None = None  # left, top, right and bottom, in pixels
    bbox: Bounds | None = None  # west, south, east and north, in degrees

    def validate_names(self, survey: Survey) -> None:
        """Raise BadInput for an unknown plot or species, so that a misspelling does not look like an empty result."""
        plots = survey.plots.names if survey.plots else ()
        if self.plot is not None and self.plot not in plots:
            raise BadInput(
                f"There is no plot '{self.plot}'. The plots are: {format_truncated_list(plots, 10) or 'none'}."
            )
        species = dict.fromkeys(name for result in survey.results for name in result.classes)
        if self.species is not None and self.species not in species:
            raise BadInput(
                f"There is no species '{self.species}'. The species are: {format_truncated_list(species, 10)}."
            )
        if self.bbox and not any(result.ground.placement for result in survey.results):
            raise BadInput(f"`bbox` needs coordinates, and there are none: {survey.results[0].ground.why_unmapped}.")

    def compute_mask(self, result: Result) -> np.ndarray:
        """Return a mask of the result's trees that match. A tree's position is the centre of its box."""
        mask = np.ones(result.count, bool)
        if self.plot is not None:
            mask[:] = False
            for plot in result.plots or ():
                if plot.name == self.plot:
                    mask[plot.trees] = True
        if self.species is not None:
            mask &= result.labels == (result.classes.index(self.species) if self.species in result.classes else -1)
        if self.box:
            mask &= _mask_points_in_bounds(result.listed.centres, self.box)
        if self.bbox:
            mask &= False if result.lonlat is None else _mask_points_in_bounds(result.lonlat, self.bbox)
        return mask


def get_tree_page(survey: Survey, filters: TreeFilter, after: str | None, limit: int) -> dict[str, Any]:
    """Return the trees that follow the cursor `after`. It names a tree, so edits between pages shift no other."""
    last_image, last_id = map(int, (after or "0-0").split("-"))
    trees: list[dict[str, Any]] = []
    cursor = after
    for result in survey.results:
        if (image := result.image_index or 0) < last_image:
            continue
        first_row = int(np.searchsorted(result.ids, last_id, "right")) if image == last_image else 0
        rows, capacity = first_row + np.flatnonzero(filters.compute_mask(result)[first_row:]), limit - len(trees)
        if capacity and len(rows):
            image_fields = {"image": image, "file": get_file_name(result)} if survey.is_set else {}
            trees += [row | image_fields for row in table_to_rows(result.get_columns(rows[:capacity]))]
            cursor = f"{image}-{trees[-1]['id']}"
        if len(rows) > capacity:
            return {"trees": trees, "next": cursor}
    return {"trees": trees, "next": None}


def _mask_points_in_bounds(points: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Return a mask of the points in `bounds`. Upper edges are exclusive, so adjacent boxes share no tree."""
    (x, y), (min_x, min_y, max_x, max_y) = points.T, bounds
    if min_x > max_x:  # across the 180th meridian
        return ((x >= min_x) | (x < max_x)) & (y >= min_y) & (y < max_y)
    return (x >= min_x) & (x < max_x) & (y >= min_y) & (y < max_y)
