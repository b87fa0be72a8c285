"""Compares the detections of the model as it is served with those in FP32, on real images."""

from collections.abc import Sequence

import numpy as np

from crowncount.errors import BadInput
from crowncount.survey.detection.agreement import Agreement, offset_boxes_by_species
from crowncount.survey.detector import BaseDetector
from crowncount.survey.imagery.opening import ImageInput
from loadtest.benchmark.context import BenchmarkContext, create_fp32_detector

_MIN_F1 = 0.98
_MOSAIC_SIZE = 2880, 1600


def benchmark_agreement(context: BenchmarkContext) -> None:
    workload = context.workload
    image_sets: dict[str, Sequence[ImageInput]] = {
        f"{len(workload.tiles)} JPEG tiles": workload.tiles,
        "2 mosaics of them": workload.write_images(
            "mosaic.jpg", [workload.stitch_images(_MOSAIC_SIZE, seed) for seed in range(2)]
        ),
    }
    rows, agreements = [], []
    with BaseDetector(context.model) as served, create_fp32_detector(context.model) as reference:
        precision = served.detect(workload.tiles[0]).precision
        iou = 0.5 if precision == "int8" else 0.9  # INT8 moves edges by a pixel or so
        for name, images in image_sets.items():
            agreement = Agreement.from_box_pairs(
                zip(_detect_boxes(served, images), _detect_boxes(reference, images), strict=True), iou
            )
            rows.append((name, agreement.f1, agreement.expected_count, f"{agreement.count_error:+.1%}"))
            agreements.append(agreement)
    title = f"{served.model.name} in {str(precision).upper()} against FP32"
    context.write_table(title, ("Images", f"F1 at IoU {iou}", "Trees in FP32", "Count against it"), rows)
    overall = Agreement(*map(sum, zip(*agreements, strict=True)))
    if overall.f1 < _MIN_F1:
        raise SystemExit(f"The agreement with FP32 is {overall}, but F1 must be at least {_MIN_F1}.")


def _detect_boxes(detector: BaseDetector, images: Sequence[ImageInput]) -> list[np.ndarray]:
    boxes = []
    for _, result in detector.detect_many(images, scale=1):
        if isinstance(result, BadInput):
            raise result
        boxes.append(offset_boxes_by_species(result.boxes, result.labels))
    return boxes
