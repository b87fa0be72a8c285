"""The estimates of a record's site and plots, and the sentences that say what each is based on.

A plot has an interval once its own sample supports one. Each plot with `MIN_PATCHES` random patches is a stratum of the
site's estimate, and the other plots together form one more. Those other plots have a count without an interval: their
part of that stratum's estimate. So unless plots overlap, their counts add up to the site's.
"""

from dataclasses import replace

import numpy as np
import shapely

from crowncount.names import format_count
from crowncount.survey.checking.estimate import (
    CountEstimate,
    StratumFit,
    apportion_total,
    estimate_count,
    fit_stratum,
    reconcile_counts,
)
from crowncount.survey.checking.region_counts import SpeciesCounts
from crowncount.survey.checking.sampling import MIN_PATCHES, PatchSample, list_required_cells
from crowncount.survey.records.plot_map import PlotCount
from crowncount.survey.records.record import SurveyRecord

UNCHECKED = "This is the model's own count, unchecked."


class Estimates:
    """It keeps no reference to its record, which caches it, so that neither needs the cycle collector to be freed."""

    def __init__(self, record: SurveyRecord) -> None:
        self.site: CountEstimate | None = None
        self.strata: list[StratumFit] = []  # of the site. The last is the remainder, unless the plots leave none
        self.plots: dict[int, CountEstimate] = {}  # by plot index, for the plots that have an interval
        self.plot_fits: dict[int, StratumFit] = {}
        self.plot_patch_counts: dict[int, int] = {}  # of checked patches, for the plots that have any
        self.warnings: list[str] = []
        self.basis = UNCHECKED
        if corrected_count := _count_corrected_trees(record):
            corrected = format_count(corrected_count, "tree")
            self.basis = f"This is the model's own count with {corrected} corrected, and otherwise unchecked."
        if not (record.review.checked and record.site.area):
            return

        counter, self.sample = SpeciesCounts(record), PatchSample.from_review(record.review, record.site)
        self._fit_plots(record, counter)
        if not self.sample.supports_interval:
            self.basis += self._describe_shortfall(record)
            return
        self._fit_site(record, counter)
        assert self.site
        where = "within the plots" if record.plot_map else "on the imaged ground"
        patches = format_count(self.site.patches, "checked patch", "checked patches")
        self.basis = f"Estimated {where} from {patches}: {self.site.total} (95% interval)."
        if len(record.site_rows) < record.count:
            self.basis += f" The plots contain {len(record.site_rows):,} of the {record.count:,} trees listed."
        if self.sample.passed_over:
            patches = format_count(len(self.sample.passed_over), "patch", "patches")
            self.warnings.append(f"The interval is wider for {patches} skipped, or left unchecked among checked ones.")

    def compute_plot_counts(self, record: SurveyRecord) -> dict[int, np.ndarray]:
        """Return the estimated count vector of each plot that has one, with or without an interval, by its index."""
        vectors = {index: estimate.count_vector for index, estimate in self.plots.items()}
        others = [plot for plot in record.plots or () if plot.imaged_ha and plot.index not in vectors]
        if not (self.site and others and record.plot_map):
            return vectors
        counter, detections = SpeciesCounts(record), _group_detections(record)
        known = replace(self.sample, random=[], known=[*self.sample.random, *self.sample.known], passed_over=[])
        regions = [
            counter.count_region(record.get_plot_region(plot.index), known, detections[plot.index], plot.trees)
            for plot in others
        ]
        predictions = [self.strata[-1].predict_unchecked(counts) for counts in regions]
        totals = np.array([reconcile_counts(*pair)[0] for pair in zip(regions, predictions, strict=True)])
        if len(record.plot_pairs) == len(record.site_rows):  # no tree is in two plots
            minimums = np.array([counts.confirmed[0] for counts in regions])
            remainder = self.site.total.count - sum(int(vector[0]) for vector in vectors.values())
            totals = apportion_total(max(remainder, round(minimums.sum())), totals, minimums)
        for plot, counts, predicted, total in zip(others, regions, predictions, totals.tolist(), strict=True):
            vectors[plot.index] = reconcile_counts(counts, predicted, total)
        return vectors

    def describe_plots(self, plots: list[PlotCount]) -> str:
        if not (self.site or self.plots) or all(plot.index in self.plots for plot in plots if plot.imaged_ha):
            return ""
        others = "apply the site's correction to their own trees" if self.site else "show the trees listed"
        rule = f"A plot has an interval once {MIN_PATCHES} random patches in it are checked, or all of it."
        return f"{rule} Plots without one {others}."

    def describe_plot(self, plot: PlotCount) -> str:
        """Return the counterpart of `basis` for one plot."""
        patches = format_count(self.plot_patch_counts.get(plot.index, 0), "checked patch", "checked patches")
        requirement = f"An interval needs {MIN_PATCHES} random patches in this plot, or all of it checked"
        if not plot.imaged_ha:
            return "Not imaged."
        if plot.index in self.plots:
            return f"Estimated from {patches} in this plot: {self.plots[plot.index].total} (95% interval)."
        if self.site:
            return f"Estimated by applying the site's correction to this plot. {requirement}, and it has {patches}."
        if plot.index in self.plot_patch_counts:
            return f"This is the count of the trees listed. {requirement}, and it has {patches}."
        return "This is the count of the trees listed, unchecked." if self.basis != UNCHECKED else UNCHECKED

    def _fit_plots(self, record: SurveyRecord, counter: SpeciesCounts) -> None:
        if not (record.plot_map and record.review.grid):
            return
        shapes = np.array([patch.shape for patch in (*self.sample.random, *self.sample.known)], object)
        patch_rows, plot_indexes = shapely.STRtree(record.plot_map.outlines).query(shapes, "intersects")
        overlaps = shapely.area(shapely.intersection(shapes[patch_rows], record.plot_map.outlines[plot_indexes]))
        patch_counts = np.bincount(plot_indexes[overlaps > 1])  # a patch that only borders a plot is not in it
        self.plot_patch_counts = {index: count for index, count in enumerate(patch_counts.tolist()) if count}
        detections, cell_px = _group_detections(record), record.review.grid.cell_size.prod()
        for plot in record.plots or ():
            if not (patch_count := self.plot_patch_counts.get(plot.index)):
                continue
            region = record.get_plot_region(plot.index)
            if patch_count < min(MIN_PATCHES, region.area / cell_px / 2):  # spares most plots the work below
                continue
            if (sample := PatchSample.from_review(record.review, region)).supports_interval:
                fit = fit_stratum(counter.count_region(region, sample, detections[plot.index], plot.trees))
                self.plot_fits[plot.index], self.plots[plot.index] = fit, estimate_count([fit], patch_count)

    def _fit_site(self, record: SurveyRecord, counter: SpeciesCounts) -> None:
        region, listed, detections = record.site, record.site_rows, np.arange(len(record.detections))
        if record.plot_map:
            detections = np.flatnonzero(np.bincount(record.plot_map.pairs[:, 1]))
        self.site_fit = fit_stratum(counter.count_region(region, self.sample, detections, listed))
        for plot in record.plots or ():
            # A small plot that happens to lie wholly in sampled cells is no stratum: removing all such plots would
            # leave the remainder without a sample.
            if not ((fit := self.plot_fits.get(plot.index)) and fit.sample_size >= MIN_PATCHES and record.plot_map):
                continue
            plot_region = record.get_plot_region(plot.index)
            if plot_region.difference(region).area < 1e-3 * plot_region.area:  # it overlaps no earlier stratum
                self.strata.append(fit)
                pairs = record.plot_map.pairs
                region, listed = region.difference(plot_region), np.setdiff1d(listed, plot.trees, assume_unique=True)
                detections = np.setdiff1d(detections, pairs[pairs[:, 0] == plot.index, 1], assume_unique=True)
        if not self.strata:
            self.strata.append(self.site_fit)
        elif region.area > 1e-5 * record.site.area:
            sample = PatchSample.from_review(record.review, region)
            self.strata.append(fit_stratum(counter.count_region(region, sample, detections, listed), self.site_fit))
        self.site = estimate_count(self.strata, len(self.site_fit.counts.patch_areas))

    def _describe_shortfall(self, record: SurveyRecord) -> str:
        cells = list_required_cells(record.review, record.site, MIN_PATCHES)
        subject = "An estimate for all the plots together" if self.plots else "An estimate"
        text = f" {subject} needs {format_count(len(cells) or 1, 'more checked patch', 'more checked patches')}"
        if undrawn_count := sum(cell.patch is None for cell in cells):
            text += f" ({undrawn_count:,} still to be drawn)"
        if trained_count := sum(patch.trained for patch in self.sample.known):
            trained = format_count(trained_count, "checked patch", "checked patches")
            text += f". The model was trained on {trained}, which stay as checked but are no longer a sample"
        elif self.sample.known:
            text += ", because those checked so far are not a random sample of all this ground"
        if self.plots:
            text += f". Plots with an estimate of their own: {len(self.plots):,} of {len(record.plots or ()):,}"
        return text + "."


def _count_corrected_trees(record: SurveyRecord) -> int:
    """Count the edited trees outside training patches, whose edits only carry a check over from another model."""
    review = record.review
    if not review.edits:
        return 0
    ids, trained = review.edit_state.table["id"], [patch for patch in review.checked if patch.trained]
    if trained:
        for trees in (record.detections, record.listed):
            ids = np.setdiff1d(ids, trees.ids[np.concatenate(review.find_points_in_patches(trained, trees.centres))])
    return len(ids)


def _group_detections(record: SurveyRecord) -> dict[int, np.ndarray]:
    """Return the rows of the model's detections in each plot, by plot index."""
    assert record.plot_map
    return {plot.index: plot.trees for plot in record.plot_map.group_by_plot(record.plot_map.pairs, imaged_only=True)}
