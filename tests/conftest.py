import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from hypothesis import settings

from crowncount.engines.runtime import PADDING_VALUE
from crowncount.survey.detector import BaseDetector
from tests.support.images import ROOT
from tests.support.models import write_marker_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
SIMULATED_GPU = ROOT / "tests/support/simulated_gpu"


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Isolates the tests from the developer's settings and data."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("CROWNCOUNT_")]:
            patch.delenv(name)
        patch.setenv("CROWNCOUNT_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(scope="session")
def markers(tmp_path_factory):
    return write_marker_model(tmp_path_factory.mktemp("models") / "markers.onnx", gsd_m=0.1, crown_px=16)


@pytest.fixture(scope="session")
def marker_detector(markers):
    with BaseDetector(markers) as detector:
        yield detector


@pytest.fixture(scope="session")
def detector():
    with BaseDetector() as bundled:
        yield bundled


@pytest.fixture(scope="session")
def simulated_libraries(tmp_path_factory):
    pytest.importorskip("cuda.bindings.nvrtc")
    if not shutil.which("g++"):
        pytest.skip("the simulated GPU is built with g++")
    directory = tmp_path_factory.mktemp("simulated")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", SIMULATED_GPU / "libcuda.c", "-o", directory / "libcuda.so.1"], check=True
    )
    kernel = [f"-I{ROOT / 'engines/gpu'}", f"-DPADDING_VALUE={PADDING_VALUE}", SIMULATED_GPU / "launch.cpp"]
    subprocess.run(["g++", "-O2", "-shared", "-fPIC", *kernel, "-o", directory / "launch.so"], check=True)
    return directory


@pytest.fixture(scope="session")
def simulate_gpu(simulated_libraries, tmp_path_factory):
    """A factory for the environment in which a child process runs the GPU runtime on simulated libraries."""

    def simulate(count=1):
        faults = tmp_path_factory.mktemp("faults")
        env = {
            "PYTHONPATH": str(SIMULATED_GPU),
            "LD_LIBRARY_PATH": str(simulated_libraries),
            "SIMULATED_LIBRARIES": str(simulated_libraries),
            "SIMULATED_FAULTS": str(faults),
            "SIMULATED_GPUS": str(count),
            "SIMULATED_GPU_NAME": "Simulated A",
            "CROWNCOUNT_MAX_BATCH": "8",
        }
        builds = faults / "builds"
        return SimpleNamespace(
            env=env, faults=faults, builds=lambda: builds.exists() and builds.read_text().count("\n")
        )

    return simulate
