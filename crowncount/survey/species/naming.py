"""Names the species of a result's trees, from the examples in its edit log or with a saved classifier."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from crowncount.engines.backbone.runner import Backbone
from crowncount.errors import BadInput
from crowncount.files import replace_atomically
from crowncount.survey.imagery.source import ImageSource
from crowncount.survey.inventory.result import Result
from crowncount.survey.options import SurveySettings
from crowncount.survey.records.predictions import SpeciesPredictions
from crowncount.survey.species.classifier import Classifier, fit_classifier
from crowncount.survey.species.features import compute_features
from crowncount.survey.surveyed_image import open_surveyed_image

_MAX_POPULATION = 20_000  # crowns, which is ample for the features' means and standard deviations
_CACHED_SURVEY_COUNT = 8


def find_examples(result: Result) -> np.ndarray:
    """Return the rows of the listed trees that are examples, or raise BadInput if there is none."""
    rows = np.flatnonzero(_mask_examples(result))
    if not len(rows):
        raise BadInput(
            "The survey has no examples to learn from. Change the species of about 5 to 20 detected trees of each "
            "species, or set `classifier`."
        )
    return rows


def count_examples(result: Result) -> dict[str, int]:
    counts = result.count_by_species(result.labels[_mask_examples(result)])
    return {species: count for species, count in counts.items() if count}


def find_least_certain(result: Result, count: int) -> np.ndarray:
    """Return the rows of up to `count` trees that a classifier named, by ascending probability."""
    if result.species_probabilities is None:
        return np.empty(0, np.intp)
    rows = np.flatnonzero(~result.named_by_user)
    return rows[np.argsort(result.species_probabilities[rows], kind="stable")[:count]]


def predict_species(result: Result, features: np.ndarray, classifier: Classifier | None = None) -> Result:
    """Name the detections from their `features`. Without a `classifier`, one is fitted to the result's examples."""
    example_count = 0
    if classifier is None:
        rows = find_examples(result)
        population = result.ids[result.ids <= len(features)] - 1
        population = population[:: len(population) // _MAX_POPULATION + 1]
        species = [result.classes[label] for label in result.labels[rows]]
        classifier = fit_classifier(features[result.ids[rows] - 1], species, features[population])
        example_count = len(rows)
    labels, probabilities = classifier.predict_species(features, result.counted)
    content = classifier.to_bytes().decode()
    return result.with_predictions(
        SpeciesPredictions(tuple(classifier.species), labels, probabilities, example_count, content)
    )


def apply_classifier(classifier: Classifier, backbone: Backbone, result: Result, source: ImageSource) -> Result:
    return predict_species(result, compute_features(source, result.detections.boxes, backbone), classifier)


def load_features(
    result: Result, files: Sequence[Path], settings: SurveySettings, progress: Callable[[int, int], None] | None = None
) -> np.ndarray:
    """Return the features of the result's detections. Those of recent surveys are cached in the data directory."""
    path = settings.data_dir / "features" / f"{_compute_cache_key(result, files)}.npy"
    with suppress(OSError, ValueError, EOFError):  # A missing or damaged cache file is computed again.
        return np.load(path, allow_pickle=False)
    with closing(open_surveyed_image(result, files, settings)) as source, closing(Backbone(settings)) as backbone:
        features = compute_features(source, result.detections.boxes, backbone, progress)
    with suppress(OSError):  # A full disk loses only the cache.
        with replace_atomically(path) as draft:
            np.save(draft, features)
        for old_path in sorted(path.parent.glob("*.npy"), key=lambda file: -file.stat().st_mtime)[
            _CACHED_SURVEY_COUNT:
        ]:
            old_path.unlink()
    return features


def _mask_examples(result: Result) -> np.ndarray:
    """Mask the trees that a person named. A tree that was added as a point has no box to crop, and is excluded."""
    return result.named_by_user & (result.ids <= len(result.detections))


def _compute_cache_key(result: Result, files: Sequence[Path]) -> str:
    digest = hashlib.sha256(result.detections.boxes.tobytes())
    digest.update(repr(result.options.get("bands")).encode())
    for file in files:
        try:
            status = file.stat()
        except OSError as error:
            raise BadInput(f"Cannot read {file}: {error.strerror}.") from error
        digest.update(repr((file.resolve(), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()
