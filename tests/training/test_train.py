"""Real training runs, on tiny images."""

import json
import sys

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from crowncount.cli import main
from crowncount.engines.cpu_network import openvino
from crowncount.engines.gpu.cache import EngineCache
from crowncount.engines.graph.canonical import canonicalize_model
from crowncount.engines.graph.sparse_head import SparseHead
from crowncount.engines.model import BUNDLED_MODEL, Model
from crowncount.engines.settings import EngineSettings
from crowncount.errors import BadInput
from crowncount.training.architectures import Architecture
from crowncount.training.convert import convert
from crowncount.training.dataset import load
from crowncount.training.fitting.run_directory import RunDirectory
from crowncount.training.fitting.trainer import Trainer
from crowncount.training.networks.checkpoints import load_checkpoint
from crowncount.training.networks.learner import compute_lr_factor
from crowncount.training.plan import TrainingPlan
from crowncount.training.recipe import Recipe, load_recipe
from tests.support.server import Server

ARCHITECTURES = ["yolov8n-cmea-dpsa", "yolo11-oam"]


def run_train(data, output_directory, *options, arch="yolov8n"):
    """The command's exit status."""
    with pytest.raises(SystemExit) as exit:
        main(
            [
                "train",
                "--arch",
                arch,
                "--data",
                str(data),
                "--out",
                str(output_directory),
                "--imgsz",
                "96",
                *map(str, options),
            ]
        )
    return exit.value.code


def read_events(output_directory):
    return [json.loads(line) for line in (output_directory / "progress.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def runs(discs, tmp_path_factory):
    directories = {arch: tmp_path_factory.mktemp("runs") / arch for arch in ARCHITECTURES}
    before = sorted(discs.rglob("*"))
    for arch, output_directory in directories.items():
        options = ["--recipe", "finetune", "--epochs", 3, "--batch", 4, "--validations", 1, "--from-scratch"]
        assert run_train(discs, output_directory, *options, "--device", "cpu", arch=arch) == 0
    assert sorted(discs.rglob("*")) == before, "nothing is written beside the data"
    return directories


@pytest.fixture(scope="module")
def trained_model(discs, tmp_path_factory):
    recipe = Recipe(epochs=1, batch=8, imgsz=96, lr=0.004, augment={"flip": "all"})
    plan = TrainingPlan.from_dataset(Architecture.from_name("yolov8n-cmea-dpsa"), recipe, load(discs))
    plan.train.extend(plan.train * 99)  # one long epoch, to avoid a checkpoint at every other step
    return Trainer(plan, RunDirectory(tmp_path_factory.mktemp("learned")), "discs", device="cpu").run()


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_model_describes_itself_and_progress_can_be_read(runs, arch):
    model, log = Model.load(runs[arch] / "model.onnx"), read_events(runs[arch])
    assert (model.name, model.classes, model.width) == (arch, ("oak", "pine"), 96)
    assert model.crown_px * model.gsd_m == pytest.approx(3.1, abs=0.02)  # the largest discs, in metres
    assert [event["event"] for event in log] == ["started", "epoch", "epoch", "epoch", "warning", "warning", "finished"]
    assert [(event["epoch"], event["val"] is not None) for event in log[1:4]] == [(1, False), (2, False), (3, True)]
    assert "crowns of oak, pine. Do not rely on that count" in log[-3]["message"]
    assert "The scores mean little: the val split is small (images: 8," in log[-2]["message"]
    assert (model.confidence, model.iou) == (log[-1]["confidence"], log[-1]["iou"])


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_export_agrees_with_the_network_in_any_batch(runs, arch, tmp_path):
    checkpoint = load_checkpoint(runs[arch] / "model.pt")
    patches = torch.rand(3, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    tiles = torch.nn.functional.interpolate(patches, scale_factor=16) * torch.tensor([1, 0.05, 0.3]).view(3, 1, 1, 1)
    with torch.no_grad():
        for _ in range(100):  # until its batch statistics converge, the output is the same for every image
            checkpoint.network(tiles)
        checkpoint.save(tmp_path / "settled.pt")
        expected = checkpoint.network.eval()(tiles)[0].numpy()
    convert(tmp_path / "settled.pt", tmp_path / "settled.onnx")
    exported = openvino.Core().compile_model(tmp_path / "settled.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert np.abs(expected[0] - expected[1]).max() > 1
    np.testing.assert_allclose(exported(tiles.numpy())[0], expected, atol=0.05)
    np.testing.assert_allclose(exported(tiles[1:2].numpy())[0], expected[1:2], atol=0.05)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_model_compiles_to_a_tensorrt_engine(runs, arch, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    cache = EngineCache(EngineSettings(data_dir=tmp_path, max_batch=4, optimization_level=0), None, lambda *_: None)
    assert not cache.get_engine(Model.load(runs[arch] / "model.onnx")).cached
    assert next(tmp_path.glob("engines/*.engine")).stat().st_size > 5e6


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_levels_of_the_head_are_exported_from_fine_to_coarse(runs, arch):
    head = SparseHead.split_model(canonicalize_model(Model.load(runs[arch] / "model.onnx")))
    assert [len(branch.layers[0][0]) // 9 for branch in head.branches] == [64, 128, 256]


def test_models_are_served_and_the_trained_one_counts_correctly(runs, trained_model, discs, tmp_path):
    models = [option for output_directory in runs.values() for option in ("--model", output_directory / "model.onnx")]
    samples = load(discs).split("val")
    with Server(tmp_path, "--model", trained_model, *models) as server:
        for arch in ARCHITECTURES:
            assert server.detect(samples[0].image.read_bytes(), model=arch).json()["model"]["name"] == arch
        counts = [list(server.detect(sample.image.read_bytes()).json()["counts"].values()) for sample in samples]
    expected = [np.bincount(sample.labels, minlength=2) for sample in samples]
    assert np.abs(np.subtract(counts, expected)).sum() <= 0.1 * np.sum(expected)


def test_int8_is_calibrated_given_enough_crowns_and_the_model_stays_trainable(trained_model, runs):
    assert read_events(trained_model.parent)[-1]["speed"][0].startswith("INT8 on the CPU:")
    assert "not tried" in read_events(runs["yolo11-oam"])[-1]["speed"][0]
    assert load_checkpoint(trained_model).classes == ["oak", "pine"]


def test_resumed_run_ends_with_the_weights_of_an_uninterrupted_one(discs, tmp_path):
    def build_trainer(name, listener=None, **overrides):
        recipe = load_recipe("cmea-dpsa", {"epochs": 2, "imgsz": 64, "validations": 1} | overrides)
        plan = TrainingPlan.from_dataset(Architecture.from_name("yolov8n-cmea-dpsa"), recipe, load(discs))
        return Trainer(plan, RunDirectory(tmp_path / name, listener), "discs", device="cpu")

    def interrupt(event):
        if event["event"] == "epoch":
            with pytest.raises(BadInput, match="Another training run"):
                build_trainer("broken").run(resume=True)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_trainer("broken", interrupt).run()
    assert read_events(tmp_path / "broken")[-1]["event"] == "stopped"
    with pytest.raises(BadInput, match="Pass `resume`"):
        build_trainer("broken").run()
    with pytest.raises(BadInput, match=r"differ .*: lr"):
        build_trainer("broken", lr=0.5).run(resume=True)

    with pytest.raises(BadInput, match=r"differ .*: weights"):
        build_trainer("broken").run(tmp_path / "broken/last.pt", resume=True)

    build_trainer("broken").run(resume=True)
    build_trainer("whole").run()
    resumed, uninterrupted = (
        load_checkpoint(tmp_path / name / "model.pt").network.state_dict() for name in ("broken", "whole")
    )
    floats = [name for name, weight in uninterrupted.items() if weight.is_floating_point()]
    torch.testing.assert_close(
        [resumed[name] for name in floats], [uninterrupted[name] for name in floats], rtol=0, atol=0
    )
    assert [event["epoch"] for event in read_events(tmp_path / "broken") if event["event"] == "epoch"] == [1, 2]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_onnx_file_is_a_checkpoint_too(runs, arch):
    original, recovered = (load_checkpoint(runs[arch] / name) for name in ("model.pt", "model.onnx"))
    assert (recovered.classes, recovered.imgsz, recovered.metadata) == (
        original.classes,
        original.imgsz,
        original.metadata,
    )
    torch.testing.assert_close(recovered.network.state_dict(), original.network.state_dict(), rtol=2e-3, atol=1e-4)
    if arch == "yolov8n-cmea-dpsa":
        assert (runs[arch] / "model.onnx").stat().st_size < 0.6 * (runs[arch] / "model.pt").stat().st_size


def test_a_checkpoint_of_format_1_opens_with_silu(runs, tmp_path):
    content = torch.load(runs["yolov8n-cmea-dpsa"] / "model.pt")
    del content["activation"]
    torch.save(content | {"crowncount": 1}, tmp_path / "old.pt")
    network = load_checkpoint(tmp_path / "old.pt").network
    assert isinstance(network.model[0].act, torch.nn.SiLU)
    torch.testing.assert_close(network.state_dict(), content["weights"], rtol=0, atol=0)


def test_run_starts_from_the_bundled_model_by_default_and_stops_at_its_time_limit(discs, tmp_path):
    with pytest.raises(SystemExit):
        options = ["--imgsz", "160", "--minutes", "1e-6", "--rename", "oak=banana"]
        main(["train", "--data", str(discs), "--out", str(tmp_path), *options])
    assert Model.load(tmp_path / "model.onnx").gsd_m == Model.load(BUNDLED_MODEL).gsd_m
    assert [event["epoch"] for event in read_events(tmp_path) if event["event"] == "epoch"] == [1]
    bundled, tuned = (load_checkpoint(path).network for path in (BUNDLED_MODEL, tmp_path / "model.onnx"))
    assert (tuned.architecture, tuned.activation) == (bundled.architecture, bundled.activation)
    torch.testing.assert_close(tuned.model[9].cv1.conv.weight, bundled.model[9].cv1.conv.weight, rtol=0, atol=0.01)


def test_recipe_can_fix_the_thresholds_and_use_count_feedback(discs, tmp_path):
    recipe = Recipe(epochs=1, batch=4, imgsz=96, fallback="oak", confidence=0.3, iou=0.45, count_feedback=6)
    plan = TrainingPlan.from_dataset(Architecture.from_name("yolov8n-cmea-dpsa"), recipe, load(discs))
    model = Model.load(Trainer(plan, RunDirectory(tmp_path), "discs", device="cpu").run(BUNDLED_MODEL))
    assert (model.confidence, model.iou) == (0.3, 0.45)


def test_a_finished_run_is_never_overwritten(runs, discs, capsys):
    output_directory = runs["yolo11-oam"]
    before = {path: path.stat().st_mtime_ns for path in output_directory.glob("[!.]*")}
    assert run_train(discs, output_directory) == run_train(discs, output_directory, "--resume") == 2
    assert "finished model" in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in output_directory.glob("[!.]*")}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--epochs", 0], "epochs"),
        (["--recipe", "quick"], "finetune"),
        (["--without", "asff"], "no part"),
        (["--device", "cuda:99"], "no device"),
        (["--weights", "yolov8n.pt"], "does not exist"),
        (["--weights", "yolov8n.pt", "--from-scratch"], "not both"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(discs, tmp_path, capsys, options, cause):
    assert run_train(discs, tmp_path / "out", *options) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_weights_of_another_family_are_refused(runs, discs, tmp_path, capsys):
    assert run_train(discs, tmp_path / "out", "--weights", runs["yolo11-oam"] / "model.pt") == 2
    assert "fits yolov8n" in capsys.readouterr().err


def test_diverged_run_reports_failure_and_writes_no_model(discs, tmp_path):
    assert run_train(discs, tmp_path, "--lr", 1e30) == 2
    assert "diverged" in read_events(tmp_path)[-1]["message"]
    assert not (tmp_path / "model.onnx").exists()


def test_without_the_extra_the_command_says_how_to_install_it(discs, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    assert run_train(discs, tmp_path) == 1
    assert ".[train]" in capsys.readouterr().err


def test_the_learning_rate_warms_up_and_decays():
    cosine, linear = Recipe(warmup=0), Recipe(warmup=0.1, schedule="linear")
    assert [compute_lr_factor(cosine, progress) for progress in (0, 0.5, 1)] == pytest.approx([1, 0.505, 0.01])
    assert [compute_lr_factor(linear, progress) for progress in (0, 0.05, 0.75)] == pytest.approx([0, 0.47525, 0.2575])
