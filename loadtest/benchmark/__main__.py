import platform
import shutil
import tempfile
from collections.abc import Callable
from enum import StrEnum, auto
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated

import typer

from crowncount.conversion import ensure_onnx
from crowncount.engines.hardware import choose_gpus, count_usable_cores
from crowncount.engines.settings import EngineSettings
from loadtest.benchmark import accuracy, comparison, engine, host, interfaces, memory, mosaics
from loadtest.benchmark.context import BenchmarkContext
from loadtest.benchmark.workload import Workload

_LIBRARIES = ("openvino", "tensorrt", "nvidia-nvimgcodec", "rasterio", "fastapi", "uvicorn", "ultralytics", "torch")


class BenchmarkSection(StrEnum):
    tiles = auto()
    frames = auto()
    hectares = auto()
    agreement = auto()
    host = auto()
    mosaics = auto()
    seams = auto()
    wide = auto()
    memory = auto()
    engines = auto()


def main(
    weights: Annotated[Path, typer.Argument(exists=True, help="A model. The peers on PyTorch need a .pt file.")],
    images: Annotated[Path, typer.Argument(exists=True, help="A directory of real images.")],
    part: Annotated[list[BenchmarkSection] | None, typer.Option(help="May repeat. Default: tiles and frames.")] = None,
    onnx: Annotated[
        Path | None, typer.Option(exists=True, help="The .pt model as ONNX, to save converting it.")
    ] = None,
    other: Annotated[list[Path] | None, typer.Option(help="More models, for the part `engines`.")] = None,
    baseline: Annotated[Path | None, typer.Option(exists=True, help="Another checkout, for `hectares`.")] = None,
    seconds: Annotated[int, typer.Option(help="For each load. The soak runs for as many minutes.")] = 10,
    peers: Annotated[str, typer.Option(help="Only the peers whose names contain this, such as OpenVINO.")] = "",
    peer_python: Annotated[
        str, typer.Option(help="A Python that has the peers' libraries.")
    ] = ".venv-peers/bin/python",
    reports: Path = Path("reports"),
) -> None:
    """Benchmark crowncount against its peers. Run it on an idle machine."""
    if not shutil.which("wrk"):
        raise SystemExit("The benchmark applies load with wrk. Install it first.")
    reports.mkdir(parents=True, exist_ok=True)
    gpus = choose_gpus(EngineSettings.resolve().device)
    machine = ", ".join(
        [f"{count_usable_cores()} cores", *(gpu.name for gpu in gpus), f"Python {platform.python_version()}"]
    )
    versions = sorted(
        {f"{package.name} {package.version}" for package in distributions() if package.name.startswith(_LIBRARIES)}
    )
    (reports / "benchmark.md").write_text(f"{weights.name} on {machine}\n\n{', '.join(versions)}\n")

    sections: dict[BenchmarkSection, Callable[[BenchmarkContext], None]] = {
        BenchmarkSection.tiles: comparison.benchmark_tiles,
        BenchmarkSection.frames: comparison.benchmark_frames,
        BenchmarkSection.hectares: lambda context: mosaics.benchmark_hectares(context, baseline),
        BenchmarkSection.agreement: accuracy.benchmark_agreement,
        BenchmarkSection.host: host.benchmark_host,
        BenchmarkSection.mosaics: mosaics.benchmark_mosaics,
        BenchmarkSection.seams: mosaics.benchmark_seams,
        BenchmarkSection.wide: interfaces.benchmark_interfaces,
        BenchmarkSection.memory: memory.benchmark_memory,
        BenchmarkSection.engines: lambda context: engine.benchmark_engines(
            context, [context.model, *map(ensure_onnx, other or ())]
        ),
    }
    python = Path(shutil.which(peer_python) or peer_python).absolute()
    with tempfile.TemporaryDirectory() as temp_directory:
        workload = Workload(images, Path(temp_directory))
        model = onnx or ensure_onnx(weights)
        context = BenchmarkContext(weights.absolute(), model, workload, seconds, reports, python, bool(gpus), peers)
        for section in part or [BenchmarkSection.tiles, BenchmarkSection.frames]:
            sections[section](context)


if __name__ == "__main__":
    typer.run(main)
