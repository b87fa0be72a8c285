"""Scores each site separately, because a mean over all images hides a site where a model fails."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from crowncount.errors import BadInput
from crowncount.names import get_name_key
from crowncount.training.dataset.samples import Sample
from crowncount.training.evaluation.matching import Prediction
from crowncount.training.evaluation.scoring import Estimates, Run, SiteScores, score

GENERIC_CLASS = "tree"  # it names no species, so it never counts as misnamed
OTHER_IMAGES = "other images"


def assign_sites(samples: Sequence[Sample], rules: Iterable[str], default_sites: Sequence[str]) -> list[str]:
    """Return each image's site: from the first `PATTERN=SITE` rule that matches its name, or `default_sites`."""
    assigned: dict[int, str] = {}
    for rule in rules:
        pattern, _, site = rule.rpartition("=")
        if not pattern or not site.strip():
            raise BadInput(f"Cannot read the `site` rule {rule!r}: write PATTERN=SITE, as in 'B03_*=north'.")
        matched = [
            i for i, sample in enumerate(samples) if fnmatchcase(get_name_key(sample.image.name), get_name_key(pattern))
        ]
        if not matched:
            raise BadInput(f"The `site` rule {rule!r} matches no image of this split.")
        for index in matched:
            assigned.setdefault(index, site.strip())
    return [assigned.get(index, site) for index, site in enumerate(default_sites)]


def score_sites(
    samples: Sequence[Sample],
    sites: Sequence[str],
    classes: Sequence[str],
    sides: Mapping[str, Sequence[Run]],
    draws: int,
    seed: int,
) -> list[SiteScores]:
    """Score the runs of `model` and `against` at each site, class-agnostic, with the misnamed fraction separate."""
    site_scores = []
    for name in dict.fromkeys(sites):
        indices = [index for index, site in enumerate(sites) if site == name]
        site_samples = [samples[index] for index in indices]
        agnostic_samples = [replace(sample, labels=np.zeros_like(sample.labels)) for sample in site_samples]
        model, against = ([_drop_labels(run, indices) for run in sides[side]] for side in ("model", "against"))
        result = score(agnostic_samples, [name], model, against, draws=draws, seed=seed)
        estimates: dict[str, Estimates] = {"model": result.model.scores["all"].overall}
        if result.against and result.difference:
            estimates["against"] = result.against.scores["all"].overall
            estimates["difference"] = result.difference["all"].overall
        misnamed = {
            side: _measure_misnamed(runs, indices, site_samples, classes) for side, runs in sides.items() if runs
        }
        site_scores.append(SiteScores(name, len(indices), estimates, misnamed))
    return site_scores


def _drop_labels(run: Run, indices: Sequence[int]) -> Run:
    def select_predictions(predictions: Sequence[Prediction]) -> list[Prediction]:
        return [predictions[index]._replace(labels=np.zeros_like(predictions[index].labels)) for index in indices]

    return replace(run, served=select_predictions(run.served), candidates=select_predictions(run.candidates))


def _measure_misnamed(
    runs: Sequence[Run], indices: Sequence[int], samples: Sequence[Sample], classes: Sequence[str]
) -> float | None:
    """Return the fraction of the counted trees whose species has no label at the site."""
    labels = np.concatenate([run.served[index].labels for run in runs for index in indices])
    if len(classes) == 1 or not len(labels):
        return None
    allowed = [label for label, name in enumerate(classes) if get_name_key(name) == GENERIC_CLASS]
    allowed += np.concatenate([sample.labels for sample in samples]).tolist()
    return float(np.isin(labels, allowed, invert=True).mean())
