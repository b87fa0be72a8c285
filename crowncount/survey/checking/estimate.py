"""The true count and its 95% interval, from checked patches. docs/reference/estimate.md explains the method.

This is the stratified regression estimator of survey sampling. In each stratum, the model's error in a patch (the
checked count minus the model's) is regressed on the patch's area and the model's count. Both are known for all the
ground, so the fit predicts the error on the unchecked ground, which is added to the model's count. The margin is the
larger of two bounds: Student's t times the jackknife standard error, corrected for skewness, and the largest error that
could be confined to cells which the sample missed. The second covers errors that are rare, large and not yet seen.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from crowncount.survey.checking.region_counts import RegionCounts

_MIN_FIT_PATCHES = 5  # a stratum with fewer takes the slope and the variance of the whole site
_QUANTILE = 0.98  # not 0.975: errors are skewed, and Student's t then covers slightly less than its nominal level
_NORMAL_QUANTILE = 1.96
_MISS_PROBABILITY = 0.05  # that a sample contains none of the cells which `get_unsampled_fraction` allows for
_MISSED_TREE_SKEW = 1.5
_CROWDED_RATIO = 1.25  # a cell is crowded if the model counts this many times more than in any sampled patch
_SKIPPED_ERROR = 0.5  # the relative error that is allowed on ground like the skipped patches
_MIN_REFUTED_TREES = 50  # a species is estimated at 0 if checking has rejected this many of it and confirmed none
_RIDGE = 10.0  # on the slope, in squared trees, for samples in which the model's count hardly varies


@dataclass(frozen=True)
class CountInterval:
    count: int
    low: int
    high: int

    def __str__(self) -> str:
        return f"{self.count:,} trees, {self.low:,} to {self.high:,}"

    @property
    def precision_percent(self) -> float:
        """The distance from `count` to the farther limit, as a percentage of `count`."""
        return 100 * max(self.count - self.low, self.high - self.count) / max(self.count, 1)


class CountEstimate(NamedTuple):
    total: CountInterval
    species: list[CountInterval]
    patches: int  # the checked patches in the region

    @property
    def count_vector(self) -> np.ndarray:
        return np.array([interval.count for interval in (self.total, *self.species)])


@dataclass(frozen=True)
class StratumFit:
    """The regression of one stratum. Arrays are count vectors, and describe its unchecked ground."""

    counts: RegionCounts
    rates: np.ndarray  # the error per cell of area, and per tree that the model counts: [2, 1 + species]
    residual_variance: np.ndarray  # per cell of area
    variance: np.ndarray  # of the predicted count
    skew: np.ndarray  # the third moment of that prediction's error, divided by its variance
    degrees_of_freedom: float
    sample_size: float
    unchecked_cells: float
    max_trees: float  # the unchecked ground's trees, by the fit or by the sample's density, whichever gives more
    skipped_margin: np.ndarray
    crowded_margin: np.ndarray

    def predict_unchecked(self, counts: RegionCounts) -> np.ndarray:
        """Predict the count vector of the unchecked ground of `counts`, which is the stratum or a part of it."""
        is_refuted = (self.counts.patch_model.sum(axis=0) >= _MIN_REFUTED_TREES) & (self.counts.confirmed == 0)
        return np.where(is_refuted, 0, _predict_unchecked(counts, self.rates))

    def project_sample(self, sample_size: float) -> StratumFit:
        """Return the fit to expect from a larger sample, if its errors vary as much as those seen."""
        extra = min(sample_size - self.sample_size, self.unchecked_cells)
        if extra <= 0:
            return self
        remaining = 1 - extra / self.unchecked_cells
        shrinkage = remaining * max(self.sample_size, 1) / max(self.sample_size + extra, 1)
        return replace(
            self,
            variance=self.variance * shrinkage,
            skew=self.skew * shrinkage,
            sample_size=self.sample_size + extra,
            unchecked_cells=self.unchecked_cells - extra,
            max_trees=self.max_trees * remaining,
            skipped_margin=self.skipped_margin * shrinkage,
            crowded_margin=self.crowded_margin * remaining,
        )


def fit_stratum(counts: RegionCounts, site: StratumFit | None = None) -> StratumFit:
    """Fit the model's errors in the random patches of `counts`. `site` is the fit of a region that contains it."""
    areas, model, true = (
        array[counts.is_random] for array in (counts.patch_areas, counts.patch_model, counts.patch_true)
    )
    size, sampled_area = len(areas), float(areas.sum())
    predictors, errors = np.column_stack([areas, model[:, 0]]), true - model
    unchecked = np.array([counts.unchecked_area, counts.unchecked_model[0]])
    if size >= _MIN_FIT_PATCHES:
        rates, degrees_of_freedom = _solve_rates(predictors, errors, np.ones((1, size)))[0], size - 2.0
        residual_variance = ((errors - predictors @ rates) ** 2).sum(axis=0) / sampled_area * size / (size - 2)
        fit_variance = (size - 1) * (unchecked @ _solve_rates(predictors, errors, 1 - np.eye(size))).var(axis=0)
    else:
        rates = site.rates.copy() if site else np.zeros((2, len(counts.model)))
        rates[0] += (errors - predictors @ rates).sum(axis=0) / max(sampled_area, 1)
        residual_variance = site.residual_variance if site else np.zeros(len(counts.model))
        degrees_of_freedom = site.degrees_of_freedom if site else 1
        fit_variance = residual_variance * unchecked[0] ** 2 / max(sampled_area, 1)

    predicted, residuals = _predict_unchecked(counts, rates).clip(0), errors - predictors @ rates
    density = true[:, 0].sum() / max(sampled_area, 1)
    passed_over_fraction = counts.passed_over_area / max(counts.passed_over_area + sampled_area, 1e-9)
    # The fit says nothing about cells in which the model counts far more than in any sampled patch: that may be false.
    excess = 0.0
    if size >= _MIN_FIT_PATCHES:
        limit, median = _CROWDED_RATIO * model[:, 0].max(), np.median(model[:, 0])
        in_region, in_patches = (
            totals[totals > limit] - median for totals in (counts.cell_totals, counts.patch_model[:, 0])
        )
        excess = in_region.sum() - in_patches.sum()
    return StratumFit(
        counts=counts,
        rates=rates,
        residual_variance=residual_variance,
        variance=fit_variance + residual_variance * unchecked[0],
        skew=(residuals**3).sum(axis=0) / ((residuals**2).sum(axis=0) + 1e-9) * unchecked[0] / max(sampled_area, 1),
        degrees_of_freedom=degrees_of_freedom,
        sample_size=size,
        unchecked_cells=max(counts.cell_count - len(counts.patch_areas), unchecked[0]) if unchecked[0] else 0,
        max_trees=max(predicted[0], max(density, 1) * unchecked[0]),
        skipped_margin=_SKIPPED_ERROR * passed_over_fraction * predicted,
        crowded_margin=excess * counts.model / max(counts.model[0], 1) * bool(unchecked[0]),
    )


def estimate_count(strata: Sequence[StratumFit], patch_count: int) -> CountEstimate:
    """Estimate the region that consists of these disjoint strata. The species' counts add up to the total."""
    counts = sum(reconcile_counts(fit.counts, fit.predict_unchecked(fit.counts)) for fit in strata)
    down, up = _compute_margins(strata)
    confirmed, named = (
        np.sum([getattr(fit.counts, name) for fit in strata], axis=0) for name in ("confirmed", "named")
    )
    low, high = np.floor(counts - down + 1e-6).clip(confirmed), np.ceil(counts + up - 1e-6)
    # The trees that users named keep their species, but may be false as often as any other listed tree.
    true_fraction = min((low[0] - confirmed[0]) / max(sum(fit.counts.unchecked_model[0] for fit in strata), 1), 1)
    low = np.maximum(low, np.minimum(confirmed + np.floor(named * true_fraction), counts))
    rows = np.column_stack([counts, low, np.minimum(high, high[0])]).astype(int).tolist()
    total, *species = (CountInterval(*row) for row in rows)
    return CountEstimate(total, species, patch_count)


def reconcile_counts(counts: RegionCounts, predicted: np.ndarray, total: int | None = None) -> np.ndarray:
    """Return a whole-number count vector, given the `predicted` one for the unchecked ground, and optionally its total.

    A linear prediction may be negative, or lower than the number of trees that users added or named. Each species is
    raised to that number, and the rest of the total is divided in proportion to what the prediction has above it.
    """
    expected, confirmed, named = counts.patch_true.sum(axis=0) + predicted, counts.confirmed, counts.named
    total = max(round(expected[0]), round(confirmed[0])) if total is None else total
    minimums = confirmed + named * min((total - confirmed[0]) / max(named[0], 1), 1)
    return np.array([total, *apportion_total(total, expected[1:], minimums[1:])])


def apportion_total(total: int, expected: np.ndarray, minimums: np.ndarray) -> np.ndarray:
    """Return whole numbers that add up to `total`, are at least `minimums`, and otherwise follow `expected`."""
    weights = (expected - minimums).clip(0) + 1e-9 * (expected.clip(0) + 1e-3)
    exact = minimums + (total - minimums.sum()) * weights / weights.sum()
    rounded = np.floor(exact + 1e-9).astype(int)
    rounded[np.argsort(rounded - exact, kind="stable")[: total - rounded.sum()]] += 1  # the largest remainders
    return rounded


def get_unsampled_fraction(sample_size: float, unchecked_cells: float) -> float:
    """Return the largest fraction of the unchecked cells that a sample misses entirely with `_MISS_PROBABILITY`.

    This is the usual closed approximation to the hypergeometric bound. For many cells it is about 3 / `sample_size`.
    """
    if sample_size < 1 or not unchecked_cells:
        return 1
    missed_cells = (unchecked_cells + (sample_size + 1) / 2) * (1 - _MISS_PROBABILITY ** (1 / sample_size))
    return float(min(missed_cells / unchecked_cells, 1))


def _predict_unchecked(counts: RegionCounts, rates: np.ndarray) -> np.ndarray:
    if not counts.unchecked_area:
        return np.zeros(len(counts.model))
    return counts.unchecked_model + np.array([counts.unchecked_area, counts.unchecked_model[0]]) @ rates


def _compute_margins(strata: Sequence[StratumFit]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances from the estimate to its lower and upper limits, as count vectors."""
    from scipy.special import stdtrit  # SciPy is slow to import, and most surveys are not checked

    variances = np.array([fit.variance for fit in strata]) + 1e-18
    freedoms = np.array([[fit.degrees_of_freedom] for fit in strata])
    pooled_freedom = variances.sum(axis=0) ** 2 / (variances**2 / freedoms).sum(axis=0)  # Welch-Satterthwaite
    skipped = sum(fit.skipped_margin for fit in strata)
    margin = stdtrit(pooled_freedom, _QUANTILE) * np.sqrt(variances.sum(axis=0)) + skipped
    # A sample with few of the large errors underestimates both their sum and their variance. The Cornish-Fisher term
    # extends the limit on the side of those errors.
    shift = (2 * _NORMAL_QUANTILE**2 + 1) / 6 * np.average([fit.skew for fit in strata], axis=0, weights=variances)
    # Cells that the sample missed may each be wrong by an average cell's trees. The worst case is that they are all in
    # the stratum where the most could go unnoticed.
    unsampled = max(get_unsampled_fraction(fit.sample_size, fit.unchecked_cells) * fit.max_trees for fit in strata)
    # Missed trees are clustered, so a sample without a cluster gives both a low estimate and a small variance. The
    # upper limit is extended, much as on a logarithmic scale, by how many the model missed and how wide the margin is.
    model = sum(fit.counts.unchecked_model for fit in strata)
    missed = np.clip(sum(fit.predict_unchecked(fit.counts) for fit in strata) - model, 0, None)
    up = margin * (1 + _MISSED_TREE_SKEW * np.minimum(margin, missed) / np.maximum(model + missed, 1)) + shift.clip(0)
    down = np.hypot(margin - shift.clip(max=0), sum(fit.crowded_margin for fit in strata))
    return np.maximum(down, unsampled + skipped), np.maximum(up, unsampled + skipped)


def _solve_rates(predictors: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Solve one ridge regression for each row of `weights`. The result has the shape [rows, 2, 1 + species]."""
    weighted = weights[:, None, :] * predictors.T
    rates = np.linalg.solve(weighted @ predictors + np.diag([1e-9, _RIDGE]), weighted @ errors)
    totals = weights @ predictors
    residuals = weights @ errors - np.einsum("rp,rpc->rc", totals, rates)
    rates[:, 0] += residuals / totals[:, :1]  # makes the residuals sum to zero, which keeps the estimator unbiased
    return rates
