"""The self-check: a runtime must agree with the FP32 reference on synthetic canopy images before it is used."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import simplejpeg

from crowncount.engines.graph.canonical import SCORE_ROW
from crowncount.engines.model import Model
from crowncount.engines.runtime import Candidates, EncodedImage, InferenceRequest, InputTile, Precision, Size
from crowncount.errors import EngineError

_SCORE_TOLERANCE = 0.05
_BOX_TOLERANCE_PX = 2.0  # for the mean over the top-scoring anchors
_TOP_ANCHOR_COUNT = 50
_INT8_TOLERANCE_FACTOR = 2
_MIN_CLASS_SCORE = 0.25  # classes are compared only at anchors that score at least this


def draw_canopy(width: int, height: int, seed: int, spacing: int = 110) -> np.ndarray:
    """Draw a synthetic aerial image of open woodland: sunlit crowns and their shadows on dry ground."""
    random = np.random.default_rng(seed)
    image = np.empty((height, width, 3), np.uint8)
    cv2.rectangle(image, (0, 0), (width, height), (176, 160, 132), cv2.FILLED)
    cells = np.mgrid[spacing // 2 : width : spacing, spacing // 2 : height : spacing].reshape(2, -1).T
    for centre in cells + random.uniform(-0.15, 0.15, cells.shape) * spacing:
        radius = random.uniform(0.2, 0.32) * spacing
        cv2.circle(image, (centre - radius * 0.4).astype(int).tolist(), int(radius), (48, 50, 62), cv2.FILLED)
        angles, distances = random.uniform(0, 2 * np.pi, 90), np.sqrt(random.uniform(0, 0.8, 90))
        for offset in np.stack([np.cos(angles), np.sin(angles)], axis=1) * distances[:, None]:
            colour = np.array([118, 136, 88]) * (1 + 0.2 * offset.sum()) * random.uniform(0.7, 1.25)
            cv2.circle(image, (centre + offset * radius).astype(int).tolist(), int(radius / 5), colour.tolist(), -1)
    noise = random.integers(0, 28, (height // 2 + 1, width // 2 + 1), np.uint8)
    noise = cv2.cvtColor(cv2.resize(noise, (width, height)), cv2.COLOR_GRAY2RGB)
    return cv2.subtract(cv2.GaussianBlur(image, (0, 0), 1.0), noise)


def make_jpeg_request(size: Size) -> InferenceRequest:
    """Return a request for one synthetic JPEG tile."""
    file = simplejpeg.encode_jpeg(draw_canopy(*size, seed=0), 95, colorsubsampling="444")
    return InferenceRequest("", EncodedImage(file, "JPEG", *size), size, [(0, 0)], 0)


def make_tiles(model: Model, decode_images: Callable[[Sequence[InferenceRequest]], list[Any]]) -> list[InputTile]:
    """Return three tiles with confidence 0: an unscaled JPEG, an upscaled and padded array, and a downscaled one."""
    requests = _make_requests(model.size)
    return [
        InputTile(frame, *request.origins[0], 0)
        for frame, request in zip(decode_images(requests), requests, strict=True)
    ]


@lru_cache(maxsize=2)
def _make_requests(size: Size) -> list[InferenceRequest]:
    width, height = size
    return [
        make_jpeg_request(size),
        InferenceRequest("", draw_canopy(width * 5 // 8, height * 5 // 8, seed=1, spacing=70), size, [(-16, 8)], 0),
        InferenceRequest("", draw_canopy(width * 3 // 2, height * 3 // 2, seed=2, spacing=160), size, [(0, 0)], 0),
    ]


def stack_anchors(candidates: Candidates, model: Model) -> np.ndarray:
    """Stack the probe tiles' outputs. Raises EngineError if any anchor is missing or not finite."""
    if len({len(rows) for rows in candidates}) > 1 or not len(candidates[0]) or not np.isfinite(candidates).all():
        raise EngineError(f"The engine for {model.name} gives scores or boxes that are not numbers.")
    return np.stack(candidates)


def check_agreement(actual: np.ndarray, expected: np.ndarray, engine: str, precision: Precision) -> None:
    """Raise EngineError if `actual` and `expected` differ by more than rounding error.

    INT8 is validated on real images during calibration, and synthetic images may exceed the calibrated ranges. Its
    score tolerance therefore applies to the mean over the top-scoring anchors. For other precisions, it applies to
    every anchor.
    """
    score_error = box_error = np.inf
    if actual.shape == expected.shape:
        errors = np.abs(actual - expected)
        top_indices = np.argsort(-expected[..., SCORE_ROW], axis=1)[:, :_TOP_ANCHOR_COUNT, None]
        top_errors = np.take_along_axis(errors, top_indices, axis=1).mean(axis=1)
        score_error = (top_errors if precision == "int8" else errors)[..., SCORE_ROW].max()
        box_error = top_errors[:, :4].max()
    factor = _INT8_TOLERANCE_FACTOR if precision == "int8" else 1
    if not (score_error <= _SCORE_TOLERANCE * factor and box_error <= _BOX_TOLERANCE_PX * factor):
        raise EngineError(
            f"{engine} disagrees with the FP32 reference: scores by {score_error:.3f} and boxes by {box_error:.1f} px."
        )
    # Rounding can swap two classes with similar scores at some anchors, but not at most of them.
    is_wrong_class = (actual != expected)[expected[..., SCORE_ROW] >= _MIN_CLASS_SCORE, SCORE_ROW + 1]
    if len(is_wrong_class) >= _TOP_ANCHOR_COUNT and is_wrong_class.mean() > 0.5:
        raise EngineError(f"{engine} disagrees with the FP32 reference on the class of most detections.")
