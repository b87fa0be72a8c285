"""Measures how keys, history, a promotion, a job and training slow detection: `python -m loadtest.benchmark.store`."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import httpx
import onnx
import typer

from crowncount.engines.model import BUNDLED_MODEL, Model
from loadtest import images
from loadtest.benchmark.load import LoadResult, apply_load
from loadtest.servers import run_crowncount

_ADMIN_KEY, _CONNECTION_COUNT, _PHOTO_COUNT = "benchmark", 100, 20


def _print_load(name: str, load: LoadResult) -> None:
    print(f"{name}: {load.rate:,.0f} tiles/s, p99 {load.p99_ms:,.0f} ms, {load.failure_count} failed", flush=True)


def main(
    model: Path = BUNDLED_MODEL,
    seconds: Annotated[int, typer.Option(help="For each measurement.")] = 5,
    rounds: Annotated[int, typer.Option(min=1, help="Pairs of runs, without and with keys.")] = 3,
    dataset: Annotated[Path | None, typer.Option(help="A zip to train on, as the console takes it.")] = None,
    keys_only: Annotated[bool, typer.Option("--keys-only")] = False,
) -> None:
    metadata, directory = Model.load(model), Path(tempfile.mkdtemp(prefix="crowncount-benchmark-"))
    tiles = sorted(images.generate_images(directory / "tiles", (metadata.width, metadata.height), 8).iterdir())
    anonymous_env = {"CROWNCOUNT_NO_AUTH": "true", "CROWNCOUNT_HISTORY": "false"}
    with (
        run_crowncount(directory / "authenticated.log", env={"CROWNCOUNT_ADMIN_KEY": _ADMIN_KEY}) as authenticated,
        httpx.Client(
            base_url=authenticated.url, headers={"Authorization": f"Bearer {_ADMIN_KEY}"}, timeout=900
        ) as admin,
    ):

        def call_api(method: str, path: str, **request: Any) -> Any:
            return admin.request(method, f"/v1/{path}", **request).raise_for_status().json()

        def promote_model(name: str) -> None:
            """Upload and promote a copy of the model. `name` changes its hash, so it is built and checked again."""
            proto = onnx.load(model)
            proto.doc_string = name
            version = call_api("POST", "versions", content=proto.SerializeToString(), params={"name": name})
            while admin.post(f"/v1/versions/{version['id']}/promote").status_code == 503:
                time.sleep(1)

        def wait_for_task(path: str, condition: Callable[[Any], Any]) -> None:
            while not condition(task := call_api("GET", path)):
                if task["ended_at"]:
                    raise RuntimeError(f"{path} ended too soon: {task['error']}")
                time.sleep(0.2)

        def measure_load(url: str = authenticated.url, duration_s: int = seconds) -> LoadResult:
            return apply_load(f"{url}/v1/detect", tiles, _CONNECTION_COUNT, duration_s, key=key)

        key = call_api("POST", "keys", json={"name": "benchmark"})["key"]
        promote_model("first")
        time.sleep(2)  # until every HTTP process has switched to the new model
        with run_crowncount(directory / "anonymous.log", [model], anonymous_env) as anonymous:
            pairs = []
            for _ in range(rounds):
                pairs.append([measure_load(anonymous.url), measure_load()])
        rate_without, rate_with = (median(result.rate for result in side) for side in zip(*pairs, strict=True))
        change = rate_with / rate_without - 1
        print(f"Keys and history: {rate_with:,.0f} tiles/s with, {rate_without:,.0f} without ({change:+.1%})")
        print("Each round, without and with:", [[round(result.rate) for result in pair] for pair in pairs])
        if keys_only:
            return
        _print_load("With no other work", pairs[-1][1])

        with ThreadPoolExecutor(1) as thread:
            loading = thread.submit(measure_load, duration_s=8 * seconds)
            time.sleep(1)
            start_time = time.monotonic()
            promote_model("second")
            elapsed_s = time.monotonic() - start_time
            if loading.done():
                raise RuntimeError("The load ended before the promotion did. Raise --seconds.")
            _print_load(f"Through a promotion, which took {elapsed_s:.0f} s", loading.result())

        photo = next(images.generate_images(directory / "frames", images.FRAME_SIZE, 1).iterdir()).read_bytes()
        job = call_api("POST", "jobs", files=[("file", photo)] * _PHOTO_COUNT)
        wait_for_task(f"jobs/{job['id']}", lambda job: job["progress"])
        _print_load("Beside a job", measure_load())
        call_api("POST", f"jobs/{job['id']}/cancel")

        if dataset:
            data = call_api("POST", "datasets", content=dataset.read_bytes())
            wait_for_task(f"datasets/{data['id']}", lambda data: data["state"] == "done")
            run = call_api("POST", "runs", json={"name": "trained", "dataset": data["id"], "epochs": 2000})
            wait_for_task(f"runs/{run['id']}", lambda run: run["epochs"])
            _print_load("Beside training", measure_load())
    print(f"The servers' logs are in {directory}.")


if __name__ == "__main__":
    typer.run(main)
