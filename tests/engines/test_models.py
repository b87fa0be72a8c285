import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import onnx
import pytest

from crowncount.engines import probe
from crowncount.engines.cpu import CpuRuntime, compute_reference_anchors
from crowncount.engines.graph import canonical, precision
from crowncount.engines.graph.copies import eliminate_copies
from crowncount.engines.graph.folding import fold_graph
from crowncount.engines.hardware import count_usable_cores
from crowncount.engines.model import BUNDLED_MODEL, Model
from crowncount.errors import BadModel, CrowncountError, EngineError
from crowncount.survey.detector import BaseDetector
from tests.support.models import draw_markers, get_marker_boxes, make_lattice, write_marker_model


def test_metadata_comes_from_the_file(tmp_path):
    path = write_marker_model(tmp_path / "m.onnx", (480, 320), names=("榆树", " épicéa "), gsd_m=0.05, confidence=0.4)
    model = Model.load(path)
    assert (model.name, model.classes, model.width, model.height) == ("m", ("榆树", "épicéa"), 480, 320)
    assert (model.gsd_m, model.confidence, model.iou) == (0.05, 0.4, 0.5)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_fixed_batch_export_takes_any_batch(tmp_path, batch):
    with BaseDetector(write_marker_model(tmp_path / "m.onnx", (480, 320), batch)) as detector:
        images = [draw_markers((480, 320), make_lattice(count)) for count in range(1, 10)]
        boxes = [sorted(result.boxes.tolist()) for _, result in detector.detect_many(images)]
    assert boxes == [get_marker_boxes(make_lattice(count)) for count in range(1, 10)]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"task": "classify"}, "'classify' model.*Supply"),
        ({"task": "segment"}, "'segment' model.*Supply"),
        ({"names": ("oak", "oak")}, "more than one class named 'oak'"),
        ({"gsd_m": "nan"}, "gsd_m"),
        ({"imgsz": "__import__('os')"}, "imgsz"),
    ],
)
def test_error_names_invalid_metadata(tmp_path, metadata, message):
    with pytest.raises(BadModel, match=message):
        Model.load(write_marker_model(tmp_path / "m.onnx", **metadata))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.onnx", b"", "no network"),
        ("a.onnx", b"<html>", "not an ONNX"),
        ("a.engine", b"x", "TensorRT engine.*Supply"),
    ],
)
def test_non_onnx_files_are_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadModel, match=message):
        Model.load(tmp_path / name)


def test_weights_in_other_files_are_never_opened(tmp_path, markers):
    onnx.save(onnx.load(markers), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    with pytest.raises(BadModel, match="one file"):
        BaseDetector(tmp_path / "m.onnx")


def test_names_must_match_the_classes_scored(tmp_path):
    with pytest.raises(BadModel, match="scores 2 classes, and its metadata names 1"):
        BaseDetector(write_marker_model(tmp_path / "m.onnx", names=("red",)))


def test_a_model_can_be_loaded_while_another_is_busy(tmp_path):
    with BaseDetector() as detector, ThreadPoolExecutor(1) as thread:
        busy = thread.submit(list, detector.detect_many([probe.draw_canopy(640, 640, seed=0)] * 60))
        while not busy.done():
            detector._engine._runtimes[0].load_model(Model.load(write_marker_model(tmp_path / "m.onnx")))
        assert len({result.count for _, result in busy.result()}) == 1


def test_model_with_nan_weights_is_rejected(tmp_path, markers):
    proto = onnx.load(markers)
    proto.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.float32([np.nan] * 2), "class_bias"))
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(CrowncountError, match="not numbers"):
        BaseDetector(tmp_path / "m.onnx")


def test_network_without_detection_head_is_rejected(tmp_path, markers):
    proto = onnx.load(markers)
    proto.graph.node[-2].op_type = "Relu"
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(BadModel, match="no YOLO detection head"):
        BaseDetector(tmp_path / "m.onnx")


def test_the_network_is_fp16_and_box_decoding_is_fp32():
    canonical_model = canonical.canonicalize_model(Model.load(BUNDLED_MODEL))
    mixed = precision.convert_to_mixed_precision(canonical_model, precision.find_network_tensors(canonical_model.graph))
    onnx.checker.check_model(mixed, full_check=True)
    types = {info.name: info.type.tensor_type.elem_type for info in mixed.graph.value_info}
    convolutions = [types[node.output[0]] for node in mixed.graph.node if node.op_type == "Conv"]
    assert set(convolutions[:-1]) == {onnx.TensorProto.FLOAT16}
    assert convolutions[-1] == types["crowncount/near"] == onnx.TensorProto.FLOAT  # the mean over distance bins


def test_bundled_model_detects_probe_crowns(detector):
    assert 30 <= detector.detect(probe.draw_canopy(640, 640, seed=0)).count <= 40  # 36 are drawn


def is_same_output(actual, expected):
    """ONNX Runtime rounds very low scores to equal values, which leaves the class of those anchors arbitrary."""
    has_class = expected[..., 4] > 1e-4
    is_close = np.isclose(actual, expected, atol=0.01)
    return is_close[..., :5].all() and is_close[has_class].all()


def compare_with_reference(model):
    """Return whether the FP32 runtime matches the reference for `model`, and the engine that it selected."""
    with closing(CpuRuntime(precision="fp32")) as runtime:
        runtime.load_model(model)
        anchors = runtime.run_batch(0, model.sha256, probe.make_tiles(model, runtime.decode_images))
        expected = compute_reference_anchors(model, canonical.canonicalize_model(model))
        return is_same_output(anchors, expected), runtime._models[model.sha256].network.engine


@pytest.mark.parametrize("dense_fraction", [0, 1])
def test_sparse_head_matches_reference(monkeypatch, dense_fraction):
    monkeypatch.setattr("crowncount.engines.graph.sparse_head._DENSE_FRACTION", dense_fraction)
    matching, engine = compare_with_reference(Model.load(BUNDLED_MODEL))
    assert matching and engine.box_branches


def test_folding_removes_softmax_and_preserves_output():
    model = Model.load(BUNDLED_MODEL)
    canonical_model = canonical.canonicalize_model(model)
    folded = fold_graph(canonical_model)
    assert "Softmax" not in {node.op_type for node in folded.graph.node}
    assert is_same_output(compute_reference_anchors(model, folded), compute_reference_anchors(model, canonical_model))


def test_eliminate_copies_removes_splits_and_concats_and_preserves_output():
    model = Model.load(BUNDLED_MODEL)
    canonical_model = canonical.canonicalize_model(model)
    rewritten = eliminate_copies(canonical_model)
    before, after = (Counter(node.op_type for node in proto.graph.node) for proto in (canonical_model, rewritten))
    assert (before["Split"] - after["Split"], before["Concat"] - after["Concat"]) == (8, 2)
    assert is_same_output(
        compute_reference_anchors(model, rewritten), compute_reference_anchors(model, canonical_model)
    )


def test_last_runtime_to_close_restores_blas_threads(markers):
    code = f"""
from threadpoolctl import threadpool_info, threadpool_limits
from crowncount.engines.cpu import CpuRuntime
from crowncount.engines.model import Model

threadpool_limits(3, "blas")
runtimes = CpuRuntime(), CpuRuntime()
for runtime in runtimes:
    runtime.load_model(Model.load({str(markers)!r}))
for runtime in runtimes:
    runtime.close()
    print(max(pool["num_threads"] for pool in threadpool_info()))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split() == ["1", "3"]


def test_batched_and_single_tile_results_are_identical(detector):
    images = [probe.draw_canopy(640, 640, seed) for seed in range(12)]
    batched = [result.to_dict() for _, result in detector.detect_many(images)]
    assert batched == [detector.detect(image).to_dict() for image in images]


def test_a_cpu_runtime_that_fails_the_probe_runs_in_fp32(monkeypatch, caplog):
    monkeypatch.setattr("crowncount.engines.graph.sparse_head._decode_boxes", lambda bins, *_: bins[:, :4])
    matching, engine = compare_with_reference(Model.load(BUNDLED_MODEL))
    assert matching and not engine.box_branches and "slower variant" in caplog.text


def test_model_is_rejected_if_even_the_unoptimised_variant_disagrees_with_the_reference(markers, monkeypatch):
    monkeypatch.setattr("crowncount.engines.cpu_network.select_candidates", lambda anchors, _: [anchors[0].T * 0])
    with pytest.raises(BadModel, match="disagrees with the FP32 reference"):
        CpuRuntime().load_model(Model.load(markers))


def test_self_check_detects_wrong_classes():
    expected = np.tile(np.float32([0, 0, 9, 9, 0.9, 1]), (3, 60, 1))
    probe.check_agreement(expected, expected, "The engine", "fp16")
    with pytest.raises(EngineError, match="class"):
        probe.check_agreement(expected * [1, 1, 1, 1, 1, 0], expected, "The engine", "fp16")


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "50000 100000\n"}, True),
        ({"cpu.max": "max 100000\n"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, False),
    ],
)
def test_cores_follow_the_container_quota(tmp_path, files, limited):
    (tmp_path / "cpu").mkdir()
    unlimited = count_usable_cores(tmp_path)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert count_usable_cores(tmp_path) == (1 if limited else unlimited)


def test_serving_imports_neither_telemetry_nor_pytorch():
    code = "import sys, crowncount.service.http.app, crowncount.service.processes.engine_process; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "openvino" in loaded
    assert not {"openvino_telemetry", "torch", "ultralytics"} & set(loaded)


def test_detection_defers_slow_imports_that_it_does_not_need():
    code = "import sys, crowncount.api, crowncount.cli.outputs, crowncount.cli.tables; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"httpx", "jinja2", "onnxruntime", "pyarrow", "pyogrio", "scipy"} & set(loaded)
