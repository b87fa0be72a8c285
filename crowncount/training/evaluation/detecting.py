"""Runs a model over labelled images, through the detector that serves it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import median_low
from typing import Literal

import numpy as np

from crowncount.engines.model import Model
from crowncount.errors import BadInput
from crowncount.names import format_truncated_list
from crowncount.survey.detector import BaseDetector, DetectOptions
from crowncount.survey.inventory.result import Result
from crowncount.survey.options import MAX_SCALE, Options
from crowncount.training.dataset.images import is_tiff, read_header
from crowncount.training.dataset.samples import Sample
from crowncount.training.evaluation.matching import Prediction
from crowncount.training.evaluation.scoring import Run

Resize = Literal["auto", "letterbox", "ground"]

# AP needs the whole precision-recall curve. Ultralytics uses the same cutoff.
MIN_CONFIDENCE = 0.001

_RESIZED = {"resolution": "by resolution", "assumed": "tiled as is"}  # by scale source; all others are letterboxed


def check_resize(model: Model, samples: Sequence[Sample], resize: Resize) -> None:
    if resize != "ground":
        return
    if model.gsd_m is None:
        raise BadInput(f"{model.path.name} does not state its ground resolution: set `resize` to letterbox.")
    check_resolutions(samples)


def check_resolutions(samples: Sequence[Sample]) -> None:
    """Raise BadInput unless every image has a ground resolution."""
    if unknown := [sample.image.name for sample in samples if sample.gsd_m is None]:
        names = format_truncated_list(unknown)
        raise BadInput(f"The ground resolution of {names} is unknown: set `gsd_m`, or state it in data.yaml.")


def run_model(
    model: Model,
    name: str,
    samples: Sequence[Sample],
    labels: np.ndarray,
    resize: Resize,
    confidence: float | None,
    iou: float | None,
) -> tuple[Run, list[str]]:
    """Return the detections, with the model's classes mapped to `labels`, and the detector's warnings."""
    iou = model.iou if iou is None else iou

    def to_prediction(result: Result) -> Prediction:
        return Prediction(result.boxes, result.confidences, labels[result.labels])

    Options.parse({"confidence": confidence})  # validates the value before inference
    scale_options = [get_scale_options(sample, resize, (model.width, model.height)) for sample in samples]
    with BaseDetector(model.path) as detector:
        min_confidence = MIN_CONFIDENCE if confidence is None else min(confidence, MIN_CONFIDENCE)
        candidates = list(detect_samples(detector, samples, scale_options, min_confidence, iou))
    if confidence is None:
        served = [result.with_default_confidence() for result in candidates]
        confidence = median_low(result.options["confidence"] for result in served)  # it can differ between images
    else:
        served = [result.with_confidence(confidence) for result in candidates]

    resize_counts = Counter(_RESIZED.get(result.options["scale_source"], "letterboxed") for result in served)
    settings = {
        "file": str(model.path),
        "sha256": model.sha256,
        "backend": served[0].backend,
        "iou": iou,
        "resized": ", ".join(f"{count:,} {method}" for method, count in resize_counts.items()),
    }
    warnings = Counter(warning for result in served for warning in result.warnings)
    messages = [f"{name}, in {count} of {len(served)} images: {text}" for text, count in warnings.most_common(5)]
    run = Run(name, confidence, list(map(to_prediction, served)), list(map(to_prediction, candidates)), settings)
    return run, messages


def get_scale_options(sample: Sample, resize: Resize, tile: tuple[int, int]) -> DetectOptions:
    """Return the detection options that scale this image as `resize` requests."""
    if resize == "letterbox":
        return {"scale": min(tile[0] / sample.width, tile[1] / sample.height, MAX_SCALE)}
    if sample.gsd_m is None or (is_tiff(sample.image) and sample.gsd_m == read_header(sample.image).gsd_m):
        return {}  # use the raster's own transform, because its pixels may not be square
    return {"gsd_m": sample.gsd_m}


def detect_samples(
    detector: BaseDetector,
    samples: Sequence[Sample],
    scale_options: Sequence[DetectOptions],
    confidence: float,
    iou: float,
) -> Iterator[Result]:
    """Yield each image's result with its `scale_options`. Raise BadInput, with its name, for an unusable image."""
    for options, group in groupby(zip(samples, scale_options, strict=True), lambda pair: pair[1]):
        detect_options: DetectOptions = {**options, "confidence": confidence, "iou": iou}
        for image, outcome in detector.detect_many([sample.image for sample, _ in group], **detect_options):
            if isinstance(outcome, BadInput):
                raise type(outcome)(f"{image.name}: {outcome}") from outcome
            yield outcome
