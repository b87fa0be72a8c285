"""Computes every figure of an evaluation from detections and labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from crowncount.errors import BadInput
from crowncount.names import format_truncated_list
from crowncount.training.dataset.samples import Sample, count_crowns
from crowncount.training.evaluation.bootstrap import (
    ScoreEstimate,
    average_seeds,
    sample_seed_noise,
    sample_weights,
    summarise_draws,
)
from crowncount.training.evaluation.matching import IOUS, Prediction, count_confusions, match_detections
from crowncount.training.evaluation.metrics import compute_count_scores, compute_detection_scores, compute_f1_curves

# One image gives the same score in every draw, and so a misleading interval of zero width.
MIN_IMAGES_TO_RESAMPLE = 2
MIN_RELIABLE_IMAGES = 20
MIN_IMAGES_PER_SPECIES = 5

Estimates = dict[str, ScoreEstimate]
_Draws = dict[tuple[str, str], np.ndarray]  # by stand and score


@dataclass(frozen=True)
class Run:
    """One model's detections in every image."""

    name: str
    confidence: float
    served: Sequence[Prediction]  # from `confidence` up
    candidates: Sequence[Prediction]  # down to a confidence near 0, for AP and the curves
    settings: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class SpeciesBreakdown:
    overall: Estimates
    species: dict[str, Estimates]


@dataclass(frozen=True)
class ModelScores:
    """The scores of one model, or the mean of a set of seeds."""

    models: list[dict[str, object]]
    scores: dict[str, SpeciesBreakdown]  # `all` has every score; `sparse` and `dense` have the counts
    confusion: np.ndarray
    pr_curves: np.ndarray
    f1_curves: np.ndarray


@dataclass(frozen=True)
class SiteScores:
    name: str
    images: int
    scores: dict[str, Estimates]  # class-agnostic, for `model` and, in a comparison, `against` and `difference`
    misnamed: dict[str, float | None]  # the fraction of each model's trees with a species that is absent from the site


@dataclass(frozen=True)
class Evaluation:
    classes: list[str]
    images: dict[str, int]  # by stand
    dense_from: int
    draws: int
    model: ModelScores
    against: ModelScores | None
    difference: dict[str, SpeciesBreakdown] | None  # `model` minus `against`
    warnings: list[str]
    sites: list[SiteScores] = field(default_factory=list)


def score(
    samples: Sequence[Sample],
    classes: Sequence[str],
    runs: Sequence[Run],
    against: Sequence[Run] = (),
    *,
    dense_from: int | None = None,
    draws: int = 1000,
    seed: int = 0,
) -> Evaluation:
    """Score `runs` (one model, or one per seed), and compare them with `against` on the same draws of images."""
    labelled = count_crowns(samples, len(classes))
    crowns = labelled.sum(axis=1)
    if not runs or not samples:
        raise BadInput("An evaluation needs at least one model and one image.")
    if dense_from is None:
        dense_from = int(np.median(crowns)) + 1
    stands = {"all": crowns >= 0, "sparse": crowns < dense_from, "dense": crowns >= dense_from}
    draws = draws if len(samples) >= MIN_IMAGES_TO_RESAMPLE else 0
    rng = np.random.default_rng(seed)
    weights = sample_weights(len(samples), draws, rng)

    def score_runs(seeds: Sequence[Run]) -> tuple[ModelScores, _Draws]:
        run_draws: list[_Draws] = []
        matrices, pr, f1 = [], [], []
        for run in seeds:
            served = match_detections(samples, run.served, classes, IOUS[:1])
            matches = match_detections(samples, run.candidates, classes)
            scores = compute_detection_scores(served, matches, labelled, weights)
            run_draws.append({("all", name): values for name, values in scores.items()})
            for stand, mask in stands.items():
                scores = compute_count_scores(served, labelled, np.where(mask, weights, 0))
                run_draws[-1] |= {(stand, name): values for name, values in scores.items()}
            matrices.append(count_confusions(samples, run.served, classes))
            pr.append(matches.precision[0])
            f1.append(compute_f1_curves(matches, labelled))
        seed_noise = sample_seed_noise(len(seeds), draws, rng)
        mean_draws = {key: average_seeds([scores[key] for scores in run_draws], seed_noise) for key in run_draws[0]}
        models = [
            {"name": run.name, "confidence": run.confidence, **run.settings}
            | {"ap50": summarise_draws(scores["all", "ap50"][:, -1]).value}
            for run, scores in zip(seeds, run_draws, strict=True)
        ]
        means = (np.mean(arrays, axis=0) for arrays in (matrices, pr, f1))
        return ModelScores(models, _summarise_scores(mean_draws, classes), *means), mean_draws

    model, primary = score_runs(runs)
    baseline = difference = None
    if against:
        baseline, reference = score_runs(against)
        difference = _summarise_scores({key: primary[key] - reference[key] for key in primary}, classes, with_p=True)
    warnings = []
    if len(samples) < MIN_RELIABLE_IMAGES:
        warnings.append(f"With so few images ({len(samples)}), the scores are less certain than any interval shows.")
    elif rare := [
        name
        for name, image_count in zip(classes, (labelled > 0).sum(axis=0), strict=True)
        if 0 < image_count < MIN_IMAGES_PER_SPECIES
    ]:
        names = format_truncated_list(rare, 10)
        warnings.append(f"Fewer than {MIN_IMAGES_PER_SPECIES} images hold {names}: those intervals are unreliable.")
    images = {stand: int(mask.sum()) for stand, mask in stands.items()}
    return Evaluation(list(classes), images, dense_from, draws, model, baseline, difference, warnings)


def _summarise_scores(
    mean_draws: _Draws, classes: Sequence[str], *, with_p: bool = False
) -> dict[str, SpeciesBreakdown]:
    summary: dict[str, SpeciesBreakdown] = {}
    for (stand, name), scores in mean_draws.items():
        breakdown = summary.setdefault(stand, SpeciesBreakdown({}, {species: {} for species in classes}))
        for estimates, column in zip([*breakdown.species.values(), breakdown.overall], scores.T, strict=True):
            estimates[name] = summarise_draws(column, with_p=with_p)
    return summary
