"""The model in WEIGHTS, run by Ultralytics with the same thresholds as crowncount's."""

import os
import sys
from functools import cache
from typing import Any

import cv2
import numpy as np
import torch
from ultralytics import YOLO

sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # importing it sends a usage event

ON_GPU = torch.cuda.is_available()
CONFIDENCE, IOU = 0.25, 0.5


@cache
def _load_model() -> Any:
    return YOLO(os.environ["WEIGHTS"], task="detect")


def decode_image(file: bytes, flags: int = cv2.IMREAD_COLOR) -> Any:
    return cv2.imdecode(np.frombuffer(file, np.uint8), flags)


def predict_batch(images: list[np.ndarray]) -> list[list[list[float]]]:
    options = {"conf": CONFIDENCE, "iou": IOU, "agnostic_nms": True, "quantize": 16 if ON_GPU else None}
    results = _load_model()(images, verbose=False, **options)
    return [result.boxes.data.tolist() for result in results]


@cache
def _load_sahi_model() -> Any:
    from sahi import AutoDetectionModel

    options = {"confidence_threshold": CONFIDENCE, "device": "cuda:0" if ON_GPU else "cpu"}
    return AutoDetectionModel.from_pretrained("ultralytics", model_path=os.environ["WEIGHTS"], **options)


def predict_sliced(rgb: np.ndarray) -> list[list[float]]:
    from sahi.predict import get_sliced_prediction

    options = {"perform_standard_pred": False, "verbose": 0, "batch_size": 32 if ON_GPU else 1}
    predictions = get_sliced_prediction(
        rgb, _load_sahi_model(), slice_height=640, slice_width=640, **options
    ).object_prediction_list
    return [
        [*map(float, prediction.bbox.to_xyxy()), float(prediction.score.value), prediction.category.id]
        for prediction in predictions
    ]


if __name__ == "__main__":  # SAHI on one mosaic
    print(len(predict_sliced(cv2.imread(sys.argv[1], cv2.IMREAD_COLOR_RGB))))  # type: ignore[arg-type]
