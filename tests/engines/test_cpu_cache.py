"""The cache of compiled and checked CPU engines."""

from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest

from crowncount.engines import cpu, cpu_cache, probe
from crowncount.engines.model import BUNDLED_MODEL, Model
from tests.support.models import write_marker_model


@pytest.fixture
def compile_spy(monkeypatch):
    monkeypatch.setattr(cpu, "compile_engine", spy := Mock(wraps=cpu.compile_engine))
    return spy


def run_probe(path, cache_directory, precision="fp32"):
    model = Model.load(path)
    with closing(cpu.CpuRuntime(precision=precision, cache_directory=cache_directory)) as runtime:
        runtime.load_model(model)
        return runtime.run_batch(0, model.sha256, probe.make_tiles(model, runtime.decode_images))


def test_second_load_compiles_nothing_and_gives_identical_output(tmp_path, compile_spy):
    assert np.array_equal(run_probe(BUNDLED_MODEL, tmp_path), run_probe(BUNDLED_MODEL, tmp_path))
    assert compile_spy.call_count == 1


def test_engine_is_not_reused_for_another_model_setting_or_processor(markers, tmp_path, monkeypatch):
    run_probe(markers, cache_directory := tmp_path / "cache")
    run_probe(write_marker_model(tmp_path / "other.onnx", (320, 320)), cache_directory)
    run_probe(markers, cache_directory, "float")
    monkeypatch.setattr(cpu_cache, "describe_platform", lambda: "another processor")
    run_probe(markers, cache_directory)
    assert len(list(cache_directory.iterdir())) == 4


@pytest.mark.parametrize(
    "corrupt", [lambda _: b"", lambda data: data[:-100], lambda data: data[:5000] + b"flip" + data[5004:]]
)
def test_corrupt_engine_is_rebuilt_once(markers, tmp_path, compile_spy, corrupt):
    expected = run_probe(markers, tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    for _ in range(2):
        assert np.array_equal(run_probe(markers, tmp_path), expected)
    assert compile_spy.call_count == 2


def test_unwritable_cache_does_not_fail_the_load(markers, tmp_path):
    (tmp_path / "file").touch()
    assert np.array_equal(run_probe(markers, tmp_path / "file" / "cache"), run_probe(markers, None))


def test_oldest_engine_is_evicted_when_the_cache_is_full(markers, tmp_path, monkeypatch):
    run_probe(markers, tmp_path)
    (oldest,) = tmp_path.iterdir()
    monkeypatch.setattr(cpu_cache, "_MAX_CACHE_BYTES", oldest.stat().st_size * 1.5)
    run_probe(markers, tmp_path, "float")
    assert len(list(tmp_path.iterdir())) == 1 and not oldest.exists()
