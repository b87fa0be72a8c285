"""Benchmarks the engine alone: every stream runs full batches of decoded tiles, with no HTTP, queue or merging."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from crowncount.engines.devices import open_runtime
from crowncount.engines.hardware import choose_gpus, list_devices
from crowncount.engines.model import Model
from crowncount.engines.runtime import InferenceRequest, InputTile
from crowncount.engines.settings import EngineSettings
from loadtest.benchmark.context import BenchmarkContext


def benchmark_engines(context: BenchmarkContext, models: Sequence[Path]) -> None:
    stream_counts = (2, 3) if context.on_gpu else (None,)
    rows = [
        (model.name, stream_count, measure_engine_rate(context, model, stream_count))
        for model in models
        for stream_count in stream_counts
    ]
    context.write_table("Bare engines", ("Model", "GPU streams", "Tiles/s"), rows)


def measure_engine_rate(context: BenchmarkContext, path: Path, gpu_stream_count: int | None = None) -> float:
    """Return the throughput of the first device, in tiles per second."""
    model, settings = Model.load(path), EngineSettings.resolve(gpu_lanes=gpu_stream_count)
    size = model.width, model.height
    with closing(open_runtime(list_devices(choose_gpus(settings.device))[0], [model], settings)) as runtime:
        requests = [
            InferenceRequest(model.sha256, pixels[..., ::-1].copy(), size, [], 0) for pixels in context.workload.pixels
        ]
        tiles = [InputTile(runtime.decode_images([request])[0], 0, 0, model.confidence) for request in requests]
        runtime.warm_model(model.sha256)

        def run_stream(stream_index: int) -> float:
            start_time, tile_count = time.perf_counter(), 0
            while time.perf_counter() - start_time < context.seconds:
                batch = [tiles[(tile_count + index) % len(tiles)] for index in range(runtime.max_batch_size)]
                tile_count += len(runtime.run_batch(stream_index, model.sha256, batch))
            return tile_count / (time.perf_counter() - start_time)

        with ThreadPoolExecutor(runtime.stream_count) as executor:
            return sum(executor.map(run_stream, range(runtime.stream_count)))
