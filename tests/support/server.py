"""A real `crowncount serve` process."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import psutil

from loadtest.servers import find_free_port, get_http_status, parse_metric_values


def wait_until(condition, timeout_s=90, interval_s=0.02):
    """Poll `condition` until it is truthy, and return its value. `timeout_s` only stops a test that would hang."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition was not met before the timeout"
        time.sleep(interval_s)
    return value


class Server:
    """Detection needs no key unless `env` has an admin key, or sets CROWNCOUNT_NO_AUTH itself."""

    def __init__(self, directory, *arguments, env=None, command=(sys.executable, "-m", "crowncount"), cwd=None):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = directory / f"server-{self.port}.log"
        env = os.environ | {"CROWNCOUNT_DATA_DIR": str(directory / "data"), "CROWNCOUNT_DRAIN_S": "0"} | (env or {})
        env.setdefault("CROWNCOUNT_NO_AUTH", "CROWNCOUNT_ADMIN_KEY" not in env)
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "--port", str(self.port), *map(str, arguments)],
                env={name: str(value) for name, value in env.items()},
                stderr=log,
                cwd=cwd,
                process_group=0,
            )
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=False, limits=limits)

    def __enter__(self):
        try:
            wait_until(lambda: self.process.poll() is not None or "Ready " in self.log.read_text())
            assert self.process.poll() is None, self.log.read_text()
            self.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def wait_until_ready(self):
        """Each HTTP process connects to the engine separately, so send enough probes to reach all of them."""
        wait_until(lambda: all(self.get_status("/readyz") == 200 for _ in range(12)))

    def read_startup_error(self):
        """Return the log of a server that is expected to fail at startup."""
        try:
            assert self.process.wait(90) != 0
        finally:
            self.__exit__()
        return self.log.read_text()

    def get_status(self, path):
        return get_http_status(self.url + path)

    def detect(self, content, headers=None, **options):
        return self.http.post("/v1/detect", content=content, params=options, headers=headers)

    def read_metric(self, name, **labels):
        return sum(parse_metric_values(self.http.get("/metrics").text, name, **labels))

    def read_log_entries(self):
        return [json.loads(line) for line in self.log.read_text().splitlines() if line.startswith("{")]

    def find_children(self, role):
        pids = [entry["child"] for entry in self.read_log_entries() if role in entry.get("role", "")]
        return [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]

    def kill(self):
        """Kill every process at once, as a power failure would."""
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class WorkerProcess(Server):
    """A real `crowncount worker` process."""

    def __init__(self, directory, *arguments, env):
        directory.mkdir(exist_ok=True)
        self.log = directory / "worker.log"
        env = os.environ | {"CROWNCOUNT_DATA_DIR": directory / "data"} | env
        with self.log.open("wb") as log:
            command = [sys.executable, "-m", "crowncount", "worker", *arguments]
            env = {name: str(value) for name, value in env.items()}
            self.process = subprocess.Popen(command, env=env, stderr=log, process_group=0)

    def wait_until_ready(self):
        pass
