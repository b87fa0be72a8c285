"""Runs a local server for the duration of a measurement."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from crowncount.engines.settings import EngineSettings

_STARTUP_TIMEOUT_S = 900  # an engine may have to be built


class RunningServer(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]
    startup_s: float


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def run_server(
    command: Sequence[str], port: int, readiness_path: str, env: Mapping[str, str], log: Path
) -> Iterator[RunningServer]:
    url, start_time = f"http://127.0.0.1:{port}", time.monotonic()
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output:
        process = subprocess.Popen(command, env={**os.environ, **env}, stdout=output, stderr=output, process_group=0)
    try:
        while get_http_status(url + readiness_path) != 200:
            if process.poll() is not None or time.monotonic() - start_time > _STARTUP_TIMEOUT_S:
                raise RuntimeError(f"The server did not start:\n{log.read_text(errors='replace')[-2000:]}")
            time.sleep(0.05)
        yield RunningServer(url, process, time.monotonic() - start_time)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def run_crowncount(
    log: Path, models: Sequence[Path] = (), env: Mapping[str, str] | None = None, module: str = "crowncount"
) -> Iterator[RunningServer]:
    """Run `serve` with a temporary data directory. It shares the user's engine cache, to avoid a rebuild."""
    port = find_free_port()
    command = [sys.executable, "-m", module, "serve", "--host", "127.0.0.1", "--port", str(port)]
    command += [part for model in models for part in ("--model", str(model))]
    engines = EngineSettings.resolve().data_dir.absolute() / "engines"
    engines.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as data_dir:
        Path(data_dir, "engines").symlink_to(engines)
        env = {"CROWNCOUNT_DATA_DIR": data_dir, **(env or {})}
        env = {"CROWNCOUNT_NO_AUTH": str("CROWNCOUNT_ADMIN_KEY" not in env), **env}  # with a key, clients send it
        with run_server(command, port, "/readyz", env, log) as server:
            yield server


def get_http_status(url: str) -> int | None:
    try:
        return httpx.get(url, trust_env=False, verify=False).status_code  # plain HTTP: loading certificates is slow
    except httpx.TransportError:
        return None


def parse_metric_values(exposition: str, name: str, **labels: str) -> list[float]:
    return [
        sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
