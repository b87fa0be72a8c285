"""Benchmarks very large jobs: `python -m loadtest.benchmark.jobs`. It prints wall time and the service's CPU time.

Detection on a gigapixel mosaic would take minutes, so a small job's image and result are replaced by synthetic ones.
"""

import itertools
import json
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
import rasterio
import shapely
import simplejpeg
from affine import Affine

from crowncount.engines.probe import draw_canopy
from crowncount.survey.inventory import stored
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.survey import Survey
from crowncount.survey.records.trees import Trees
from loadtest import servers
from loadtest.benchmark.context import create_client

_SIDE, _BLOCK, _TREE_COUNT, _PLOTS_ACROSS = 32_768, 512, 1_000_000, 10


class ActionTimer:
    def __init__(self, pid: int) -> None:
        self._service = psutil.Process(pid)

    def __call__(self, name: str, action: Callable[[], object], repeats: int = 20, item_count: int = 1) -> None:
        """Print the median wall time and the mean CPU time of `action`, divided by `item_count`."""
        cpu_s, wall_times_s = self._read_cpu_s(), []
        for _ in range(repeats):
            start_time = time.perf_counter()
            action()
            wall_times_s.append(time.perf_counter() - start_time)
        wall_ms, cpu_ms = (
            statistics.median(wall_times_s) * 1e3 / item_count,
            (self._read_cpu_s() - cpu_s) * 1e3 / repeats / item_count,
        )
        print(f"| {name} | {wall_ms:,.0f} | {cpu_ms:,.0f} |", flush=True)

    def _read_cpu_s(self) -> float:
        return sum(sum(process.cpu_times()[:4]) for process in self._service.children(recursive=True))


def write_mosaic(path: Path, side: int) -> Path:
    pixels = draw_canopy(_BLOCK, _BLOCK, 1).transpose(2, 0, 1)
    georeference = {"crs": "EPSG:32611", "transform": Affine(0.1, 0, 500_000, 0, -0.1, 4_100_000)}
    layout = {"tiled": True, "blockxsize": _BLOCK, "blockysize": _BLOCK, "compress": "jpeg", "photometric": "ycbcr"}
    with rasterio.open(path, "w", "GTiff", side, side, 3, dtype="uint8", **georeference, **layout) as file:
        for _, window in file.block_windows(1):
            file.write(pixels, window=window)
    return path


def run_job(http: httpx.Client, **request: Any) -> str:
    job = http.post("/v1/jobs", **request).json()
    while job["state"] in ("queued", "running"):
        job = http.get(f"/v1/jobs/{job['id']}?wait=600").json()
    if job["state"] != "done":
        raise RuntimeError(job["error"])
    return str(job["id"])


def _enlarge_survey(directory: Path) -> Result:
    small, random = stored.from_bytes((directory / "result.npz").read_bytes()).result, np.random.default_rng(0)
    boxes = np.tile(random.uniform(0, _SIDE - 24, (_TREE_COUNT, 2)), 2) + np.array([0, 0, 24, 24])
    confidences = np.sort(random.uniform(small.options["confidence"], 1, _TREE_COUNT))[::-1]
    detections = Trees.from_detections(boxes, confidences, random.integers(len(small.classes), size=_TREE_COUNT))
    area_ha = (small.area_ha or 0) * (_SIDE / _BLOCK) ** 2
    large = replace(small, width=_SIDE, height=_SIDE, area_ha=area_ha, detections=detections)
    (directory / "result.npz").write_bytes(stored.to_bytes(Survey([large])))
    write_mosaic(directory / "images/0", _SIDE)
    return large


def _build_plots(result: Result) -> bytes:
    side, features = _SIDE / _PLOTS_ACROSS, []
    for row, column in np.ndindex(_PLOTS_ACROSS, _PLOTS_ACROSS):
        square = shapely.box(column * side, row * side, (column + 1) * side, (row + 1) * side)
        geometry = shapely.geometry.mapping(shapely.transform(square, result.ground.to_lonlat))
        features.append({"type": "Feature", "properties": {"name": f"{row}-{column}"}, "geometry": geometry})
    return json.dumps({"type": "FeatureCollection", "features": features}).encode()


def _benchmark_large_survey(http: httpx.Client, timer: ActionTimer, temp_directory: Path) -> None:
    job_id = run_job(http, content=write_mosaic(temp_directory / "small.tif", _BLOCK).read_bytes())
    job, result = f"/v1/jobs/{job_id}", _enlarge_survey(temp_directory / "data/files/tasks" / job_id)
    timer("Open it, and set 100 plots", lambda: http.put(f"{job}/plots?revision=0", content=_build_plots(result)), 1)
    timer("Draw 40 patches", lambda: http.post(f"{job}/images/0/patches", json={"count": 40}), 1)
    for query in "after=0-900000", f"species={result.classes[0]}", "plot=4-4", "bbox=-117,37.03,-116.99,37.04":
        timer(f"1,000 trees, {query}", lambda query=query: http.get(f"{job}/trees?{query}"))  # type: ignore[misc]

    patches = iter(range(1, 41))

    def fetch_next_patch() -> dict[str, Any]:
        patch: dict[str, Any] = http.get(f"{job}/images/0/patches/{next(patches)}").json()
        http.get(f"{job}/images/0/picture", params={"box": ",".join(map(str, patch["view"]))})
        return patch

    def check_next_patch() -> None:
        patch = fetch_next_patch()
        http.put(f"{job}/images/0/patches/{patch['id']}", json={"revision": patch["revision"], "state": "checked"})

    timer("Fetch a patch and its picture, and mark it as checked", check_next_patch)
    timer("Fetch a patch and its picture", fetch_next_patch)

    def export_geopackage() -> None:
        with ThreadPoolExecutor(1) as pool:
            download, longest_s = pool.submit(http.get, f"{job}/result?format=gpkg"), 0.0
            while not download.done():
                longest_s = max(http.get("/healthz").elapsed.total_seconds(), longest_s)
                time.sleep(0.05)
            download.result()
        print(f"| The slowest /healthz during the next | {longest_s * 1e3:,.0f} | |")

    timer("Download it as a GeoPackage", export_geopackage, 1)


def _benchmark_image_sets(http: httpx.Client, timer: ActionTimer) -> None:
    tile = simplejpeg.encode_jpeg(draw_canopy(640, 640, 1))
    for count in 200, 2000:
        files = [("file", (f"{number}.jpg", tile)) for number in range(count)]
        timer(f"Each tile of a set of {count:,}", lambda files=files: run_job(http, files=files), 1, count)  # type: ignore[misc]


def _benchmark_edits(http: httpx.Client, timer: ActionTimer, scratch: Path) -> None:
    job_id = run_job(http, content=write_mosaic(scratch / "edited.tif", _BLOCK).read_bytes())
    revisions = itertools.count()

    def move_trees(count: int) -> None:
        edits = [{"op": "move", "id": 1, "x": 5, "y": 5}] * count
        http.post(f"/v1/jobs/{job_id}/images/0/edits", json={"revision": next(revisions), "edits": edits})

    timer("One edit, with an empty log", lambda: move_trees(1))
    for _ in range(100):
        move_trees(500)
    timer("One edit, with 50,000 in the log", lambda: move_trees(1))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        temp_directory, key = Path(name), secrets.token_hex()
        env = {
            "CROWNCOUNT_ADMIN_KEY": key,
            "CROWNCOUNT_DATA_DIR": str(temp_directory / "data"),
            "CROWNCOUNT_WORKERS": "1",
        }
        with (
            servers.run_crowncount(temp_directory / "server.log", env=env) as server,
            create_client(server.url) as http,
        ):
            http.headers["Authorization"] = f"Bearer {key}"
            print("| A gigapixel survey of a million trees, and sets | Wall ms | CPU ms |\n|---|---|---|")
            _benchmark_large_survey(http, timer := ActionTimer(server.process.pid), temp_directory)
            _benchmark_image_sets(http, timer)
            _benchmark_edits(http, timer, temp_directory)


if __name__ == "__main__":
    main()
