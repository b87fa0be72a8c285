"""The species that a classifier predicted for a survey's detections."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

UNCLASSIFIED = -1


@dataclass(frozen=True, eq=False)
class SpeciesPredictions:
    """One label and probability for each detection. They replace the detector's labels, and edits override them."""

    species: tuple[str, ...]
    labels: np.ndarray  # indexes into `species`; a detection that is UNCLASSIFIED keeps the detector's label
    probabilities: np.ndarray
    example_count: int  # of this survey's trees that the classifier was fitted to; 0 if it was fitted elsewhere
    classifier_json: str = field(repr=False)  # the content of the classifier's file

    def to_stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the metadata and the arrays of the stored format."""
        metadata = {"species": self.species, "example_count": self.example_count, "classifier": self.classifier_json}
        return metadata, {"predicted_labels": self.labels, "predicted_probabilities": self.probabilities}

    @classmethod
    def from_stored(cls, metadata: dict[str, Any], arrays: dict[str, np.ndarray]) -> SpeciesPredictions:
        labels, probabilities = arrays["predicted_labels"], arrays["predicted_probabilities"]
        return cls(tuple(metadata["species"]), labels, probabilities, metadata["example_count"], metadata["classifier"])
