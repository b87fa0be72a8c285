"""Calibration: measuring on real images whether INT8 and wide tiles reproduce a model's FP32 detections.

Tiles are cut from the images at the model's scale. A third of the images provide the INT8 parameters: the range of each
tensor, and a logit shift that cancels the bias of the scores. The other images are run in INT8 and in FP32, and INT8 is
enabled only if both agree on the trees and their species. A network with attention is also tested in wide tiles, on
mosaics of those tiles. A purely convolutional one needs no such test. The outcome is written to the model's metadata.
"""

import asyncio
import math
import random
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import onnx

from crowncount.engines.cpu import CpuRuntime
from crowncount.engines.cpu_network import has_exact_int8, measure_tensor_ranges
from crowncount.engines.graph import canonical, folding, int8, widening
from crowncount.engines.graph.calibration import Calibration
from crowncount.engines.model import Model
from crowncount.engines.pixels import HostFrame
from crowncount.engines.settings import CpuPrecision
from crowncount.errors import BadInput, Unavailable
from crowncount.files import write_atomically
from crowncount.survey.detection.agreement import Agreement, offset_boxes_by_species
from crowncount.survey.detection.tiling import Cell
from crowncount.survey.detector import LocalEngine
from crowncount.survey.inventory.result import Result
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.pipeline import DetectionRequest, detect_trees, open_tiled_image

_MAX_TILES, _MAX_MOSAICS = 180, 12
_RANGE_QUANTILE = 0.85  # the fraction of tiles in which a tensor stays within its range
_LOGIT_WINDOW, _MIN_WINDOW_SCORES = 0.4, 30  # the shift is fitted to the scores this close to the threshold
_MIN_TREES = 200  # with fewer, a single tree exceeds half of the 1% count tolerance
_INT8_F1, _INT8_COUNT_ERROR = 0.98, 0.01
_WIDE_F1, _WIDE_COUNT_ERROR = 0.95, 0.02  # looser, because moving the seams alone changes borderline crowns


@dataclass(frozen=True)
class CalibrationReport:
    int8: bool
    wide: bool
    int8_reason: str
    wide_reason: str

    def format_lines(self) -> list[str]:
        return [
            f"INT8 on the CPU: {'yes' if self.int8 else 'no'}. {self.int8_reason}",
            f"Wide tiles: {'yes' if self.wide else 'no'}. {self.wide_reason}",
        ]


def calibrate_model(
    source: Path, images: Sequence[Path], target: Path, options: Options | None = None
) -> CalibrationReport:
    """Write the model to `target`, which may equal `source`, with unchanged weights and the calibration metadata."""
    model = Model.load(source)
    groups = _cut_tiles(replace(model, wide=False), images, options or Options())
    fit_tiles = list(chain(*groups[::3]))
    held_out = list(chain(*(group for index, group in enumerate(groups) if index % 3)))
    proto = model.read_graph()
    with tempfile.TemporaryDirectory() as directory:

        def load_calibrated(calibration: Calibration) -> Model:
            calibration.write(proto)
            onnx.save(proto, path := Path(tempfile.mkdtemp(dir=directory), source.name))
            return Model.load(path)

        calibration, allows_int8, int8_reason = _try_int8(load_calibrated, fit_tiles, held_out)
        accepted = calibration if allows_int8 else Calibration()
        if load_calibrated(Calibration()).wide:
            allows_wide, wide_reason = True, "Every layer looks only at nearby pixels."
        elif (widened := load_calibrated(accepted.model_copy(update={"wide": True}))).wide:
            allows_wide, wide_reason = _try_wide(widened, held_out)
        else:
            allows_wide, wide_reason = False, "Its metadata, its size or its graph rules them out."
    accepted.model_copy(update={"wide": allows_wide}).write(proto)
    write_atomically(target, proto.SerializeToString())
    return CalibrationReport(allows_int8, allows_wide, int8_reason, wide_reason)


def _cut_tiles(model: Model, images: Sequence[Path], options: Options) -> list[list[np.ndarray]]:
    """Return disjoint groups of tiles: one group per image, or one per tile if there are fewer than 6 images."""
    rng, settings = random.Random(0), SurveySettings.resolve()
    files = sorted(rng.sample(sorted(images), min(len(images), _MAX_TILES)))
    has_few_images, groups = len(files) < 6, []
    for file in files:
        try:
            tiled_image = open_tiled_image(DetectionRequest(file, model, options), settings)
            with closing(tiled_image.source):
                step = 2 if has_few_images else 1  # tiles that are not neighbours do not overlap
                cells = [Cell(x, y) for y in tiled_image.grid.rows[::step] for x in tiled_image.grid.columns[::step]]
                cells = sorted(rng.sample(cells, min(len(cells), math.ceil(_MAX_TILES / len(files)))))
                tiles = []
                for block in [[cell] for cell in cells] if tiled_image.source.block_shape else [cells]:
                    request = tiled_image.build_request(tiled_image.read_block(block), None, False)
                    frame = HostFrame.from_request(request)
                    for origin in request.origins:
                        tiles.append(np.empty((model.height, model.width, 3), np.uint8))
                        frame.cut_tile(*origin, tiles[-1])
        except BadInput as error:
            raise type(error)(f"{file.name}: {error}") from error
        groups += [[tile] for tile in tiles] if has_few_images else [tiles]
    return groups


def _measure_ranges(model: Model, tiles: list[np.ndarray]) -> dict[str, tuple[float, float]]:
    """Return each tensor's range in `_RANGE_QUANTILE` of the tiles. Covering outliers would waste INT8 levels."""
    folded = folding.fold_graph(canonical.canonicalize_model(model))
    names = sorted(chain(*int8.find_quantized_tensors(folded.graph)))
    lows, highs = np.moveaxis(measure_tensor_ranges(folded, names, tiles), 2, 0)
    limits = np.column_stack(
        [np.quantile(lows, 1 - _RANGE_QUANTILE, axis=0), np.quantile(highs, _RANGE_QUANTILE, axis=0)]
    )
    return {name: (round(low, 4), round(high, 4)) for name, (low, high) in zip(names, limits.tolist(), strict=True)}


def _estimate_score_shift(actual: list[Result], expected: list[Result]) -> float:
    """Return the logit offset that aligns `actual` with `expected`, rank by rank, near the confidence threshold."""

    def to_sorted_logits(scores: np.ndarray) -> np.ndarray:
        scores = np.sort(scores)[::-1].clip(1e-6, 1 - 1e-6)
        return np.log(scores / (1 - scores))

    actual_logits, expected_logits = (
        to_sorted_logits(np.concatenate([result.detections.confidences for result in results]))
        for results in (actual, expected)
    )
    threshold = to_sorted_logits(np.array([expected[0].model.confidence]))
    in_window = np.flatnonzero(np.abs(expected_logits[: len(actual_logits)] - threshold) < _LOGIT_WINDOW)
    return (
        round(float(np.mean(expected_logits[in_window] - actual_logits[in_window])), 4)
        if len(in_window) >= _MIN_WINDOW_SCORES
        else 0.0
    )


def _try_int8(
    load_calibrated: Callable[[Calibration], Model], fit_tiles: list[np.ndarray], held_out: list[np.ndarray]
) -> tuple[Calibration, bool, str]:
    if not has_exact_int8():
        return Calibration(), False, "This processor has no VNNI, so it cannot be tried here."
    if not held_out:
        return Calibration(), False, "The images hold too little ground to try it on. Give more."
    fp32_model = load_calibrated(Calibration())
    expected = _detect_images(fp32_model, fit_tiles + held_out, "fp32")
    ranges = _measure_ranges(fp32_model, fit_tiles)
    shift = _estimate_score_shift(
        _detect_images(load_calibrated(Calibration(ranges=ranges)), fit_tiles, "auto"), expected[: len(fit_tiles)]
    )
    calibration = Calibration(ranges=ranges, score_shift=shift)
    actual = _detect_images(load_calibrated(calibration), held_out, "auto")
    if actual[0].precision != "int8":
        return calibration, False, "It failed the check that every model gets when it is loaded."
    trial = f"Against FP32 on {len(held_out)} other tiles"
    return calibration, *_check_agreement(actual, expected[len(fit_tiles) :], trial, _INT8_F1, _INT8_COUNT_ERROR)


def _try_wide(model: Model, tiles: list[np.ndarray]) -> tuple[bool, str]:
    columns, row_count = (math.ceil(widening.MAX_TILE_PX / side) for side in model.size)
    rows = [np.hstack(tiles[start : start + columns]) for start in range(0, len(tiles) - columns + 1, columns)]
    mosaics = [np.vstack(rows[start : start + row_count]) for start in range(0, len(rows) - row_count + 1, row_count)]
    mosaics = [mosaic[: widening.MAX_TILE_PX, : widening.MAX_TILE_PX] for mosaic in mosaics]
    mosaics = random.Random(0).sample(mosaics, min(len(mosaics), _MAX_MOSAICS))
    try:
        actual = _detect_images(model, mosaics, "auto")
    except Unavailable:  # the engine failed
        return False, "Its graph runs only at its own size."
    expected = _detect_images(replace(model, wide=False), mosaics, "auto")
    return _check_agreement(
        actual, expected, f"Against its own size on {len(mosaics)} mosaics", _WIDE_F1, _WIDE_COUNT_ERROR
    )


def _check_agreement(
    actual: list[Result], expected: list[Result], trial: str, min_f1: float, max_error: float
) -> tuple[bool, str]:
    boxes = (
        [offset_boxes_by_species(result.boxes, result.labels) for result in results] for results in (actual, expected)
    )
    agreement = Agreement.from_box_pairs(zip(*boxes, strict=True), 0.5)
    if agreement.expected_count < _MIN_TREES:
        return False, f"The trial had {agreement.expected_count} trees, and needs {_MIN_TREES}. Give more images."
    passed = agreement.f1 >= min_f1 and abs(agreement.count_error) <= max_error
    requirement = "" if passed else f" It needs F1 {min_f1}, and a count within {max_error:.0%}."
    return passed, f"{trial}: {agreement}.{requirement}"


def _detect_images(model: Model, images: list[np.ndarray], precision: CpuPrecision) -> list[Result]:
    runtime, settings = CpuRuntime(precision=precision), SurveySettings.resolve()
    runtime.load_model(model)

    async def detect_all() -> list[Result]:
        options = Options(scale=1, confidence=model.confidence)
        requests = [DetectionRequest(image, model, options, keep_low_confidence=True) for image in images]
        return await asyncio.gather(*(detect_trees(request, engine, settings) for request in requests))

    with closing(LocalEngine([runtime])) as engine:
        return asyncio.run(detect_all())
