"""Two Locust scenarios: users who pause for 1 to 3 s between requests, and users who send continuously.

Each image is first sent to the idle service, which gives its baseline response. A run fails on any error, any response
that differs from its baseline, and any response that takes 5 s.
"""

import logging
import os
import random
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import gevent
import orjson
import requests
from locust import FastHttpUser, between, constant, events, task
from locust.env import Environment
from prometheus_client.parser import text_string_to_metric_families

MAX_LATENCY_MS = 5000
GPU_TARGET = 0.8
_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff"}
_MAX_IMAGES = 200


class LocustImage(NamedTuple):
    content: Any  # bytes, which Locust's type annotations omit
    baseline: dict[str, Any]


samples: list[LocustImage] = []
gpu_utilisation: list[float] = []
_api_key = os.environ.get("CROWNCOUNT_API_KEY") or os.environ.get("CROWNCOUNT_ADMIN_KEY")
HEADERS = {"Content-Type": "application/octet-stream"} | ({"Authorization": f"Bearer {_api_key}"} if _api_key else {})


@events.init_command_line_parser.add_listener
def add_options(parser: Any) -> None:
    parser.add_argument("--images", required=True, help="A directory of images to send")
    parser.add_argument("--query", default="", help="Options for /v1/detect, such as scale=1")


@events.init.add_listener
def record_baselines(environment: Environment, **_: Any) -> None:
    options: Any = environment.parsed_options
    files = sorted(file for file in Path(options.images).rglob("*") if file.suffix.lower() in _SUFFIXES)
    for file in files[:_MAX_IMAGES]:
        content = file.read_bytes()
        response = requests.post(f"{options.host}/v1/detect?{options.query}", content, headers=HEADERS, timeout=120)
        if not response.ok:
            raise SystemExit(f"{file} is rejected by the idle service: {response.text}")
        samples.append(LocustImage(content, response.json()))
    if not any(sample.baseline["count"] for sample in samples):
        raise SystemExit(f"The model finds no tree in any image in {options.images}, so responses cannot be checked.")
    gevent.spawn(poll_gpu_utilisation, options.host)


def poll_gpu_utilisation(host: str) -> None:
    while True:
        gevent.sleep(1)
        for family in text_string_to_metric_families(requests.get(f"{host}/metrics", timeout=10).text):
            if family.name == "crowncount_gpu_utilization_ratio":
                gpu_utilisation.extend(sample.value for sample in family.samples)


def find_mismatch(document: dict[str, Any], baseline: dict[str, Any]) -> str | None:
    """Describe how a response differs from `baseline`, or return None if it matches.

    On a GPU, the batch size can move a score across the threshold, so the count may differ by 2%.
    """
    if not document["count"] == len(document["trees"]) == sum(document["counts"].values()):
        return "The counts do not match the trees"
    if document["image"] != baseline["image"] or abs(document["count"] - baseline["count"]) > max(
        1, baseline["count"] / 50
    ):
        return "The count differs from the image's baseline"
    if baseline["count"] > 1 and not any(_is_same_tree(tree, baseline["trees"][0]) for tree in document["trees"]):
        return "The most confident tree is missing"
    return None


def _is_same_tree(first: dict[str, Any], second: dict[str, Any]) -> bool:
    tolerance_px = (second["box"][2] - second["box"][0]) / 4
    return all(abs(one - other) <= tolerance_px for one, other in zip(first["box"], second["box"], strict=True))


class _DetectUser(FastHttpUser):
    abstract = True

    @task
    def send_detection(self) -> None:
        content, baseline = random.choice(samples)
        path = f"/v1/detect?{self.environment.parsed_options.query}"
        with self.client.post(path, content, headers=dict(HEADERS), name="/v1/detect", catch_response=True) as response:
            if response.status_code != 200:
                response.failure(f"Status {response.status_code}")
            elif mismatch := find_mismatch(orjson.loads(response.content or b""), baseline):
                response.failure(mismatch)


class Pausing(_DetectUser):
    wait_time = between(1, 3)


class Continuous(_DetectUser):
    wait_time = constant(0)


@events.quitting.add_listener
def set_exit_code(environment: Environment, **_: Any) -> None:
    total = environment.stats.total
    options: Any = environment.parsed_options
    crashed = environment.runner is not None and environment.runner.exceptions
    passed = total.num_requests and not total.num_failures and total.max_response_time < MAX_LATENCY_MS and not crashed
    environment.process_exit_code = 0 if passed else 1
    logging.info(
        "%s: %d responses, %d failures, %.1f a second, the slowest in %.0f ms (the limit is %d).",
        "PASSED" if passed else "FAILED",
        *(total.num_requests, total.num_failures, total.total_rps, total.max_response_time, MAX_LATENCY_MS),
    )
    if gpu_utilisation:
        target = f" (the target is under {GPU_TARGET:.0%})" if options.user_classes == ["Pausing"] else ""
        logging.info("Mean GPU utilisation: %.0f%%%s.", 100 * statistics.mean(gpu_utilisation), target)
