"""Matches detections to labelled crowns and computes average precision, by COCO's rules in faster-coco-eval."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from crowncount.errors import TooLarge
from crowncount.training.dataset.formats.coco import build_coco_document
from crowncount.training.dataset.samples import Sample

IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)

# The library holds the overlap of every detection with every crown of an image, at about 50 bytes each.
MAX_PAIRS_PER_IMAGE = 50_000_000


class Prediction(NamedTuple):
    """One image's detections, with labels that index the evaluation's classes."""

    boxes: np.ndarray
    confidences: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Matches:
    """Every detection of every image, most confident first."""

    images: np.ndarray
    labels: np.ndarray
    confidences: np.ndarray
    hits: np.ndarray  # IoU threshold x detection
    precision: np.ndarray  # IoU threshold x recall level x class; NaN for a class with no labelled crown


def match_detections(
    samples: Sequence[Sample], predictions: Sequence[Prediction], classes: Sequence[str], ious: np.ndarray = IOUS
) -> Matches:
    evaluator = _build_evaluator(samples, predictions, classes)
    labels = np.concatenate([prediction.labels for prediction in predictions])
    confidences = np.concatenate([prediction.confidences for prediction in predictions])
    images = np.repeat(np.arange(len(samples)), [len(prediction.labels) for prediction in predictions])
    hits = np.zeros((len(ious), len(labels)), dtype=bool)
    precision = np.empty((len(ious), len(RECALLS), len(classes)))
    # Given all thresholds at once, the library does not report at which of them a pair matched.
    for row, iou in enumerate(ious):
        hits[row, _match_at_iou(evaluator, iou)[:, 0]] = True
        precision[row] = evaluator.eval["precision"][0, :, :, 0, 0]
    precision[precision < 0] = np.nan
    order = np.argsort(-confidences, kind="stable")
    return Matches(images[order], labels[order], confidences[order], hits[:, order], precision)


def count_confusions(
    samples: Sequence[Sample], predictions: Sequence[Prediction], classes: Sequence[str]
) -> np.ndarray:
    """Count labelled class (rows) by detected class (columns) at IoU 0.5. The last row and column are background."""
    evaluator = _build_evaluator(samples, predictions, classes)
    evaluator.params.useCats = 0
    pairs = _match_at_iou(evaluator, 0.5)
    detected = np.concatenate([prediction.labels for prediction in predictions])
    labelled = np.concatenate([sample.labels for sample in samples])
    matrix = np.zeros((len(classes) + 1, len(classes) + 1), dtype=np.int64)
    np.add.at(matrix, (labelled[pairs[:, 1]], detected[pairs[:, 0]]), 1)
    np.add.at(matrix[:, -1], np.delete(labelled, pairs[:, 1]), 1)
    np.add.at(matrix[-1], np.delete(detected, pairs[:, 0]), 1)
    return matrix


def _build_evaluator(
    samples: Sequence[Sample], predictions: Sequence[Prediction], classes: Sequence[str]
) -> COCOeval_faster:
    detected_samples = []
    for sample, prediction in zip(samples, predictions, strict=True):
        if len(sample.labels) * len(prediction.labels) > MAX_PAIRS_PER_IMAGE:
            raise TooLarge(
                f"{sample.image.name} has {len(sample.labels):,} crowns, too many to match in one piece. "
                "Cut it up with `crowncount dataset tiles`."
            )
        detected_samples.append(replace(sample, boxes=prediction.boxes, labels=prediction.labels))
    detections = build_coco_document(detected_samples, classes)
    confidences = np.concatenate([prediction.confidences for prediction in predictions])
    for detection, confidence in zip(detections["annotations"], confidences.tolist(), strict=True):
        detection["score"] = confidence
    evaluator = COCOeval_faster(COCO(build_coco_document(samples, classes)), COCO(detections), "bbox")
    evaluator.params.recThrs = RECALLS
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 1e18]], ["all"]
    evaluator.params.maxDets = [max(len(confidences), 1)]  # COCO's own cap of 100 would hide most of a dense stand
    return evaluator


def _match_at_iou(evaluator: COCOeval_faster, iou: float) -> np.ndarray:
    """Return rows of (detection index, label index), each numbered from 0 across all images."""
    evaluator.params.iouThrs = np.array([iou])
    evaluator.evaluate()
    return np.array([key.split("_") for key in evaluator.eval["matched"]], dtype=np.int64).reshape(-1, 2) - 1
