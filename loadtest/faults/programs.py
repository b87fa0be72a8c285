"""The servers of a trial. Each listens on a loopback port, and can be stopped and restarted."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from obstore.exceptions import BaseError
from obstore.store import S3Store

from loadtest.servers import find_free_port, run_server

_S3_STARTUP_TIMEOUT_S = 120


class Replica:
    def __init__(self, env: Mapping[str, str], logs: Path) -> None:
        self.port = find_free_port()
        self._env, self._logs = env, logs
        self._stack = ExitStack()
        self._start_count = 0

    def start(self) -> None:
        self._start_count += 1
        self._log = self._logs / f"replica-{self.port}-{self._start_count}.log"
        command = [sys.executable, "-m", "crowncount", "serve", "--host", "127.0.0.1", "--port", str(self.port)]
        self.process = self._stack.enter_context(
            run_server(command, self.port, "/readyz", self._env, self._log)
        ).process

    def stop(self) -> None:
        self._stack.close()

    def kill_child(self, role: str) -> None:
        entries = (json.loads(line) for line in self._log.read_text().splitlines() if line.startswith("{"))
        os.kill([entry["child"] for entry in entries if role in entry.get("role", "")][-1], signal.SIGKILL)

    def measure_memory_mb(self) -> float:
        """Return the proportional set size, summed over the replica's processes."""
        with suppress(psutil.NoSuchProcess):
            supervisor = psutil.Process(self.process.pid)
            return (
                sum(process.memory_full_info().pss for process in (supervisor, *supervisor.children(recursive=True)))
                / 2**20
            )
        return 0


class NginxProxy:
    """A load balancer with retries disabled, so that it hides no failed request."""

    def __init__(self, directory: Path) -> None:
        self.port = find_free_port()
        self._directory = directory

    @contextmanager
    def run_server(self, replicas: Sequence[Replica]) -> Iterator[None]:
        self._write_config(replicas)
        command = ["nginx", "-p", str(self._directory), "-c", "nginx.conf", "-e", "stderr"]
        with run_server(command, self.port, "/readyz", {}, self._directory / "nginx.log") as server:
            self._process = server.process
            yield

    def set_upstreams(self, replicas: Sequence[Replica]) -> None:
        self._write_config(replicas)
        self._process.send_signal(signal.SIGHUP)

    def _write_config(self, replicas: Sequence[Replica]) -> None:
        servers = " ".join(f"server 127.0.0.1:{replica.port} max_fails=0;" for replica in replicas)
        (self._directory / "nginx.conf").write_text(f"""
            daemon off; pid nginx.pid; events {{}}
            http {{
                access_log off;
                upstream replicas {{ {servers} keepalive 32; }}
                server {{
                    listen 127.0.0.1:{self.port};
                    client_max_body_size 0; proxy_request_buffering off; proxy_buffering off;
                    proxy_http_version 1.1; proxy_set_header Connection ""; proxy_set_header Host $http_host;
                    proxy_next_upstream off;
                    location / {{ proxy_pass http://replicas; }}
                }}
            }}""")


class PostgresServer:
    """Debian's PostgreSQL, run as the user `postgres` because it cannot run as root."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._port = directory, find_free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self._port}/postgres"
        directory.mkdir()
        shutil.chown(directory, "postgres")
        self._run_program("initdb", "--auth=trust", "--no-sync", "--encoding=UTF8")

    def start(self) -> None:
        options = f"-h 127.0.0.1 -p {self._port} -k ''"
        self._run_program("pg_ctl", "start", "--wait", "--log=server.log", "--options", options)

    def stop(self) -> None:
        """Stop the server as a crash would, with no checkpoint and no orderly disconnect."""
        if (self._directory / "postmaster.pid").exists():
            self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def _run_program(self, name: str, *arguments: str) -> None:
        command = [max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}")), "--pgdata", self._directory, *arguments]
        subprocess.run(command, user="postgres", cwd=self._directory, check=True, stdout=subprocess.DEVNULL)  # type: ignore[arg-type]


@contextmanager
def mount_tmpfs(directory: Path, size_mb: int) -> Iterator[None]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size_mb}m", "tmpfs", directory], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


@contextmanager
def run_seaweedfs() -> Iterator[tuple[dict[str, str], S3Store]]:
    """Run an S3 server with the bucket `forest`. Yields the service's variables for it, and a client."""
    port = find_free_port()
    key, secret, endpoint = "tester", "not-a-secret", f"http://127.0.0.1:{port}"
    identity = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = [
            f"-{role}.port{kind}={find_free_port()}" for role in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports += [f"-s3.port={port}", f"-s3.port.grpc={find_free_port()}", "-s3.port.iceberg=0"]
        local = ["-ip=127.0.0.1", "-master.telemetry=false", "-master.peers=none", f"-dir={directory}"]
        local += [f"-filer.localSocket={directory}/filer.sock", f"-s3.localSocket={directory}/s3.sock"]
        small = ["-master.volumeSizeLimitMB=64", "-volume.max=30", "-volume.minFreeSpace=0"]
        command = ["weed", "server", "-s3", "-s3.config=s3.json", *ports, *local, *small]
        process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            credentials: Any = {"endpoint": endpoint, "access_key_id": key, "secret_access_key": secret}
            client = S3Store(
                "forest", config=credentials, client_options={"allow_http": True}, retry_config={"max_retries": 0}
            )
            _wait_for_bucket(client)
            env = {f"CROWNCOUNT_S3_{name.upper()}": value for name, value in credentials.items()}
            yield env | {"CROWNCOUNT_S3_BUCKET": "forest"}, client
        finally:
            process.kill()
            process.wait()


def _wait_for_bucket(client: S3Store) -> None:
    """SeaweedFS creates the bucket when an administrator first writes to it."""
    deadline = time.monotonic() + _S3_STARTUP_TIMEOUT_S
    while time.monotonic() < deadline:
        with suppress(BaseError):
            client.put("hello", b"hello")
            return
        time.sleep(0.1)
    raise RuntimeError("SeaweedFS did not start.")
