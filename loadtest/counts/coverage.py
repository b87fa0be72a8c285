"""`python -m loadtest.counts.coverage SITES`: measure how often the 95% interval contains the true count.

Every cell of a site is checked once against its labels. Each trial then estimates the count from a random sample of the
cells. The last column follows the plan for a target precision, and reports how many patches that took.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from crowncount import Detector
from crowncount.survey.checking.estimate import StratumFit, estimate_count, fit_stratum
from crowncount.survey.checking.planning import find_sample_size
from crowncount.survey.checking.region_counts import RegionCounts
from crowncount.survey.checking.sampling import MAX_PATCHES, MIN_PATCHES
from crowncount.survey.inventory.result import Result
from loadtest.counts import sites
from loadtest.counts.checker import check_open_patches

SAMPLE_SIZES = 20, 40, 80
TARGET_PERCENT = 5


def check_all_cells(result: Result, site: sites.LabelledSite) -> RegionCounts:
    checked = check_open_patches(result.with_patches(MAX_PATCHES, seed=0), site.points, site.species)
    if not checked.estimates.sample.is_exhausted:
        raise SystemExit(f"{site.image} has over {MAX_PATCHES} cells, so it cannot be checked completely.")
    counts = checked.estimates.site_fit.counts
    return replace(counts, cell_count=len(counts.patch_areas))


def fit_sample(census: RegionCounts, cells: np.ndarray) -> StratumFit:
    columns = "patch_areas", "patch_model", "patch_true", "is_random"
    return fit_stratum(replace(census, **{name: getattr(census, name)[cells] for name in columns}))


def measure_coverage(census: RegionCounts, sample_size: int, trial_count: int) -> tuple[float, float]:
    """Return the fraction of intervals that contain the true count, and their median half-width relative to it."""
    rng, truth = np.random.default_rng(0), census.patch_true[:, 0].sum()
    samples = (rng.choice(census.cell_count, sample_size, replace=False) for _ in range(trial_count))
    intervals = [estimate_count([fit_sample(census, cells)], sample_size).total for cells in samples]
    low, high = np.array([(interval.low, interval.high) for interval in intervals]).T
    return float(np.mean((low <= truth) & (truth <= high))), float(np.median(high - low) / 2 / truth)


def follow_plans(census: RegionCounts, trial_count: int) -> tuple[float, float, float]:
    """Check what each plan asks for until the target is met.

    Return the coverage of the final intervals, and the median sample sizes that were first planned and finally used.
    """
    rng, truth, trials = np.random.default_rng(0), census.patch_true[:, 0].sum(), []
    for _ in range(trial_count):
        order, sizes = rng.permutation(census.cell_count), [MIN_PATCHES]
        fit = fit_sample(census, order[:MIN_PATCHES])
        while (interval := estimate_count([fit], sizes[-1]).total).precision_percent > TARGET_PERCENT:
            sizes.append(find_sample_size(sizes[-1], census.cell_count, [fit], TARGET_PERCENT))
            fit = fit_sample(census, order[: sizes[-1]])
        trials.append((interval.low <= truth <= interval.high, sizes[min(len(sizes) - 1, 1)], sizes[-1]))
    is_covered, planned_sizes, final_sizes = np.transpose(trials)
    return float(is_covered.mean()), float(np.median(planned_sizes)), float(np.median(final_sizes))


def simulate_rare_errors(bad_fraction: float, error: int, cell_count: int = 400) -> RegionCounts:
    """Simulate a site of 15 trees a cell, where the model is exact but for `error` trees in a fraction of the cells."""
    model = np.random.default_rng(1).poisson(15, cell_count).astype(float)
    true = (model + error * (np.arange(cell_count) < bad_fraction * cell_count)).clip(0)
    patch_model, patch_true = np.column_stack([model, model]), np.column_stack([true, true])
    areas, is_random, none = np.ones(cell_count), np.ones(cell_count, bool), np.zeros(2)
    return RegionCounts(
        cell_count, cell_count, patch_model.sum(axis=0), model, areas, patch_model, patch_true, is_random, 0, none, none
    )


def raise_threshold_to_half(result: Result, site: sites.LabelledSite) -> Result:
    """Return the result at the threshold that counts half of the true trees."""
    confidences = result.confidences[result.site_rows]
    return result.with_confidence(float(confidences[min(len(site.points) // 2, len(confidences) - 1)]))


def build_censuses(directory: Path, larch: str, forest: str, model: Path | None) -> Iterator[tuple[str, RegionCounts]]:
    with Detector(model) as detector, tempfile.TemporaryDirectory() as scratch:
        for name, site in {
            "Plantation": sites.load_plantation(directory / "plantation"),
            "Larch": sites.build_mosaic(directory / "larch", larch.split(","), Path(scratch, "larch.tif")),
            "Forest": sites.build_mosaic(directory / "neon", forest.split(","), Path(scratch, "forest.tif")),
        }.items():
            result = detector.detect(site.image, plots=site.plots)
            yield name, check_all_cells(result, site)
            yield name, check_all_cells(raise_threshold_to_half(result, site), site)
    for bad_fraction, error in ((0.1, 15), (0.1, -15), (0.05, 15), (0.1, 30)):
        yield f"Simulated: {error:+} in {bad_fraction:.0%} of cells", simulate_rare_errors(bad_fraction, error)


def main(
    directory: Annotated[Path, typer.Argument(help="Contains plantation/, and the datasets larch/ and neon/.")],
    larch: str = "B03",
    forest: str = "BONA,CLBJ,DSNY,JERC",
    model: Path | None = None,
    draws: int = 1000,
) -> None:
    sizes = " | ".join(f"{size} patches" for size in SAMPLE_SIZES)
    print(f"| Site | Trees | Model's count | {sizes} | Within {TARGET_PERCENT}%: coverage, planned, used |")
    print("|---" * (len(SAMPLE_SIZES) + 4) + "|")
    for name, census in build_censuses(directory, larch, forest, model):
        cells = [
            "{:.1%}, ±{:.0%}".format(*measure_coverage(census, size, draws)) if size < census.cell_count else ""
            for size in SAMPLE_SIZES
        ]
        cells.append("{:.1%}, {:.0f}, {:.0f}".format(*follow_plans(census, draws // 5)))
        print(f"| {name} | {census.patch_true[:, 0].sum():,.0f} | {census.model[0]:,.0f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    typer.run(main)
