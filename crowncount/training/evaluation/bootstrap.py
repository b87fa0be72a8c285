"""Percentile intervals and paired tests. In every array, row 0 is the observed value and the rest are draws."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crowncount.training.evaluation.metrics import divide_or_nan


@dataclass(frozen=True)
class ScoreEstimate:
    """A score and its 95% interval; None where it is undefined. A difference also has a two-sided p-value."""

    value: float | None
    low: float | None = None
    high: float | None = None
    p: float | None = None


def sample_weights(count: int, draws: int, rng: np.random.Generator) -> np.ndarray:
    """Return how many times each of `count` items is picked in each draw with replacement."""
    return np.vstack([np.ones(count), rng.multinomial(count, np.full(count, 1 / count), size=draws)])


def average_seeds(scores: Sequence[np.ndarray], seed_noise: np.ndarray) -> np.ndarray:
    """Average several models' scores, and shift each draw by `seed_noise` times the standard error of the seeds."""
    stacked = np.stack(scores)
    seed_count = np.isfinite(stacked).sum(axis=0)
    mean = divide_or_nan(np.nansum(stacked, axis=0), seed_count)
    variance = np.nansum((stacked[:, 0] - mean[0]) ** 2, axis=0) / np.maximum(seed_count[0] * (seed_count[0] - 1), 1)
    return mean + seed_noise[:, None] * np.sqrt(variance)


def sample_seed_noise(seed_count: int, draws: int, rng: np.random.Generator) -> np.ndarray:
    """Sample Student's t for each draw. Resampling so few seeds would give several times too many false positives."""
    return np.concatenate(([0.0], rng.standard_t(seed_count - 1, draws) if seed_count > 1 else np.zeros(draws)))


def summarise_draws(scores: np.ndarray, *, with_p: bool = False) -> ScoreEstimate:
    """Return one score's value and 95% interval and, if `with_p`, the two-sided p-value against 0."""
    if np.isnan(scores[0]):
        return ScoreEstimate(None)
    draws = scores[1:][np.isfinite(scores[1:])]
    if not len(draws):
        return ScoreEstimate(float(scores[0]))
    low, high = np.percentile(draws, [2.5, 97.5]).tolist()
    # The observation counts as one draw, so that p is never 0.
    p = min(1.0, 2 * (min(int((draws <= 0).sum()), int((draws >= 0).sum())) + 1) / (len(draws) + 1))
    return ScoreEstimate(float(scores[0]), low, high, p if with_p else None)
