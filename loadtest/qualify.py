"""Checks the correctness and speed of the service on this machine: `python -m loadtest.qualify --help`.

Each step is a command with a timeout. A failed step does not stop the later ones. The report is rewritten after each
step, with the latest outcome of every step that has been run.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import psutil
import typer

from crowncount.engines.hardware import choose_gpus, count_usable_cores
from crowncount.engines.model import BUNDLED_MODEL
from crowncount.engines.settings import EngineSettings

_ROOT = Path(__file__).parents[1]
_STEP_TIMEOUT_S, _SHUTDOWN_TIMEOUT_S = 520, 20
_PLAIN_TRACEBACKS = {"TYPER_STANDARD_TRACEBACK": "1"}
_SUMMARY_LINE = re.compile(
    r"^(Built|Already built|JPEGs are|Pausing:|Continuous:|\d+ passed).*|(PASSED|FAILED|Mean GPU).*"
)


class QualificationStep(StrEnum):
    build = "build"
    build_bundled = "build-bundled"
    contract = "contract"
    agreement = "agreement"
    load_tiles = "load-tiles"
    load_frames = "load-frames"
    tiles = "tiles"
    frames = "frames"


def main(
    images: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A directory of real images of trees.")],
    step: Annotated[list[QualificationStep] | None, typer.Option(help="May repeat. Default: all, in order.")] = None,
    model: Annotated[Path, typer.Option(exists=True, help="The model to time.", show_default=False)] = BUNDLED_MODEL,
    weights: Annotated[Path | None, typer.Option(exists=True, help="The same as a .pt file, for the peers.")] = None,
    timing_cache: Annotated[Path | None, typer.Option(exists=True, help="From the same GPU model.")] = None,
    peer_python: Annotated[
        str, typer.Option(help="A Python that has the peers' libraries.")
    ] = ".venv-peers/bin/python",
    seconds: Annotated[int, typer.Option(min=1, help="For each load. Locust runs six times as long.")] = 10,
    reports: Path = Path("reports"),
) -> None:
    """Build, check and time the service on this machine. Agreement is checked with the bundled model."""
    on_gpu = bool(choose_gpus(EngineSettings.resolve().device))
    build = ["crowncount", "build-engine"]
    locust = ["loadtest.run", f"--model={model}", f"--seconds={6 * seconds}"]
    timing = [f"--seconds={seconds}", f"--peer-python={peer_python}"]
    comparison = ["loadtest.benchmark", str(weights or model), str(images), *timing]
    if weights:
        comparison.append(f"--onnx={model}")
    contract = ["pytest", "-q", "-p", "no:cacheprovider", str(_ROOT / "tests/engines/test_runtime_contract.py")]
    commands = {
        QualificationStep.build: [*build, str(model), *([f"--timing-cache={timing_cache}"] if timing_cache else [])],
        QualificationStep.build_bundled: build,
        QualificationStep.contract: [*contract, "-k", "gpu" if on_gpu else "not gpu and not simulated"],
        QualificationStep.agreement: ["loadtest.benchmark", str(BUNDLED_MODEL), str(images), "--part=agreement"],
        QualificationStep.load_tiles: locust,
        # A frame takes about a second on every core, so a CPU cannot serve 100 users within the latency limit.
        QualificationStep.load_frames: [
            *locust,
            "--frames",
            f"--users={100 if on_gpu else max(count_usable_cores() // 2, 1)}",
        ],
        QualificationStep.tiles: [*comparison, "--part=tiles", "--part=engines"]
        if on_gpu
        else [*comparison, "--part=tiles"],
        QualificationStep.frames: [*comparison, "--part=frames"],
    }
    failed = []
    for current_step in step or QualificationStep:
        directory = reports / "qualify" / current_step
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        typer.echo(f"{current_step}: ", nl=False)
        if current_step in (QualificationStep.build, QualificationStep.build_bundled) and not on_gpu:
            outcome, details = "not needed", "There is no GPU, and the CPU has no engines to build."
        else:
            outcome, details = run_step([sys.executable, "-m", *commands[current_step]], directory, _STEP_TIMEOUT_S)
        typer.echo(outcome)
        if outcome.startswith("FAILED"):
            failed.append(current_step)
        (directory / "section.md").write_text(f"## {current_step}: {outcome}\n\n{details.strip()}\n")
        sections = [
            file.read_text()
            for other_step in QualificationStep
            if (file := directory.parent / other_step / "section.md").exists()
        ]
        (reports / "qualify.md").write_text("\n".join(["# Qualification\n", *sections]))
    typer.echo(f"The report is {reports / 'qualify.md'}.")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


def run_step(command: list[str], directory: Path, timeout_s: float) -> tuple[str, str]:
    """Run a command, with its log and reports in `directory`. Return its outcome and its section of the report."""
    if command[2].startswith("loadtest."):
        command = [*command, f"--reports={directory}"]
    start_time, log = time.monotonic(), directory / "output.log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | _PLAIN_TRACEBACKS)
    try:
        status = "FAILED after" if process.wait(timeout_s) else "passed in"
    except subprocess.TimeoutExpired:
        status = "FAILED: stopped after"
        _stop_process_tree(process)
    lines = log.read_text(errors="replace").splitlines()
    summary_lines = [match[0] for line in lines if (match := _SUMMARY_LINE.search(line))]
    if status != "passed in":
        summary_lines += ["The end of its output:", *(line for line in lines[-20:] if not line.startswith("|"))]
    tables = directory / "benchmark.md"
    details = tables.read_text() if tables.exists() else ""
    if summary_lines:
        details += "\n```\n" + "\n".join(summary_lines) + "\n```"
    return f"{status} {time.monotonic() - start_time:.0f} s", details


def _stop_process_tree(process: subprocess.Popen[bytes]) -> None:
    """Stop a step and all its descendants, since a leftover server would distort the next step's measurements."""
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SHUTDOWN_TIMEOUT_S)
    process.kill()
    process.wait()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, _SHUTDOWN_TIMEOUT_S)


if __name__ == "__main__":
    typer.run(main)
