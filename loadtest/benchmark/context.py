"""The inputs that every benchmark section receives, and helpers to time commands and write the report."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import httpx

from crowncount.survey.detector import BaseDetector
from loadtest import servers
from loadtest.benchmark.workload import Workload


class CommandResult(NamedTuple):
    seconds: float
    peak_mb: float
    stdout: str


@dataclass(frozen=True)
class BenchmarkContext:
    weights: Path  # the model file that the peers load
    model: Path  # the same model, as ONNX
    workload: Workload
    seconds: int
    reports: Path
    peer_python: Path
    on_gpu: bool
    peer_filter: str = ""  # a substring of the names of the peers to run

    def run_server(self) -> AbstractContextManager[servers.RunningServer]:
        return servers.run_crowncount(self.reports / "server.log", [self.model])

    def run_detect(self, *arguments: object) -> CommandResult:
        return run_timed(
            [sys.executable, "-m", "crowncount", "detect", "--model", str(self.model), *map(str, arguments)]
        )

    def write_table(self, title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Print a Markdown table, and add it to the report."""
        lines = [header, ["---"] * len(header), *([_format_cell(value) for value in row] for row in rows)]
        text = f"\n### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
        print(text, flush=True)
        with (self.reports / "benchmark.md").open("a") as report:
            report.write(text)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def run_timed(command: Sequence[str], env: Mapping[str, str] | None = None, cwd: Path | None = None) -> CommandResult:
    """Time a command. A small wrapper process starts it, since a child inherits its parent's peak RSS."""
    start_time = time.perf_counter()
    wrapper = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    wrapper += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    completed = subprocess.run(
        [sys.executable, "-c", wrapper, *command],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
    )
    if completed.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{completed.stderr[-2000:]}")
    return CommandResult(time.perf_counter() - start_time, int(completed.stderr.split()[-1]) / 1024, completed.stdout)


def create_fp32_detector(model: Path) -> BaseDetector:
    """Load the model on the CPU in FP32, as the reference for accuracy comparisons."""
    with patch.dict(os.environ, CROWNCOUNT_CPU_PRECISION="fp32"):
        return BaseDetector(model, "cpu")


def create_client(url: str) -> httpx.Client:
    return httpx.Client(base_url=url, timeout=900, trust_env=False, event_hooks={"response": [_raise_for_status]})


def _raise_for_status(response: httpx.Response) -> None:
    if response.is_error:
        raise RuntimeError(f"{response.url} returned {response.status_code}: {response.read()[:300]!r}")
