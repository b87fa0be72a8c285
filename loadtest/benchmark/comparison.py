"""Compares crowncount with its peers and with its engine alone, on the same weights and images."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
from matplotlib.figure import Figure

from crowncount.survey.detection.agreement import Agreement
from loadtest.benchmark import peers
from loadtest.benchmark.context import BenchmarkContext, create_client, create_fp32_detector
from loadtest.benchmark.engine import measure_engine_rate
from loadtest.benchmark.load import LoadResult, apply_load, build_request_body

_PATH = "/v1/detect?confidence=0.25&iou=0.5&scale=1"  # the peers' thresholds
_MIN_F1 = 0.98
_DEFAULT_CONNECTIONS = 100


class TileMeasurement(NamedTuple):
    curve: list[LoadResult]
    boxes: list[np.ndarray]

    @property
    def default_load(self) -> LoadResult:
        return next(load for load in self.curve if load.connections == _DEFAULT_CONNECTIONS)


def benchmark_tiles(context: BenchmarkContext) -> None:
    engine_rate = measure_engine_rate(context, context.model)
    with create_fp32_detector(context.model) as detector:
        results = detector.detect_many(context.workload.tiles, confidence=0.25, iou=0.5, scale=1)
        expected = [result.boxes for _, result in results]  # type: ignore[union-attr]
    with context.run_server() as server, create_client(server.url) as http:
        name = f"crowncount in {http.get('/v1/models').json()['models'][0]['precision'].upper()}"
        ours = _send_tiles(context, server.url + _PATH, multipart=False)
    theirs, errors = _measure_peers(
        context,
        peers.list_peers(context),
        lambda peer, url: _send_tiles(context, url + peer.tile_path, bool(peer.batch)),
    )
    measured = {name: ours} | theirs
    agreements = {
        label: Agreement.from_box_pairs(zip(measurement.boxes, expected, strict=True), 0.5)
        for label, measurement in measured.items()
    }
    rows: list[Sequence[object]] = [
        (
            *(
                label,
                measurement.default_load.rate,
                measurement.default_load.p99_ms,
                measurement.curve[0].p50_ms,
                _compute_speedup(ours.default_load, measurement.default_load),
            ),
            *(agreements[label].f1, f"{agreements[label].count_error:+.1%}"),
        )
        for label, measurement in measured.items()
    ]
    rows.append(("The bare engine", engine_rate, None, None, ours.default_load.rate / engine_rate, None, None))
    header = (
        "Service",
        "Tiles/s",
        "p99 (ms)",
        "Idle latency (ms)",
        "Speed-up",
        "F1 against FP32",
        "Count against it",
    )
    context.write_table(f"640 px JPEG tiles, {_DEFAULT_CONNECTIONS} connections", header, rows)
    _plot_latency(measured, context.reports / "latency.png")
    if agreements[name].f1 < _MIN_F1 or not ours.default_load.rate or any(load.failure_count for load in ours.curve):
        raise SystemExit("crowncount disagrees with FP32, or its requests failed: the measurements are invalid.")
    _raise_peer_errors(errors)


def benchmark_frames(context: BenchmarkContext) -> None:
    with context.run_server() as server:
        ours = _send_frames(context, server.url + _PATH)
    slicing = [peer for peer in peers.list_peers(context) if not peer.batch]
    theirs, errors = _measure_peers(context, slicing, lambda peer, url: _send_frames(context, url + "/frame"))
    rows = [
        (
            label,
            load.connections,
            load.rate,
            load.p99_ms,
            load.failure_count,
            idle_latency_ms,
            _compute_speedup(ours[0], load),
        )
        for label, (load, idle_latency_ms) in ({"crowncount": ours} | theirs).items()
    ]
    header = "Service", "Connections", "Frames/s", "p99 (ms)", "Failed", "Idle latency (ms)", "Speed-up"
    context.write_table("20 MP frames at scale 1", header, rows)
    _raise_peer_errors(errors)


def _measure_peers[T](
    context: BenchmarkContext, selected_peers: list[peers.Peer], measure: Callable[[peers.Peer, str], T]
) -> tuple[dict[str, T], dict[str, Exception]]:
    """Return the measurements and the errors by peer. A peer that fails does not stop the others."""
    measured = {}
    errors: dict[str, Exception] = {}
    for peer in selected_peers:
        try:
            with peer.run_server(context) as server:
                measured[peer.label] = measure(peer, server.url)
        except (RuntimeError, OSError, httpx.HTTPError) as error:
            errors[peer.label] = error
    return measured, errors


def _raise_peer_errors(errors: dict[str, Exception]) -> None:
    if errors:
        raise SystemExit("\n".join(f"{label} did not run: {error}" for label, error in errors.items()))


def _compute_speedup(ours: LoadResult, theirs: LoadResult) -> float | None:
    return ours.rate / theirs.rate if theirs.rate else None


def _request_boxes(http: httpx.Client, url: str, multipart: bool, file: Path) -> np.ndarray:
    content_type, content = build_request_body(file, multipart)
    response = http.post(url, content=content, headers={"Content-Type": content_type, "Connection": "close"}).json()
    boxes = [tree["box"] for tree in response["trees"]] if isinstance(response, dict) else [row[:4] for row in response]
    return np.reshape(boxes, (-1, 4))


def _send_tiles(context: BenchmarkContext, url: str, multipart: bool) -> TileMeasurement:
    files = context.workload.tiles
    with create_client("") as http, ThreadPoolExecutor(16) as pool:
        boxes = list(pool.map(partial(_request_boxes, http, url, multipart), files))  # also warms up every worker
    curve = []
    for connections in (1, 4, 16, _DEFAULT_CONNECTIONS, 256) if context.on_gpu else (1, 4, 16, _DEFAULT_CONNECTIONS):
        seconds = context.seconds if connections >= _DEFAULT_CONNECTIONS else max(context.seconds // 5, 1)
        curve.append(apply_load(url, files, connections, seconds, multipart))
    return TileMeasurement(curve, boxes)


def _send_frames(context: BenchmarkContext, url: str) -> tuple[LoadResult, float]:
    """Return the result under load, and the latency of one frame on the idle server in milliseconds."""
    files = context.workload.frames
    with create_client("") as http, ThreadPoolExecutor(16) as pool:

        def time_request(file: Path) -> float:
            start_time = time.perf_counter()
            _request_boxes(http, url, False, file)
            return time.perf_counter() - start_time

        list(pool.map(time_request, context.workload.tiles[:32]))  # warms every worker
        idle_latency_ms = 1e3 * min(map(time_request, files[: 4 if context.on_gpu else 2]))
        if context.on_gpu:
            return apply_load(url, files, _DEFAULT_CONNECTIONS, context.seconds * 3), idle_latency_ms
        # A frame takes seconds, so a fixed-duration run would complete too few. Send a fixed number instead.
        start_time = time.perf_counter()
        with ThreadPoolExecutor(len(files)) as clients:
            latencies_s = list(clients.map(time_request, files * max(context.seconds // 5, 1)))
        rate = len(latencies_s) / (time.perf_counter() - start_time)
    return LoadResult(
        len(files), rate, statistics.median(latencies_s) * 1e3, max(latencies_s) * 1e3, 0
    ), idle_latency_ms


def _plot_latency(measured: dict[str, TileMeasurement], path: Path) -> None:
    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for label, (curve, _) in measured.items():
        axes.plot([load.rate for load in curve], [load.p99_ms for load in curve], "o-", label=label)
    connections = ", ".join(str(load.connections) for load in curve)
    axes.set(xlabel="Tiles a second", ylabel="99th percentile latency (ms)", yscale="log", xlim=0)
    axes.set_title(f"Latency against load, at {connections} connections")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, fontsize="small")
    figure.savefig(path, dpi=100)
