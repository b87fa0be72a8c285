"""Drawing patches to check, as a random sample of the cells of a grid, without replacement.

The grid's seed puts all cells in one permanent random order. The sample of any region (the site, or one plot) is the
longest prefix of that order, among the cells that touch the region, that has been checked. So a sample can be extended
at any time, a plot can be sampled more densely than the rest, and after the plots change the sample is valid again as
soon as the cells that are missing from the prefix have been checked.
"""

import math
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine
from rasterio.features import rasterize

from crowncount.errors import BadInput
from crowncount.names import format_truncated_list, get_name_key
from crowncount.survey.records.record import SurveyRecord
from crowncount.survey.records.review import Review, SamplePatch, SamplingGrid

MIN_PATCHES = 20  # for an interval, unless the region has fewer cells
MAX_PATCHES = 1000
TREES_PER_PATCH = 15
_MIN_SIDE_PX, _MAX_SIDE_PX = 96, 1280  # in model pixels: a patch must show whole crowns, and fit on a screen
_SLIVER_PX2 = 1.0


class RegionCell(NamedTuple):
    index: int  # type: ignore[assignment]
    shape: shapely.MultiPolygon  # the part of the cell that is in the region
    patch: SamplePatch | None  # a patch that covers `shape`, if one has been drawn


@dataclass(frozen=True)
class PatchSample:
    """The patches that determine the estimate of one region."""

    random: list[SamplePatch]  # checked, and a random sample of the region
    known: list[SamplePatch]  # checked, but outside the prefix or used for training, so not representative
    passed_over: list[SamplePatch]  # skipped, or left open although later ones were checked
    cell_count: int  # in the whole region
    is_exhausted: bool  # whether every cell has been checked or skipped

    @classmethod
    def from_review(cls, review: Review, region: shapely.Geometry) -> PatchSample:
        assert review.grid
        random, passed_over, is_exhausted = [], [], False
        open_patches: list[SamplePatch] = []
        for _, _, patch in iterate_cells(review, region):
            # An open patch that was drawn after a checked one fills a hole in the prefix: nobody has passed over it.
            if patch is None or (patch.state == "checked" and any(other.id > patch.id for other in open_patches)):
                break
            if patch.state == "open":
                open_patches.append(patch)
            elif patch.state == "skipped":
                passed_over.append(patch)
            elif not patch.trained:
                random.append(patch)
                passed_over += open_patches
                open_patches = []
        else:
            is_exhausted = not open_patches
        random_cells = {patch.cell for patch in random}
        known = {patch.cell: patch for patch in review.checked if patch.cell not in random_cells}
        in_region = [patch for patch in known.values() if region.intersects(patch.shape)]
        return cls(random, in_region, passed_over, len(_find_cells(region, review.grid)), is_exhausted)

    @property
    def supports_interval(self) -> bool:
        if self.is_exhausted and all(patch.state == "skipped" for patch in self.passed_over):
            return bool(self.random or self.known)
        return len(self.random) >= MIN_PATCHES


def draw_patches(record: SurveyRecord, count: int, seed: int | None, plot_names: Sequence[str] = ()) -> Review:
    """Return the review with `count` more patches in each named plot, or in the site if no plot is named."""
    if not 0 < count <= MAX_PATCHES:
        raise BadInput(f"A survey can have from 1 to {MAX_PATCHES:,} patches to check.")
    review = ensure_grid(record, seed)
    for region in select_regions(record, plot_names).values():
        undrawn = (cell.index for cell in iterate_cells(review, region) if cell.patch is None)
        review = add_patches(review, record.site, islice(undrawn, count))
    return review


def add_patches(review: Review, site: shapely.Geometry, cells: Iterable[int]) -> Review:
    """Append an open patch for each cell. It covers all of `site` in the cell, so that it serves every plot there."""
    assert review.grid
    outlines = [(cell, shapely.geometry.mapping(_clip_cell(review.grid, cell, site))["coordinates"]) for cell in cells]
    if len(review.patches) + len(outlines) > MAX_PATCHES:
        raise BadInput(f"A survey can have from 1 to {MAX_PATCHES:,} patches to check.")
    patches = [
        SamplePatch(id=id, cell=cell, outline=outline)
        for id, (cell, outline) in enumerate(outlines, len(review.patches) + 1)
    ]
    return review.with_fields(patches=(*review.patches, *patches))


def select_regions(record: SurveyRecord, plot_names: Sequence[str]) -> dict[str | None, shapely.Geometry]:
    """Return the imaged ground of each named plot by its name, or the whole site under the key None."""
    if isinstance(plot_names, str):
        plot_names = [plot_names]
    if not plot_names:
        return {None: record.site}
    plots = {get_name_key(plot.name): plot for plot in record.plots or ()}
    plots |= {plot.name: plot for plot in record.plots or ()}
    regions: dict[str | None, shapely.Geometry] = {}
    for name in plot_names:
        if (plot := plots.get(name) or plots.get(get_name_key(name))) is None:
            names = format_truncated_list((plot.name for plot in record.plots or ()), 10) or "none"
            raise BadInput(f"There is no plot '{name}'. The plots are: {names}.")
        if not plot.imaged_ha:
            raise BadInput(f"The plot '{plot.name}' was not imaged, so it cannot be checked.")
        regions[plot.name] = record.get_plot_region(plot.index)
    return regions


def ensure_grid(record: SurveyRecord, seed: int | None) -> Review:
    """Return the review with a sampling grid. A new grid has about `TREES_PER_PATCH` listed trees in each cell."""
    if not record.site.area:
        raise BadInput("There is no ground to draw patches from: none is imaged, or none lies in a plot.")
    if record.review.grid:
        return record.review
    width, height, scale = record.width, record.height, record.options["scale"]
    seed = secrets.randbits(48) if seed is None else seed

    def create_grid(side_px: float) -> SamplingGrid:
        side_px = min(max(side_px, _MIN_SIDE_PX / scale), _MAX_SIDE_PX / scale)
        columns, rows = (max(round(length / side_px), 1) for length in (width, height))
        return SamplingGrid(columns=columns, rows=rows, width=width, height=height, seed=seed)

    cell_count = max(len(record.site_rows), 1) / TREES_PER_PATCH
    trial = create_grid(math.sqrt(record.site.area / cell_count))
    # The site's boundary clips some cells, so they must be larger than its area alone implies.
    grid = create_grid(math.sqrt(trial.cell_size.prod() * len(_find_cells(record.site, trial)) / cell_count))
    return record.review.with_fields(grid=grid)


def iterate_cells(review: Review, region: shapely.Geometry) -> Iterator[RegionCell]:
    """Yield the cells that touch `region`, in the grid's random order."""
    if (grid := review.grid) is None or region.is_empty:
        return
    patches_by_cell = defaultdict(list)
    for patch in review.patches:
        patches_by_cell[patch.cell].append(patch)
    cells = _find_cells(region, grid)
    for cell in map(int, cells[np.argsort(_hash_cells(cells, grid.seed))]):
        if (shape := _clip_cell(grid, cell, region)).area:
            covering = [patch for patch in patches_by_cell[cell] if _covers_shape(patch, shape)]
            yield RegionCell(cell, shape, max(covering, key=lambda patch: patch.state == "checked", default=None))


def list_required_cells(review: Review, region: shapely.Geometry, sample_size: int) -> list[RegionCell]:
    """Return the cells that remain to be checked for the region's random sample to have `sample_size` patches."""
    eligible = (
        cell
        for cell in iterate_cells(review, region)
        if cell.patch is None or not (cell.patch.state == "skipped" or cell.patch.trained)
    )
    return [cell for cell in islice(eligible, sample_size) if cell.patch is None or cell.patch.state == "open"]


def list_pending_patches(record: SurveyRecord) -> list[SamplePatch]:
    """Return the open patches in sampling order, without those that a change of plots has made obsolete."""
    review, pending = record.review, {}
    if (grid := review.grid) is None:
        return []
    for patch in sorted(review.patches, key=lambda patch: patch.state == "checked"):
        if (shape := _clip_cell(grid, patch.cell, record.site)).area and _covers_shape(patch, shape):
            pending[patch.cell] = patch  # a checked patch of the same cell comes last, and replaces it
    patches = [patch for patch in pending.values() if patch.state == "open"]
    keys = _hash_cells(np.array([patch.cell for patch in patches]), grid.seed)
    return [patches[index] for index in np.argsort(keys)]


def _clip_cell(grid: SamplingGrid, cell: int, region: shapely.Geometry) -> shapely.MultiPolygon:
    shapely.prepare(region)
    box = grid.get_cell_box(cell)
    parts = shapely.get_parts(box if region.contains(box) else box.intersection(region))
    return shapely.MultiPolygon([part for part in parts if part.area > _SLIVER_PX2])


def _covers_shape(patch: SamplePatch, shape: shapely.Geometry) -> bool:
    return bool(shape.difference(patch.shape).area <= 0.01 * shape.area)


def _find_cells(region: shapely.Geometry, grid: SamplingGrid) -> np.ndarray:
    to_pixels = Affine.scale(*grid.cell_size)
    return np.flatnonzero(rasterize([region], (grid.rows, grid.columns), transform=to_pixels, all_touched=True))


def _hash_cells(cells: np.ndarray, seed: int) -> np.ndarray:
    """Return the SplitMix64 hash of each cell index. NumPy's generators may change, and a stored order must not."""
    keys = cells.astype(np.uint64) + np.uint64(seed << 32 & 2**64 - 1) + np.uint64(seed >> 32)
    keys *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    return keys ^ keys >> np.uint64(31)
