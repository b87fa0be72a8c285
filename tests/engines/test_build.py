"""Real builds, with TensorRT-RTX, which needs no GPU."""

import os
import subprocess
import sys

import pytest

from crowncount.engines.gpu.cache import EngineCache
from crowncount.engines.model import BUNDLED_MODEL, Model
from crowncount.engines.settings import EngineSettings
from tests.support.images import ROOT

pytest.importorskip("tensorrt_rtx")


def test_build_engine_compiles_the_bundled_model_once(tmp_path):
    env = os.environ | {"CROWNCOUNT_DATA_DIR": str(tmp_path), "CROWNCOUNT_DEVICE": "cpu"}
    command = [sys.executable, ROOT / "build_engine.py"]
    first, second = (subprocess.run(command, env=env, capture_output=True, text=True, check=True) for _ in range(2))
    engines = list(tmp_path.glob("engines/*.engine"))
    assert len(engines) == 1 + Model.load(BUNDLED_MODEL).wide
    assert all(f"Built: {engine}" in first.stdout and engine.stat().st_size > 5e6 for engine in engines)
    assert second.stdout.startswith("Already built")


def test_progress_is_reported_and_options_key_the_cache(tmp_path, markers):
    model, phases = Model.load(markers), set()

    def get_engine(**options):
        return EngineCache(
            EngineSettings(data_dir=tmp_path, **options), None, lambda *progress: phases.add(progress[0])
        ).get_engine(model)

    assert [get_engine().cached, get_engine().cached, get_engine(max_batch=2).cached] == [False, True, False]
    assert len(phases) > 2


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (9, 0), (12, 0)])
def test_the_kernel_compiles(capability):
    from crowncount.engines.gpu.kernel import compile_cubin

    assert b"cut_tiles" in compile_cubin(capability)
