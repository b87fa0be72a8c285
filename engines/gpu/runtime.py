"""The GPU runtime, which owns one device, its engines and its streams."""

import logging
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
from pycuda import driver

from crowncount.engines import probe
from crowncount.engines.cpu import compute_reference_anchors
from crowncount.engines.gpu import builder
from crowncount.engines.gpu.cache import BuiltEngine, EngineCache
from crowncount.engines.gpu.execution_stream import ExecutionStream
from crowncount.engines.gpu.image_decoder import ImageDecoder
from crowncount.engines.gpu.kernel import compile_cubin
from crowncount.engines.gpu.streams import activate_context
from crowncount.engines.graph import canonical
from crowncount.engines.hardware import Gpu
from crowncount.engines.model import Model
from crowncount.engines.runtime import Candidates, InferenceRequest, InputTile, Precision, Size
from crowncount.errors import CrowncountError, EngineError

log = logging.getLogger("crowncount.engine")
_MAX_GRAPH_COUNT = 16  # for each stream, not counting the batch sizes 1 to 3


class GpuRuntime:
    backend = "tensorrt"
    decode_thread_count = 2

    def __init__(self, gpu: Gpu, cache: EngineCache, stream_count: int) -> None:
        self.device, self.stream_count = f"gpu{gpu.index}", stream_count
        self.max_batch_size = self.decode_batch_size = cache.max_batch_size
        self.on_fallback: Callable[[int], object] = lambda count: None
        self._cache = cache
        self._models: dict[str, Model] = {}
        self._streams: dict[tuple[str, bool], list[ExecutionStream]] = {}  # by model hash, and whether tiles are wide
        driver.init()
        self._context = driver.Device(gpu.index).retain_primary_context()
        with activate_context(self._context):
            self._trt = cache.trt.Runtime(builder.get_logger(cache.trt))
            self._kernels = driver.module_from_buffer(compile_cubin(gpu.capability))
            thread_count = 3 * self.decode_thread_count + 1  # for the batcher's three queues, and the self-check
            self._decoder = ImageDecoder(gpu.index, self._kernels, thread_count, self.decode_batch_size)
            _, fallback_count = self._decoder.decode_images([probe.make_jpeg_request((640, 640))])
        self.jpeg_decoder = "libjpeg-turbo" if fallback_count else "nvImageCodec"
        if fallback_count:
            log.warning("nvImageCodec does not decode JPEGs on %s, so the CPU will, which is slower.", self.device)

    def load_model(self, model: Model) -> None:
        expected = compute_reference_anchors(model, canonical.canonicalize_model(model))
        # The file decides about wide tiles, because a stored Model may predate them and share its hash with a new one.
        supports_wide, streams = Model.load(model.path).wide, {}
        with activate_context(self._context):
            for wide in (False, True) if supports_wide else (False,):
                engine = self._cache.get_engine(model, wide)
                try:
                    streams[model.sha256, wide] = self._create_streams(model, engine, expected)
                except EngineError as error:
                    if not engine.cached:
                        raise
                    log.warning("%s It will be built again.", error)
                    engine = self._cache.get_engine(model, wide, rebuild=True)
                    streams[model.sha256, wide] = self._create_streams(model, engine, expected)
            self._streams |= streams
        self._models[model.sha256] = model

    def warm_model(self, model_hash: str) -> None:
        """Capture CUDA graphs for tiles of the model's own size, and keep them if each replays correctly."""
        model, step = self._models[model_hash], -(-self.max_batch_size // _MAX_GRAPH_COUNT)
        batch_sizes = sorted({*range(self.max_batch_size, 0, -step), *range(1, min(self.max_batch_size, 4))})
        with activate_context(self._context):
            tiles = self._make_probe_tiles(model)
            for stream in self._streams[model_hash, False]:
                expected = probe.stack_anchors(stream.run_tiles(tiles, model.size), model)
                try:
                    stream.capture_graphs(self._cache.trt, batch_sizes, model.size)
                    for batch_size in batch_sizes:
                        # Rotating the tiles changes every output, so a graph that wrote nothing cannot pass.
                        indices = list(islice(cycle(range(len(tiles))), batch_size, 2 * batch_size))
                        actual = probe.stack_anchors(stream.run_tiles([tiles[i] for i in indices], model.size), model)
                        probe.check_agreement(actual, expected[indices], "A CUDA graph", "fp16")
                except (EngineError, driver.Error) as error:
                    log.warning("%s runs without CUDA graphs, which is slower: %s", model.name, error)
                    stream.discard_graphs()

    def get_precision(self, model_hash: str) -> Precision:
        return "fp16"

    def unload_model(self, model_hash: str) -> None:
        with activate_context(self._context):
            del self._models[model_hash], self._streams[model_hash, False]
            self._streams.pop((model_hash, True), None)

    def decode_images(self, requests: Sequence[InferenceRequest]) -> list[Any | CrowncountError]:
        with activate_context(self._context):
            frames, fallback_count = self._decoder.decode_images(requests)
        if fallback_count:
            self.on_fallback(fallback_count)
        return frames

    def run_batch(
        self, stream_index: int, model_hash: str, tiles: Sequence[InputTile], size: Size | None = None
    ) -> Candidates:
        with activate_context(self._context):
            stream = self._streams[model_hash, size is not None][stream_index]
            return stream.run_tiles(tiles, size or self._models[model_hash].size)

    def close(self) -> None:
        with activate_context(self._context):
            self._streams.clear()
            self._decoder.close()
            del self._kernels, self._trt

    def _create_streams(self, model: Model, built: BuiltEngine, expected: np.ndarray) -> list[ExecutionStream]:
        """Load an engine, check it against the FP32 anchors in `expected`, and run each stream once."""
        engine = self._trt.deserialize_cuda_engine(built.content)
        if engine is None:
            raise EngineError(f"TensorRT refuses the engine {built.path} on this GPU.")
        streams = [ExecutionStream(engine, built.options.max_shape, self._kernels) for _ in range(self.stream_count)]
        tiles = self._make_probe_tiles(model)
        actual = probe.stack_anchors(streams[0].run_tiles(tiles, model.size), model)
        probe.check_agreement(actual, expected, f"The TensorRT engine for {model.name}", "fp16")
        optimal_batch_size, height, width, _ = built.options.optimal_shape
        for stream in streams:  # the first run of a shape is hundreds of times slower
            for batch_size in (optimal_batch_size, 1):
                stream.run_tiles([tiles[0]._replace(confidence=1)] * batch_size, (width, height))
        return streams

    def _make_probe_tiles(self, model: Model) -> list[InputTile]:
        def decode_image(request: InferenceRequest) -> Any:
            (frame,), _ = self._decoder.decode_images([request])
            if isinstance(frame, CrowncountError):
                raise frame
            return frame

        return probe.make_tiles(model, lambda requests: list(map(decode_image, requests)))
