"""Measures the total memory of the service's processes in a soak test, and under 100 concurrent frames."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from loadtest.benchmark.context import BenchmarkContext, create_client
from loadtest.benchmark.load import LoadResult, apply_load
from loadtest.servers import RunningServer, parse_metric_values


def benchmark_memory(context: BenchmarkContext) -> None:
    workload = context.workload
    mixed = [*workload.tiles, *workload.write_images("soak.png", workload.pixels[:4]), workload.write_mosaic(1)]
    with context.run_server() as server:
        load, samples = _sample_memory(server, mixed, context.seconds * 60)
        fifths = [fifth.max() for fifth in np.array_split([ram for ram, _ in samples], 5)]
        row = (round(load.rate * context.seconds * 60), load.failure_count, *fifths)
        header = "Responses", "Failed", *(f"Peak MB, fifth {part + 1}" for part in range(5))
        context.write_table(f"A soak of {context.seconds} minutes at 100 connections", header, [row])
        load, samples = _sample_memory(server, workload.frames, context.seconds * 2)
        peaks = (max(column) or None for column in zip(*samples, strict=True))
        context.write_table(
            "100 connections sending 20 MP frames",
            ("Peak MB", "Peak GPU MB", "Rejected"),
            [(*peaks, load.failure_count)],
        )


def _sample_memory(
    server: RunningServer, files: list[Path], seconds: int
) -> tuple[LoadResult, list[tuple[float, float]]]:
    root, samples = psutil.Process(server.process.pid), []
    with ThreadPoolExecutor(1) as thread, create_client(server.url) as http:
        load = thread.submit(apply_load, f"{server.url}/v1/detect?scale=1", files, 100, seconds)
        while not load.done():
            on_gpu = max(parse_metric_values(http.get("/metrics").text, "crowncount_gpu_memory_used_bytes"), default=0)
            with suppress(psutil.NoSuchProcess):
                in_ram = sum(process.memory_full_info().pss for process in (root, *root.children(recursive=True)))
                samples.append((in_ram / 2**20, on_gpu / 2**20))
            time.sleep(1)
    return load.result(), samples
