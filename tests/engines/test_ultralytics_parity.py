"""Each kind of export must give the same detections as Ultralytics."""

import shutil

import numpy as np
import pytest

from crowncount.engines.cpu_network import openvino
from crowncount.engines.gpu.cache import EngineCache
from crowncount.engines.graph import canonical
from crowncount.engines.hardware import choose_gpus
from crowncount.engines.model import Model
from crowncount.engines.probe import draw_canopy
from crowncount.engines.settings import EngineSettings
from crowncount.survey.detection.agreement import Agreement
from crowncount.survey.detector import BaseDetector
from loadtest.agreement import compute_f1
from tests.support.images import get_shared_path


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_OFFLINE", "1")
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        patch.setenv("YOLO_AUTOINSTALL", "false")
        patch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("ultralytics")))
        yield pytest.importorskip("ultralytics").YOLO


@pytest.fixture(scope="module")
def expected(yolo):
    model = yolo(get_shared_path("models/yolov8n-crowns.pt"))
    images = sorted(get_shared_path("data/crowns/images/test").iterdir())
    options = {"conf": 0.25, "iou": 0.5, "agnostic_nms": True, "verbose": False, "device": "cpu"}
    return {image: model(image, **options)[0].boxes.xyxy.numpy() for image in images}


@pytest.mark.parametrize(("device", "precision"), [("cpu", "auto"), ("cpu", "fp32"), ("gpu", "auto")])
def test_the_test_split_gives_the_same_trees(expected, device, precision, monkeypatch):
    if device == "gpu" and not choose_gpus("auto"):
        pytest.skip("there is no GPU")
    monkeypatch.setenv("CROWNCOUNT_CPU_PRECISION", precision)
    with BaseDetector(get_shared_path("models/yolov8n-crowns.onnx"), device) as detector:
        pairs = [(result.boxes, expected[image]) for image, result in detector.detect_many(expected)]
    score = Agreement.from_box_pairs(pairs, 0.9).f1
    print(f"F1 at IoU 0.9: {score:.4f}")
    assert score >= 0.98


def make_untrained_model(yolo, family):
    """Return an untrained model whose batch norm is fitted to one image, so that some scores pass the threshold."""
    import torch

    torch.manual_seed(0)
    model = yolo(f"{family}.yaml")
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum, layer.eps = 1, 0.1
    model.model.train()(torch.from_numpy(draw_canopy(320, 320, seed=0)).permute(2, 0, 1)[None] / 255)
    head = model.model.model[-1]
    for branches in (head.cv3, head.one2one_cv3) if family == "yolo26n" else (head.cv3,):
        for branch in branches:
            branch[-1].bias.data[:] = -20
        branches[2][-1].weight.data *= 20
        branches[2][-1].bias.data[0] = -1
    return model


@pytest.mark.parametrize(
    ("family", "export"),
    [
        ("yolov8n", {"nms": True}),
        ("yolov8n", {"nms": True, "dynamic": True, "batch": 2, "simplify": False}),
        ("yolo11n", {"batch": 2, "imgsz": (320, 480)}),
        ("yolo12n", {"imgsz": (320, 320)}),
        ("yolo26n", {"imgsz": (320, 320)}),
        ("yolo26n", {"imgsz": (320, 320), "nms": False}),
    ],
    ids=str,
)
def test_exports_give_the_same_trees_and_compile(yolo, family, export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CROWNCOUNT_CPU_PRECISION", "fp32")
    model = (
        make_untrained_model(yolo, family)
        if family in ("yolo12n", "yolo26n")
        else yolo(shutil.copy(get_shared_path(f"models/{family}-crowns.pt"), "."))
    )
    path = model.export(format="onnx", **export)
    height, width = export.get("imgsz", (640, 640))
    images = [draw_canopy(width, height, seed) for seed in range(3)]
    end_to_end = export.get("nms") is False
    options = {"imgsz": (height, width), "iou": 0.5, "agnostic_nms": True, "verbose": False}
    with BaseDetector(path, "cpu") as detector:
        assert detector._engine._runtimes[0]._models[detector.model.sha256].network.engine.box_branches
        assert detector.model.wide == (family == "yolov8n")  # the others have attention
        for image, result in detector.detect_many(images, iou=1 if end_to_end else 0.5):
            expected_boxes = model(image[..., ::-1], **options, nms=False if end_to_end else None)[0].boxes.xyxy.numpy()
            assert len(expected_boxes) and compute_f1(result.boxes, expected_boxes, 0.9) >= 0.98
    if family == "yolov8n":
        with BaseDetector(path, "cpu") as detector:
            for size in ((1024, 768), (1408, 1280)):  # the second uses a static-shape network
                mosaic = draw_canopy(*size, seed=0)
                expected_boxes = model(mosaic[..., ::-1], **options | {"imgsz": size[::-1], "max_det": 3000})[
                    0
                ].boxes.xyxy
                assert compute_f1(detector.detect(mosaic, scale=1).boxes, expected_boxes.numpy(), 0.9) >= 0.98
    core = openvino.Core()
    network = core.read_model(canonical.canonicalize_model(Model.load(path)).SerializeToString())
    batched = core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert np.allclose(batched(np.stack(images))[0][2, :5], batched(images[2][None])[0][0, :5], atol=0.01)
    pytest.importorskip("tensorrt_rtx")
    assert EngineCache(EngineSettings(data_dir=tmp_path), None).get_engine(detector.model, detector.model.wide).content
