"""Scores a model on the validation split, through the detector that will serve it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from crowncount.survey.detector import BaseDetector
from crowncount.training.dataset.samples import count_crowns
from crowncount.training.evaluation.detecting import Resize, detect_samples, get_scale_options
from crowncount.training.evaluation.matching import Matches, Prediction, match_detections
from crowncount.training.evaluation.metrics import compute_count_scores, compute_detection_scores
from crowncount.training.evaluation.scoring import MIN_RELIABLE_IMAGES
from crowncount.training.fitting.thresholds import filter_matches
from crowncount.training.plan import TrainingPlan

MIN_CONFIDENCE = 0.01
MIN_RELIABLE_CROWNS = 200


class Validator:
    def __init__(self, plan: TrainingPlan) -> None:
        self.classes = plan.classes
        resize_modes: list[Resize] = ["auto", "letterbox"] if plan.recipe.validate_letterboxed else ["auto"]
        self.views, tile = len(resize_modes), (plan.recipe.imgsz, plan.recipe.imgsz)
        views = [(sample, get_scale_options(sample, mode, tile)) for mode in resize_modes for sample in plan.val]
        self.options = [options for _, options in views]
        # Detections of a species that a source leaves unlabelled are ignored; as errors they would raise its threshold.
        self.ignored = [
            [plan.classes.index(name) for name in plan.recipe.get_source(sample.image).unlabelled]
            for sample, _ in views
        ]
        self.samples = []
        for (sample, _), ignored in zip(views, self.ignored, strict=True):
            keep_mask = ~np.isin(sample.labels, ignored)
            self.samples.append(replace(sample, boxes=sample.boxes[keep_mask], labels=sample.labels[keep_mask]))
        self.labelled = count_crowns(self.samples, len(self.classes))

    def get_size_warning(self) -> str | None:
        """Return a warning if the split is too small for its scores to generalise, or else None."""
        images, crowns = len(self.samples) // self.views, int(self.labelled.sum()) // self.views
        if images >= MIN_RELIABLE_IMAGES and crowns >= MIN_RELIABLE_CROWNS:
            return None
        return (
            f"The scores mean little: the val split is small (images: {images}, crowns: {crowns}; it needs "
            f"{MIN_RELIABLE_IMAGES} and {MIN_RELIABLE_CROWNS}), and the threshold was chosen on it. The model may "
            "detect roads, roofs or other objects that those images do not show. Evaluate it on other imagery."
        )

    def compute_matches(self, model: Path, ious: Iterable[float]) -> dict[float, Matches]:
        """Match the model's detections to the labels, for each NMS threshold in `ious`."""
        # Always on the CPU: on a GPU, each validation would first spend minutes building an engine.
        with BaseDetector(model, device="cpu") as detector:
            return {
                iou: match_detections(self.samples, self._predict_samples(detector, iou), self.classes) for iou in ious
            }

    def _predict_samples(self, detector: BaseDetector, iou: float) -> list[Prediction]:
        predictions = []
        results = detect_samples(detector, self.samples, self.options, MIN_CONFIDENCE, iou)
        for result, ignored in zip(results, self.ignored, strict=True):
            keep_mask = ~np.isin(result.labels, ignored)
            columns = result.boxes, result.confidences, result.labels
            predictions.append(Prediction(*(column[keep_mask] for column in columns)))
        return predictions

    def compute_scores(self, model: Path, confidence: float, iou: float) -> dict[str, Any]:
        """Return the scores of all species together, and of each under `species`. An undefined score is None."""
        matches, weights = self.compute_matches(model, [iou])[iou], np.ones((1, len(self.samples)))
        counted = filter_matches(matches, confidence)
        table = compute_detection_scores(counted, matches, self.labelled, weights)
        table |= compute_count_scores(counted, self.labelled, weights / self.views)
        *species, overall = (
            {
                name: round(float(row[0, column]), 4) if np.isfinite(row[0, column]) else None
                for name, row in table.items()
            }
            for column in range(len(self.classes) + 1)
        )
        return {**overall, "species": dict(zip(self.classes, species, strict=True))}
