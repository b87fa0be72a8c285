"""Benchmarks a fleet that surveys a bucket: `python -m loadtest.benchmark.fleet [--mosaics N] [--only SECTION]`.

It runs PostgreSQL, SeaweedFS, one replica and its workers on loopback, and needs root and `.ci/install-stores`. The
mosaics are drawn, and are submitted by the script in docs/guide/fleet.md.
"""

import argparse
import io
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import onnx
import pyarrow.parquet
import rasterio
from affine import Affine
from obstore.store import S3Store

from crowncount import Detector
from crowncount.engines.model import BUNDLED_MODEL
from crowncount.engines.probe import draw_canopy
from loadtest import servers
from loadtest.benchmark.context import create_client
from loadtest.benchmark.jobs import run_job
from loadtest.faults.programs import PostgresServer, run_seaweedfs

_GUIDE = Path(__file__).parents[2] / "docs/guide/fleet.md"
_SIDE, _LARGE_SIDE, _DISTINCT_MOSAICS = 2048, 8192, 10
_EAST, _NORTH, _GSD_M = 500_000, 4_100_000, 0.1
_SIMULATED_TILE_S = 0.125


class _CountingProxy:
    """Forwards loopback connections to `port`, and counts the bytes that come back."""

    def __init__(self, port: int) -> None:
        self._listener, self._port = socket.create_server(("127.0.0.1", 0)), port
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.received_sizes: list[int] = []
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self) -> None:
        while True:
            client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
            for arguments in (client, server, []), (server, client, self.received_sizes):
                threading.Thread(target=self._forward_bytes, args=arguments, daemon=True).start()

    def _forward_bytes(self, source: socket.socket, target: socket.socket, sizes: list[int]) -> None:
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while chunk := source.recv(1 << 20):
                sizes.append(len(chunk))
                target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)


@dataclass
class _Fleet:
    directory: Path
    env: dict[str, str]
    http: httpx.Client
    objects: S3Store
    proxy: _CountingProxy
    mosaic_count: int

    @contextmanager
    def run_workers(
        self, count: int, module: str = "crowncount", env: Mapping[str, str] | None = None
    ) -> Iterator[list[subprocess.Popen[bytes]]]:
        with ExitStack() as stack:
            processes = []
            for index in range(count):
                port = servers.find_free_port()
                command = [sys.executable, "-m", module, "worker", "--work", "jobs", "--port", str(port)]
                log = self.directory / f"worker-{index}.log"
                running = servers.run_server(command, port, "/metrics", self.env | dict(env or {}), log)
                processes.append(stack.enter_context(running).process)
                while "Ready for work" not in log.read_text():
                    time.sleep(0.1)
            yield processes

    def start_script(self, output: str) -> subprocess.Popen[bytes]:
        script = re.findall(r"```python\n(.*?)```", _GUIDE.read_text(), re.DOTALL)[0]
        env = {name.replace("CROWNCOUNT_S3", "AWS"): value for name, value in self.env.items()}
        env |= {"AWS_ALLOW_HTTP": "true", "CROWNCOUNT_URL": str(self.http.base_url), "no_proxy": "*"}
        env["CROWNCOUNT_KEY"] = self.env["CROWNCOUNT_ADMIN_KEY"]
        command = [sys.executable, "-c", script, "forest", "imagery/small/", f"s3://forest/trees/{output}/"]
        return subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL)

    def list_outputs(self, output: str) -> list[str]:
        paths = [item["path"] for item in self.objects.list(f"trees/{output}").collect()]
        return [path.replace("manifest.json", "trees.parquet") for path in paths if path.endswith("manifest.json")]


def _write_cog(path: Path, side: int, seed: int) -> Path:
    pixels = np.tile(draw_canopy(_SIDE, _SIDE, seed, spacing=100 + 5 * seed), (side // _SIDE, side // _SIDE, 1))
    georeference = {"crs": "EPSG:32611", "transform": Affine(_GSD_M, 0, _EAST, 0, -_GSD_M, _NORTH)}
    # Without overviews, which would add bytes to the file that are never read.
    layout = {"compress": "jpeg", "quality": 90, "overviews": "NONE"}
    with rasterio.open(path, "w", "COG", side, side, 3, dtype="uint8", **georeference, **layout) as file:
        file.write(pixels.transpose(2, 0, 1))
    return path


def _measure_counts(fleet: _Fleet, mosaics: list[Path]) -> None:
    with Detector() as detector:
        local_counts = [detector.detect(mosaic).count for mosaic in mosaics]
    with fleet.run_workers(2) as workers:
        fleet.proxy.received_sizes.clear()
        script = fleet.start_script("counts")
        while script.poll() is None and len(fleet.list_outputs("counts")) < fleet.mosaic_count // 2:
            time.sleep(1)
        os.killpg(workers[0].pid, signal.SIGKILL)
        script.wait()
    equal_count = 0
    for path in fleet.list_outputs("counts"):
        table = pyarrow.parquet.read_table(io.BytesIO(fleet.objects.get(path).bytes()))
        index = int(Path(table["file"][0].as_py()).stem)
        equal_count += table.num_rows == local_counts[index % len(mosaics)]
    file_bytes = sum(item["size"] for item in fleet.objects.list("imagery/small").collect())
    print(
        f"| Counts equal to the local file's, with one of two workers killed | {equal_count} of {fleet.mosaic_count} |"
    )
    print(f"| Bytes read in that run, per byte of mosaic | {sum(fleet.proxy.received_sizes) / file_bytes:.2f} |")


def _measure_bytes(fleet: _Fleet) -> None:
    mosaic = _write_cog(fleet.directory / "large.tif", _LARGE_SIDE, 0)
    fleet.objects.put("imagery/large.tif", mosaic)
    extent_m = _LARGE_SIDE * _GSD_M
    west, north, side_m = _EAST + 0.3 * extent_m, _NORTH - 0.4 * extent_m, extent_m * 0.1**0.5
    ring = [[west + x * side_m, north - y * side_m] for x, y in ((0, 0), (1, 0), (1, 1), (0, 1), (0, 0))]
    plots = {"type": "Polygon", "coordinates": [ring], "crs": {"type": "name", "properties": {"name": "EPSG:32611"}}}
    source = {"source": "s3://forest/imagery/large.tif"}
    cases: list[tuple[str, int, dict[str, Any]]] = [
        ("one worker", 1, {"params": source}),
        ("two workers", 2, {"params": source}),
        (
            "a plot on a tenth of it",
            1,
            {"params": source | {"within_plots": True}, "files": {"plots": json.dumps(plots)}},
        ),
    ]
    for name, worker_count, request in cases:
        with fleet.run_workers(worker_count):  # new workers have nothing cached
            fleet.proxy.received_sizes.clear()
            run_job(fleet.http, **request)
        ratio = sum(fleet.proxy.received_sizes) / mosaic.stat().st_size
        print(f"| Bytes read per byte of a {_LARGE_SIDE**2 / 1e6:.0f} MP mosaic: {name} | {ratio:.2f} |")


def _measure_scaling(fleet: _Fleet) -> None:
    """Each worker gets a simulated device of its own, which sleeps for every tile and uses no CPU."""
    model = onnx.load(BUNDLED_MODEL)
    model.metadata_props.add(key="wide", value="False")
    version = fleet.http.post("/v1/versions?name=narrow", content=model.SerializeToString()).json()
    fleet.http.post(f"/v1/versions/{version['id']}/promote")
    np.save(candidates := fleet.directory / "candidates.npy", np.array([[300, 300, 340, 340, 0.9, 0]], np.float32))
    env = {"IDLE_CANDIDATES": str(candidates), "IDLE_BATCH_S": str(_SIMULATED_TILE_S)}
    env |= {"CROWNCOUNT_DEVICE": "gpu", "CROWNCOUNT_MAX_BATCH": "1"}
    seconds = []
    for worker_count in 1, 2:
        with fleet.run_workers(worker_count, "loadtest.benchmark.idle_device", env):
            run_job(fleet.http, params={"source": "s3://forest/imagery/small/0.tif"})  # starts the queue
            start_time = time.monotonic()
            fleet.start_script(f"scaling-{worker_count}").wait()
            seconds.append(time.monotonic() - start_time)
        done_count = len(fleet.list_outputs(f"scaling-{worker_count}"))
        print(f"| Seconds for {done_count} mosaics on {worker_count} simulated devices | {seconds[-1]:.1f} |")
    print(f"| Speed-up of two workers | {seconds[0] / seconds[1]:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mosaics", type=int, default=200)
    parser.add_argument("--only", action="append", choices=(sections := ["counts", "bytes", "scaling"]))
    arguments = parser.parse_args()
    with ExitStack() as stack:
        (directory := Path(stack.enter_context(tempfile.TemporaryDirectory()))).chmod(0o755)
        (database := PostgresServer(directory / "postgres")).start()
        stack.callback(database.stop)
        env, objects = stack.enter_context(run_seaweedfs())
        proxy = _CountingProxy(httpx.URL(env["CROWNCOUNT_S3_ENDPOINT"]).port or 0)
        del env["CROWNCOUNT_S3_BUCKET"]  # the service's own files stay on disk, so the proxy counts only the sources
        env |= {"CROWNCOUNT_S3_ENDPOINT": proxy.url, "CROWNCOUNT_DATABASE_URL": database.url}
        env |= {"CROWNCOUNT_DATA_DIR": str(directory / "data"), "CROWNCOUNT_ADMIN_KEY": secrets.token_hex()}
        replica_env = env | {"CROWNCOUNT_WORK": "none", "CROWNCOUNT_WORKERS": "1"}
        server = stack.enter_context(servers.run_crowncount(directory / "server.log", env=replica_env))
        http = stack.enter_context(create_client(server.url))
        http.headers["Authorization"] = f"Bearer {env['CROWNCOUNT_ADMIN_KEY']}"
        http.put("/v1/users/1/grants", json={"read": ["s3://forest/imagery/"], "write": ["s3://forest/trees/"]})

        mosaics = [_write_cog(directory / f"{seed}.tif", _SIDE, seed) for seed in range(_DISTINCT_MOSAICS)]
        for index in range(arguments.mosaics):
            objects.put(f"imagery/small/{index}.tif", mosaics[index % len(mosaics)])
        fleet, selected = _Fleet(directory, env, http, objects, proxy, arguments.mosaics), arguments.only or sections
        print("| Measurement | Result |\n|---|---|")
        if "counts" in selected:
            _measure_counts(fleet, mosaics)
        if "bytes" in selected:
            _measure_bytes(fleet)
        if "scaling" in selected:
            _measure_scaling(fleet)


if __name__ == "__main__":
    main()
