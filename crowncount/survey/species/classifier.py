"""A linear species classifier that is fitted to a few example crowns, and its file format.

The features are standardised over the survey, and scaled so that the 9 colour statistics are not outweighed by the 768
values of the embedding. Ridge regression maps them to one score for each species, with every species weighted equally
however many examples it has. A softmax turns the scores into probabilities. Its temperature is the one that best
predicts each example from the others (leave-one-out), so examples that are hard to separate give low probabilities.

Ridge regression assigns every crown to some species, so a novelty test follows. Each species has a prototype, the mean
of its examples. A crown is familiar if both its direction and its distance from some prototype are within a margin of
the leave-one-out values of that prototype's own examples. Other crowns are given no species.

A general classifier, which is trained on many sites, has no prototypes. It instead estimates the proportions of its
species in each survey by expectation-maximisation, and uses them as prior probabilities. A doubtful crown among
thousands of palms is then a palm, and a doubtful crown in a forest is not.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field, ValidationError, model_validator

from crowncount.engines.backbone.graph import EMBEDDING_SIZE
from crowncount.errors import BadInput
from crowncount.files import write_atomically
from crowncount.survey.records.edits import Species
from crowncount.survey.records.predictions import UNCLASSIFIED
from crowncount.survey.records.record import SurveyRecord
from crowncount.survey.species.features import COLOUR_SIZE, FEATURE_SIZE

BUNDLED_CLASSIFIER = Path(__file__).with_name("bundled.json")
MAX_CLASSIFIER_BYTES = 16 << 20
_COLOUR_WEIGHT = 0.7  # relative to the embedding
_RIDGE_PENALTY = 0.5
_INVERSE_TEMPERATURES = np.arange(1, 10.5, 0.5)
_SIMILARITY_MARGIN = 0.4  # of the cosine
_TYPICAL_SIMILARITY, _TYPICAL_DISTANCE = 0.6, 1.1  # of a crown to its species' prototype
_MIN_DISTINCT_SIMILARITY = 0.2  # Below this, a species is most of the survey, and has no direction from its mean.
_LOG_DISTANCE_MARGIN = 0.42
_FAMILIARITY_SOFTNESS = 0.1
_PRIOR_PSEUDOCOUNT = 1
_PRIOR_ITERATIONS = 30
_CHUNK_ROWS = 8192

_Vector = Annotated[list[float], Field(min_length=FEATURE_SIZE, max_length=FEATURE_SIZE)]


class _ClassifierOutput(NamedTuple):
    labels: np.ndarray  # indexes into the classifier's species, or UNCLASSIFIED
    probabilities: np.ndarray  # of that label


class Prototype(BaseModel, frozen=True, allow_inf_nan=False):
    centre: _Vector
    min_similarity: float
    max_distance: Annotated[float, Field(gt=0)]


class Classifier(BaseModel, frozen=True, allow_inf_nan=False):
    """Names species from the features of crowns. It is saved as a JSON file of these fields."""

    format: Literal["crowncount-classifier"]
    version: Literal[1]
    species: Annotated[list[Species], Field(min_length=1, max_length=250)]
    feature_means: _Vector = Field(repr=False)
    feature_scales: _Vector = Field(repr=False)
    weights: list[_Vector] = Field(repr=False)
    biases: list[float] = Field(repr=False)
    prototypes: list[Prototype] = Field(repr=False)  # empty in a general classifier

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not len(self.species) == len(self.weights) == len(self.biases):
            raise ValueError("`weights` and `biases` must have one entry for each species")
        return self

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a classifier file. The string "bundled" names the classifier for `palm`, `banana` and `tree`."""
        path = BUNDLED_CLASSIFIER if path == "bundled" else Path(path)
        try:
            with path.open("rb") as file:
                return cls.from_bytes(file.read(MAX_CLASSIFIER_BYTES), path.name)
        except OSError as error:
            raise BadInput(f"Cannot read the classifier {path}: {error.strerror}.") from error

    @classmethod
    def from_bytes(cls, content: bytes, file_name: str = "The file") -> Self:
        try:
            return cls.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            raise BadInput(
                f"{file_name} is not a classifier that this release of crowncount can read. "
                "Use a file that `crowncount classify --save-classifier` wrote, or that the console downloaded."
            ) from error

    @classmethod
    def from_result(cls, result: SurveyRecord) -> Self:
        """Return the classifier that named the species of `result`."""
        if result.predictions is None:
            raise BadInput("No classifier has named this survey's species.")
        return cls.from_bytes(result.predictions.classifier_json.encode())

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"

    def save(self, path: str | Path) -> None:
        write_atomically(Path(path), self.to_bytes())

    def predict_species(self, features: np.ndarray, counted: np.ndarray) -> _ClassifierOutput:
        """Classify each row of `features`. The mask `counted` selects the rows that priors are estimated from."""
        starts = range(0, max(len(features), 1), _CHUNK_ROWS)
        logits, familiarities = zip(
            *(self._score_features(features[start : start + _CHUNK_ROWS]) for start in starts), strict=True
        )
        probabilities, familiarity = _compute_softmax(np.concatenate(logits)), np.concatenate(familiarities)
        if not self.prototypes:
            probabilities = _apply_survey_priors(probabilities, counted)
        is_familiar = familiarity >= 0.5
        return _ClassifierOutput(
            np.where(is_familiar, probabilities.argmax(axis=1), UNCLASSIFIED).astype(np.int16),
            np.where(is_familiar, probabilities.max(axis=1) * familiarity, 1 - familiarity).astype(np.float32),
        )

    def _score_features(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's logits, and its familiarity from 0 to 1."""
        scaled = (features - np.array(self.feature_means, np.float32)) * np.array(self.feature_scales, np.float32)
        logits = scaled @ np.array(self.weights, np.float32).T + self.biases
        if not self.prototypes:
            return logits, np.ones(len(features))
        centres = np.array([prototype.centre for prototype in self.prototypes], np.float32)
        products = scaled @ centres.T
        norms, centre_norms = np.linalg.norm(scaled, axis=1, keepdims=True), np.linalg.norm(centres, axis=1)
        similarities = products / np.maximum(norms * centre_norms, 1e-9)
        distances = np.sqrt(np.maximum(norms**2 + centre_norms**2 - 2 * products, 1e-9))
        margins = np.minimum(
            similarities - [prototype.min_similarity for prototype in self.prototypes],
            np.log([prototype.max_distance for prototype in self.prototypes] / distances),
        )
        return logits, (1 + np.tanh(margins.max(axis=1) / _FAMILIARITY_SOFTNESS)) / 2


def fit_classifier(
    examples: np.ndarray, example_species: Sequence[str], population: np.ndarray | None = None
) -> Classifier:
    """Fit a classifier to the features of `examples`, given the features of the survey's crowns as `population`.

    Without a population, the result is a general classifier. It ignores colour, which differs too much between sites.
    """
    species, labels = np.unique(example_species, return_inverse=True)
    sample = (examples if population is None else population).astype(np.float32)
    block_weights = EMBEDDING_SIZE**-0.5, 0 if population is None else _COLOUR_WEIGHT * COLOUR_SIZE**-0.5
    means = sample.mean(axis=0)
    scales = np.repeat(block_weights, (EMBEDDING_SIZE, COLOUR_SIZE)) / np.maximum(sample.std(axis=0), 1e-3)
    scaled = (examples - means) * scales
    coefficients = _fit_ridge(scaled, labels)
    prototypes = []
    if population is not None:
        prototypes = [_fit_prototype(scaled[labels == label]) for label in range(len(species))]
    return Classifier(
        format="crowncount-classifier",
        version=1,
        species=species.tolist(),
        feature_means=_round_values(means),
        feature_scales=_round_values(scales),
        weights=[_round_values(column) for column in coefficients[:-1].T],
        biases=_round_values(coefficients[-1]),
        prototypes=prototypes,
    )


def _fit_ridge(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the logits' coefficients, with a column for each label and the biases in the last row."""
    example_counts = np.bincount(labels)
    weights = (example_counts.mean() / example_counts)[labels]
    targets = np.eye(len(example_counts))[labels] - 1 / len(example_counts)
    design = np.column_stack([features, np.ones(len(features))])
    row_scales = np.sqrt(weights)[:, None]
    left, singular_values, right = np.linalg.svd(design * row_scales, full_matrices=False)
    gains = singular_values / (singular_values**2 + _RIDGE_PENALTY)
    coefficients = right.T @ (gains[:, None] * (left.T @ (targets * row_scales)))
    leverages = left**2 @ (gains * singular_values)
    held_out_scores = targets - (targets - design @ coefficients) / (1 - leverages[:, None])

    def compute_log_likelihood(inverse_temperature: float) -> float:
        return weights @ np.log(_compute_softmax(held_out_scores * inverse_temperature)[np.arange(len(labels)), labels])

    return coefficients * max(_INVERSE_TEMPERATURES, key=compute_log_likelihood)


def _fit_prototype(examples: np.ndarray) -> Prototype:
    centre = examples.mean(axis=0)
    if len(examples) == 1:  # One example shows no spread, so typical values are assumed.
        similarity, distance = _TYPICAL_SIMILARITY, _TYPICAL_DISTANCE
    else:
        others = (centre * len(examples) - examples) / (len(examples) - 1)
        norms = np.linalg.norm(examples, axis=1) * np.linalg.norm(others, axis=1)
        similarity = np.mean((examples * others).sum(axis=1) / np.maximum(norms, 1e-9))
        distance = np.linalg.norm(examples - others, axis=1).mean()
    return Prototype(
        centre=_round_values(centre),
        min_similarity=similarity - _SIMILARITY_MARGIN if similarity >= _MIN_DISTINCT_SIMILARITY else -2,
        max_distance=max(distance, 0.1) * np.exp(_LOG_DISTANCE_MARGIN),
    )


def _apply_survey_priors(probabilities: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Reweight probabilities that assume equal priors by the species' estimated proportions among the counted rows."""
    posteriors = probabilities
    for _ in range(_PRIOR_ITERATIONS):
        posteriors = probabilities * (counted @ posteriors + _PRIOR_PSEUDOCOUNT)
        posteriors /= posteriors.sum(axis=1, keepdims=True)
    return posteriors


def _compute_softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def _round_values(values: Iterable[float]) -> list[float]:
    """Keep 5 significant digits, which makes the file a third of the size."""
    return [float(f"{value:.5g}") for value in values]
