"""Calibration and INT8 inference."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from PIL import Image

from crowncount.engines.cpu_network import has_exact_int8
from crowncount.engines.graph.calibration import Calibration
from crowncount.engines.graph.precision import upcast_to_fp32
from crowncount.engines.model import BUNDLED_MODEL
from crowncount.engines.probe import draw_canopy
from crowncount.survey import calibration
from crowncount.survey.detector import BaseDetector
from loadtest.agreement import compute_f1
from tests.support.models import draw_markers, get_marker_boxes, make_lattice, write_marker_model

needs_vnni = pytest.mark.skipif(not has_exact_int8(), reason="this processor has no VNNI")
SIZE = 320, 320
CORNERS = make_lattice(81, column_count=9)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_marker_model(tmp_path_factory.mktemp("model") / "markers.onnx", SIZE, wide=True, gsd_m=0.1)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index in range(6):
        Image.fromarray(draw_markers(SIZE, CORNERS[index:], CORNERS[:index])).save(directory / f"{index}.png")
    return sorted(directory.iterdir())


@pytest.fixture(scope="module")
def calibrated(source, images):
    report = calibration.calibrate_model(source, images, target := source.with_name("calibrated.onnx"))
    assert (report.int8, report.wide) == (True, True), report
    return target


@needs_vnni
@pytest.mark.parametrize("size", [SIZE, (800, 400)])
def test_calibrated_model_detects_in_int8_and_reports_precision(calibrated, size):
    with BaseDetector(calibrated, "cpu") as detector:
        result = detector.detect(draw_markers(size, CORNERS), scale=1)
    assert result.to_dict()["model"]["precision"] == "int8"
    assert sorted(result.boxes.round().tolist()) == get_marker_boxes(CORNERS)


@needs_vnni
def test_calibration_preserves_weights_and_int8_can_be_disabled(source, calibrated, monkeypatch):
    assert onnx.load(calibrated).graph == onnx.load(source).graph
    monkeypatch.setenv("CROWNCOUNT_CPU_PRECISION", "float")
    with BaseDetector(calibrated, "cpu") as detector:
        assert detector.detect(draw_markers(SIZE)).precision in ("bf16", "fp32")


@needs_vnni
def test_calibrated_model_runs_in_fp32_without_vnni(calibrated, images):
    code = "import crowncount, sys; r = crowncount.Detector(sys.argv[1], 'cpu').detect(sys.argv[2])"
    command = [sys.executable, "-c", f"{code}; print(r.precision, r.count)", calibrated, images[0]]
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output(command, env=env, text=True).split() == ["fp32", "81"]


@needs_vnni
def test_int8_is_rejected_if_it_loses_trees_on_held_out_images(source, images, tmp_path):
    """The calibration images are dark, so the markers in the held-out images saturate the calibrated ranges."""
    proto = onnx.load(source)
    graph = proto.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.eye(3, dtype=np.float32)[:, :, None, None], "same"))
    graph.node[0].input[0] = "hidden"
    graph.node.insert(0, onnx.helper.make_node("Conv", ["rounded", "same"], ["hidden"]))
    graph.node.insert(0, onnx.helper.make_node("Conv", ["images", "same"], ["rounded"]))
    onnx.save(proto, deeper := tmp_path / "deeper.onnx")
    files = [tmp_path / file.name for file in images]
    for index, (file, original) in enumerate(zip(files, images, strict=True)):
        Image.fromarray(np.asarray(Image.open(original)) // (1 if index % 3 else 2)).save(file)
    report = calibration.calibrate_model(deeper, files, deeper)
    assert not report.int8 and "It needs F1 0.98" in report.int8_reason
    assert not Calibration.read(onnx.load(deeper)).ranges


@needs_vnni
def test_int8_is_rejected_with_too_few_trees(source, images, tmp_path):
    report = calibration.calibrate_model(source, images[:3], tmp_path / "out.onnx")
    assert not report.int8 and "162 trees, and needs 200" in report.int8_reason


@needs_vnni
def test_calibration_that_does_not_match_graph_is_ignored(tmp_path, caplog):
    proto = onnx.load(BUNDLED_MODEL)
    Calibration(ranges={"renamed": (0, 1)}).write(proto)
    onnx.save(proto, tmp_path / "m.onnx")
    with BaseDetector(tmp_path / "m.onnx", "cpu") as detector:
        result = detector.detect(draw_canopy(640, 640, seed=0))
    assert result.precision != "int8" and result.count and "does not fit" in caplog.text


def test_qdq_export_detects_the_trees_of_its_source_with_or_without_vnni(detector, tmp_path):
    """The export is made as Ultralytics makes it: ONNX Runtime quantizes the convolutions to signed 8 bits."""
    image = draw_canopy(640, 640, seed=0)

    class Reader(CalibrationDataReader):
        batches = iter([{"images": np.float32(image.transpose(2, 0, 1)[None] / 255)}])

        def get_next(self):
            return next(self.batches, None)

    proto = onnx.load(BUNDLED_MODEL)
    upcast_to_fp32(proto.graph)
    del proto.graph.value_info[:]
    onnx.save(proto, path := tmp_path / "qdq.onnx")
    quantize_static(path, path, Reader(), op_types_to_quantize=["Conv"])
    with BaseDetector(path, "cpu") as quantized:
        actual, expected = (model.detect(image, confidence=0.3).boxes for model in (quantized, detector))
    assert len(expected) >= 30 and compute_f1(actual, expected) >= 0.9
