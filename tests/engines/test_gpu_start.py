"""The options and output of `build-engine`, on the simulated GPU."""

import os
import subprocess
import sys

import pytest

from tests.support.models import write_marker_model


@pytest.fixture
def gpu(simulate_gpu):
    return simulate_gpu()


@pytest.fixture
def run_build(gpu, tmp_path):
    model = write_marker_model(tmp_path / "markers.onnx", (64, 64), wide=True)
    env = os.environ | gpu.env | {"CROWNCOUNT_DATA_DIR": str(tmp_path / "data")}
    command = [sys.executable, "-m", "crowncount", "build-engine", model]
    return lambda *options: subprocess.run([*command, *options], env=env, capture_output=True, text=True)


def test_a_timing_cache_and_an_optimal_batch_size_reach_both_engines(run_build, gpu, tmp_path):
    (timing_cache := tmp_path / "timing_cache").write_bytes(b"timings;from an identical GPU;")
    built = run_build(
        "--timing-cache", timing_cache, "--save-timing-cache", tmp_path / "saved", "--max-batch=24", "--best-batch=12"
    )
    assert (tmp_path / "saved").read_bytes() == b"timings;from an identical GPU;timings;timings;"
    assert (gpu.faults / "builds").read_text().splitlines() == ["(12, 64, 64, 3)", "(2, 1472, 1472, 3)"]
    assert "JPEGs are decoded by nvImageCodec." in built.stdout
    assert "nvjpeg2k" not in built.stderr


def test_a_foreign_timing_cache_and_a_missing_decoder_are_named(run_build, gpu, tmp_path):
    (timing_cache := tmp_path / "timing_cache").write_bytes(b"something else")
    (gpu.faults / "no-decoder").touch()
    built = run_build("--timing-cache", timing_cache)
    assert "JPEGs are decoded by libjpeg-turbo." in built.stdout
    assert "Building without it" in built.stderr and "the CPU will" in built.stderr
