"""Prometheus metrics. Each process writes its values to a shared directory, and a scrape sums them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import pynvml
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from crowncount.engines.hardware import Gpu
from crowncount.engines.request_queue import BatcherObserver

_DURATION_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 4, 5, 7.5, 10, 30, 60)
_BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)

REQUESTS = Counter("crowncount_requests", "Detection requests, by HTTP status (499: client disconnected)", ["status"])
LATENCY = Histogram(
    "crowncount_request_duration_seconds", "Time to respond to a detection request", buckets=_DURATION_BUCKETS
)
STAGE = Histogram("crowncount_stage_duration_seconds", "Time in each stage", ["stage"], buckets=_DURATION_BUCKETS)
TREES = Counter("crowncount_trees", "Trees found", ["model", "species"])
QUEUE_WAIT = Histogram(
    "crowncount_queue_wait_seconds", "Time until the first tile runs", ["device"], buckets=_DURATION_BUCKETS
)
QUEUE_DEPTH = Gauge("crowncount_queue_depth", "Tiles waiting or running", ["device"], multiprocess_mode="livesum")
BATCH_SIZE = Histogram("crowncount_batch_size", "Tiles in a batch", ["device"], buckets=_BATCH_BUCKETS)
ABANDONED = Counter("crowncount_abandoned", "Queued requests dropped after a client disconnect", ["device"])
DECODE_FALLBACKS = Counter("crowncount_decode_fallbacks", "JPEGs that the CPU decoded in place of a GPU", ["device"])
ENGINE_STARTS = Counter("crowncount_engine_starts", "Starts of an engine process; over one is a restart", ["device"])

_GPU_READINGS: dict[str, tuple[str, Callable[[Any], float]]] = {
    "utilization_ratio": (
        "Fraction of time with a kernel running",
        lambda h: pynvml.nvmlDeviceGetUtilizationRates(h).gpu / 100,
    ),
    "memory_used_bytes": ("Memory in use", lambda h: pynvml.nvmlDeviceGetMemoryInfo(h).used),
    "memory_total_bytes": ("Total memory", lambda h: pynvml.nvmlDeviceGetMemoryInfo(h).total),
    "temperature_celsius": ("Temperature", lambda h: pynvml.nvmlDeviceGetTemperature(h, pynvml.NVML_TEMPERATURE_GPU)),
    "power_watts": ("Power drawn", lambda h: pynvml.nvmlDeviceGetPowerUsage(h) / 1000),
}


# The lookups are cached because finding a labelled series costs more than incrementing it.
get_request_counter = lru_cache(maxsize=None)(REQUESTS.labels)
get_tree_counter = lru_cache(maxsize=1024)(TREES.labels)


class BatcherMetrics(BatcherObserver):
    def __init__(self, device: str) -> None:
        self._wait = QUEUE_WAIT.labels(device)
        self._batch, self._abandoned = BATCH_SIZE.labels(device), ABANDONED.labels(device)
        self._decode, self._inference = STAGE.labels("decode"), STAGE.labels("inference")

    def record_decode(self, seconds: float) -> None:
        self._decode.observe(seconds)

    def record_queue_waits(self, waits_s: list[float]) -> None:
        for waited_s in waits_s:
            self._wait.observe(waited_s)

    def record_batch(self, tiles: int, seconds: float) -> None:
        self._batch.observe(tiles)
        self._inference.observe(seconds)

    def record_cancellation(self) -> None:
        self._abandoned.inc()


class _LiveCollector(Collector):
    """Collects the gauges that are sampled at scrape time: readiness and the GPU readings."""

    def __init__(self, gpus: Sequence[Gpu], ready: Callable[[], bool]) -> None:
        self._gpus, self._ready = gpus, ready
        if gpus:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield GaugeMetricFamily("crowncount_ready", "1 while /readyz passes", value=self._ready())
        if not self._gpus:
            return
        for name, (description, read) in _GPU_READINGS.items():
            family = GaugeMetricFamily(f"crowncount_gpu_{name}", description, labels=["device", "name"])
            for gpu in self._gpus:
                with suppress(pynvml.NVMLError):  # for example, MIG devices report no utilisation
                    family.add_metric([f"gpu{gpu.index}", gpu.name], read(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)))
            yield family


def create_registry(gpus: Sequence[Gpu], ready: Callable[[], bool]) -> CollectorRegistry:
    registry = CollectorRegistry()
    MultiProcessCollector(registry)
    registry.register(_LiveCollector(gpus, ready))
    return registry


def create_scraper(gpus: Sequence[Gpu], ready: Callable[[], bool], jobs: Collector) -> Callable[[], bytes]:
    REQUESTS.labels("200")  # creates the series, so that rate() works before the first request
    registry = create_registry(gpus, ready)
    registry.register(jobs)
    return lambda: generate_latest(registry)
