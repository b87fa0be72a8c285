"""Planning checks: how many more patches a target precision needs, and in which plots.

The variance of the current sample is extrapolated to larger samples, and the smallest size whose interval meets the
target is found by bisection. The patches are the next cells in the sampling order, so the plan names exactly those that
would be drawn. Until there is an estimate the variance is unknown, and the plan gives a lower bound.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import shapely

from crowncount.errors import BadInput
from crowncount.names import format_count, format_truncated_list
from crowncount.survey.checking.estimate import StratumFit, estimate_count, get_unsampled_fraction
from crowncount.survey.checking.estimates import Estimates
from crowncount.survey.checking.sampling import (
    MAX_PATCHES,
    MIN_PATCHES,
    PatchSample,
    list_required_cells,
    select_regions,
)
from crowncount.survey.records.record import SurveyRecord
from crowncount.survey.records.review import Review

MIN_PRECISION_PERCENT, MAX_PRECISION_PERCENT = 0.5, 100


@dataclass(frozen=True)
class CheckPlan:
    """The patches that remain to be checked to reach a target."""

    patch_count: int
    undrawn_count: int  # how many of them have not been drawn yet
    by_plot: dict[str, int]  # `patch_count` by plot name; empty without plots
    is_lower_bound: bool  # whether more may be needed, because no estimate shows the variance yet
    message: str
    undrawn_cells: list[int] = field(repr=False)


def plan_checks(
    record: SurveyRecord,
    estimates: Estimates,
    review: Review,
    precision_percent: float | None,
    plot_names: Sequence[str],
) -> CheckPlan:
    """Plan for each named plot, or else for the site. Without `precision_percent`, the target is to have an interval.

    `review` is the record's own, with a grid.
    """
    if precision_percent is not None and not MIN_PRECISION_PERCENT <= precision_percent <= MAX_PRECISION_PERCENT:
        limits = f"{MIN_PRECISION_PERCENT:g} to {MAX_PRECISION_PERCENT:g}"
        raise BadInput(f"`precision_percent` must be from {limits}. For a count within 5%, give 5.")
    plot_fits = {plot.name: [fit] for plot in record.plots or () if (fit := estimates.plot_fits.get(plot.index))}
    cells, owners, is_lower_bound, is_met = {}, {}, False, True
    for name, region in select_regions(record, plot_names).items():
        strata = estimates.strata if name is None else plot_fits.get(name, [])
        if strata and _meets_precision(strata, precision_percent):
            continue
        is_met, is_lower_bound = False, is_lower_bound or (not strata and precision_percent is not None)
        sample = PatchSample.from_review(review, region)
        sample_size = find_sample_size(len(sample.random), sample.cell_count, strata, precision_percent)
        for cell in list_required_cells(review, region, sample_size):
            cells[cell.index], owners[cell.index] = cell, name or _find_plot_name(record, cell.shape)
    undrawn_cells = [index for index, cell in cells.items() if cell.patch is None]
    by_plot = dict(Counter(name for name in owners.values() if name).most_common())
    if not plot_names and record.review.grid is None:  # the order is not fixed until the first patches are drawn
        by_plot = {}

    target = "a 95% interval" if precision_percent is None else f"a count within {precision_percent:g}%"
    target += f" in {format_truncated_list(plot_names)}" if plot_names else ""
    if is_met:
        message = f"No more patches are needed for {target}."
    elif not cells:
        message = f"No patch is left to draw for {target}. Only checking the skipped patches can narrow the interval."
    elif len(review.patches) + len(undrawn_cells) > MAX_PATCHES:
        message = f"For {target}, more patches are needed than the {MAX_PATCHES:,} that a survey can have."
    else:
        qualifier = "" if precision_percent is None else "at least " if is_lower_bound else "about "
        message = f"For {target}, check {qualifier}{format_count(len(cells), 'more patch', 'more patches')}"
        if len(by_plot) > 1:
            message += f": {format_truncated_list((f'{count} in {name}' for name, count in by_plot.items()), 10)}"
        message += "."
        if len(undrawn_cells) < len(cells):
            message += (
                f" Of these, {len(cells) - len(undrawn_cells):,} are drawn." if undrawn_cells else " All are drawn."
            )
    return CheckPlan(len(cells), len(undrawn_cells), by_plot, is_lower_bound, message, undrawn_cells)


def _meets_precision(strata: Sequence[StratumFit], precision_percent: float | None) -> bool:
    return precision_percent is None or estimate_count(strata, 0).total.precision_percent <= precision_percent


def find_sample_size(
    current_size: int, cell_count: int, strata: Sequence[StratumFit], precision_percent: float | None
) -> int:
    """Return the smallest size of the region's random sample that is expected to meet the precision."""

    def is_sufficient(size: int) -> bool:
        fraction = size / cell_count
        if strata:
            projected = [fit.project_sample(fraction * fit.counts.cell_count) for fit in strata]
            return _meets_precision(projected, precision_percent)
        unsampled_percent = 100 * get_unsampled_fraction(size, cell_count - size) * (1 - fraction)
        return precision_percent is None or unsampled_percent <= precision_percent

    sizes = range(max(current_size + 1, MIN_PATCHES), min(cell_count, MAX_PATCHES + 1))
    return sizes.start + bisect_left(sizes, True, key=is_sufficient)


def _find_plot_name(record: SurveyRecord, shape: shapely.Geometry) -> str | None:
    if record.plot_map is None:
        return None
    pairs = record.plot_map.assign_points(shapely.get_coordinates(shape.point_on_surface()))
    return record.plot_map.plots.names[pairs[0, 0]] if len(pairs) else None
