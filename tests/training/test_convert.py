import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from crowncount.engines.cpu_network import openvino
from crowncount.engines.graph.canonical import canonicalize_model
from crowncount.engines.model import Model
from crowncount.errors import BadInput, BadModel
from crowncount.training.convert import convert
from crowncount.training.networks.checkpoints import DetectionModel, load_checkpoint

STOCK = Path(__file__).parents[3] / "shared/models/yolov8n-crowns.pt"


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def save_ultralytics_checkpoint(layout, path):
    torch.manual_seed(0)
    network = DetectionModel(layout, nc=2, verbose=False)
    network.names = {0: "oak", 1: "érable"}
    with torch.no_grad():
        for _ in range(30):  # with its first batch statistics, a network gives the same output for every image
            network(torch.rand(2, 3, 64, 64))
    torch.save({"model": None, "ema": network.half(), "train_args": {"imgsz": 90}}, path)
    return network.float().eval()


def run_converter(source, target, home):
    environment = os.environ | {"HOME": str(home), "XDG_CONFIG_HOME": str(home), "YOLO_CONFIG_DIR": str(home)}
    command = [sys.executable, "-P", "-m", "crowncount.training.convert", source, target]
    return subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True)


@pytest.mark.parametrize("layout", ["yolov8n.yaml", "yolo11n.yaml", "yolo26n.yaml"])
def test_each_family_converts_at_its_own_size_with_a_dynamic_batch(layout, tmp_path):
    network = save_ultralytics_checkpoint(layout, tmp_path / "ranger's yolov5n.pt")
    convert(tmp_path / "ranger's yolov5n.pt", tmp_path / "out.onnx")

    model = Model.load(tmp_path / "out.onnx")
    assert (model.classes, model.width, model.height, model.gsd_m) == (("oak", "érable"), 96, 96, None)
    metadata = {entry.key: entry.value for entry in model.read_graph().metadata_props}
    assert metadata["architecture"] == layout.removesuffix(".yaml")
    with pytest.raises(BadModel, match=r"Supply the \.pt file"):
        load_checkpoint(model.path)
    assert canonicalize_model(model).opset_import[0].version == 17
    tiles = torch.rand(3, 3, 96, 96)
    network.end2end = False
    exported = openvino.Core().compile_model(model.path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(exported(tiles.numpy())[0], network(tiles)[0].detach(), rtol=1e-3, atol=1e-4)


def test_the_command_writes_its_output_and_nothing_else(tmp_path):
    save_ultralytics_checkpoint("yolov8n.yaml", tmp_path / "in.pt")
    (tmp_path / "home").mkdir()
    process = run_converter(tmp_path / "in.pt", tmp_path / "out/model.onnx", tmp_path / "home")
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"in.pt", "model.onnx"}


def test_pickled_code_is_refused_in_one_line_and_never_runs(tmp_path):
    marker = tmp_path / "touched"
    torch.save({"model": FileCreatingPickle(marker)}, tmp_path / "in.pt")
    process = run_converter(tmp_path / "in.pt", tmp_path / "out.onnx", tmp_path)
    assert process.returncode == 2
    assert len(process.stderr.splitlines()) == 1
    assert "holds code" in process.stderr
    assert not marker.exists()

    torch.load(tmp_path / "in.pt", weights_only=False)
    assert marker.exists(), "an ordinary load runs the pickle, so the check above means something"


def test_pickled_code_in_the_old_file_format_never_runs(tmp_path):
    torch.save(FileCreatingPickle(tmp_path / "touched"), tmp_path / "in.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(BadModel):
        load_checkpoint(tmp_path / "in.pt")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("content", [b"", b"not a checkpoint", b"PK\x03\x04cut short"])
def test_a_damaged_file_is_refused(content, tmp_path):
    (tmp_path / "in.pt").write_bytes(content)
    with pytest.raises(BadModel, match="damaged"):
        load_checkpoint(tmp_path / "in.pt")


def test_a_missing_file_with_a_stock_name_is_not_fetched(tmp_path):
    with pytest.raises(BadModel, match="does not exist"):
        load_checkpoint(tmp_path / "yolov8n.pt")


def test_other_tasks_and_bare_weights_are_refused(tmp_path):
    torch.save({"model": DetectionModel("yolov8n-seg.yaml", verbose=False)}, tmp_path / "masks.pt")
    torch.save({"weight": torch.ones(1)}, tmp_path / "bare.pt")
    for name in ("masks.pt", "bare.pt"):
        with pytest.raises(BadModel, match="Supply a YOLOv8"):
            load_checkpoint(tmp_path / name)


def test_the_input_is_never_overwritten(tmp_path):
    with pytest.raises(BadInput, match=r"must be an \.onnx"):
        convert(tmp_path / "in.pt", tmp_path / "in.pt")


@pytest.mark.skipif(not STOCK.exists(), reason="the stock models are not beside the checkout")
def test_a_checkpoint_from_ultralytics_own_trainer_loads():
    checkpoint = load_checkpoint(STOCK)
    assert (checkpoint.classes, checkpoint.imgsz) == (["tree", "banana"], (640, 640))
