"""Measures how jobs share a service: `python -m loadtest.benchmark.scheduling`. It uses the default settings."""

import secrets
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import httpx
import rasterio
import simplejpeg

from crowncount.engines.probe import draw_canopy
from loadtest import servers
from loadtest.benchmark.context import create_client
from loadtest.benchmark.jobs import run_job, write_mosaic

_SIDE = 14_336  # 206 MP
_TILE = simplejpeg.encode_jpeg(draw_canopy(640, 640, 1))


def _print_duration(name: str, action: Callable[[], object], repeats: int = 1) -> None:
    durations_s = []
    for _ in range(repeats):
        start_time = time.monotonic()
        action()
        durations_s.append(time.monotonic() - start_time)
    print(f"| {name} | {statistics.median(durations_s):.2f} | {max(durations_s):.2f} |", flush=True)


def _wait_for_engine(http: httpx.Client, busy: bool) -> None:
    while bool(sum(servers.parse_metric_values(http.get("/metrics").text, "crowncount_queue_depth"))) != busy:
        time.sleep(0.05)


def _measure_large_job(owner: httpx.Client, other: httpx.Client, mosaic: Path) -> None:
    run_job(other, content=_TILE)  # starts the queue
    _print_duration("A job of one tile, on an idle service", lambda: run_job(other, content=_TILE), 5)
    job = owner.post("/v1/jobs", content=mosaic.read_bytes()).json()
    _wait_for_engine(owner, busy=True)
    _print_duration("The same, during another user's 206 MP job", lambda: run_job(other, content=_TILE), 5)
    _wait_for_engine(owner, busy=True)
    owner.post(f"/v1/jobs/{job['id']}/cancel")
    _print_duration("From cancelling the large job until the engine is idle", lambda: _wait_for_engine(owner, False))


def _measure_damaged_job(owner: httpx.Client, mosaic: Path) -> None:
    content = bytearray(mosaic.read_bytes())
    with rasterio.open(mosaic) as raster:
        offset = int(raster.get_tag_item("BLOCK_OFFSET_2_2", "TIFF", 1))
    content[offset : offset + 100] = bytes(100)
    job = owner.post("/v1/jobs", content=bytes(content)).json()

    def wait_for_failure() -> None:
        if owner.get(f"/v1/jobs/{job['id']}?wait=600").json()["state"] != "failed":
            raise RuntimeError("The damaged job did not fail.")
        _wait_for_engine(owner, busy=False)

    _print_duration("From submitting it with a damaged block until it has failed and stopped", wait_for_failure)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        key, mosaic = secrets.token_hex(), write_mosaic(Path(name, "large.tif"), _SIDE)
        with (
            servers.run_crowncount(Path(name, "server.log"), env={"CROWNCOUNT_ADMIN_KEY": key}) as server,
            create_client(server.url) as owner,
            create_client(server.url) as other,
        ):
            owner.headers["Authorization"] = f"Bearer {key}"
            account = {"name": "other", "password": secrets.token_hex()}
            owner.post("/v1/users", json=account | {"role": "user"})
            other.headers["X-CSRF-Token"] = other.post("/v1/session", json=account).json()["csrf_token"]
            print("| Measurement | Median s | Slowest s |\n|---|---|---|")
            _measure_large_job(owner, other, mosaic)
            _measure_damaged_job(owner, mosaic)


if __name__ == "__main__":
    main()
