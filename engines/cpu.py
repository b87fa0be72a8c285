"""The CPU runtime: OpenVINO, with one execution stream per core.

A model runs in the fastest variant that passes the self-check against its FP32 reference: INT8 if it is calibrated,
otherwise bf16 if the processor supports it. Wide tiles use a network with a dynamic input size. In floating point, the
largest tiles use a network compiled for their exact size, which is 10% faster. Only the tile size selects the network,
so an image always gets the same detections.
"""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto
from threadpoolctl import threadpool_limits

from crowncount.engines import probe
from crowncount.engines.cpu_cache import load_or_build_engine
from crowncount.engines.cpu_network import CompiledNetwork, CpuEngine, compile_engine, has_bf16, has_exact_int8
from crowncount.engines.graph import canonical, int8, widening
from crowncount.engines.graph.calibration import Calibration
from crowncount.engines.graph.copies import eliminate_copies
from crowncount.engines.graph.folding import fold_graph
from crowncount.engines.graph.sparse_head import SparseHead
from crowncount.engines.hardware import count_usable_cores
from crowncount.engines.model import Model
from crowncount.engines.pixels import HostFrame, decode_on_cpu
from crowncount.engines.runtime import Candidates, InferenceRequest, InputTile, Precision, Size
from crowncount.engines.settings import CpuPrecision
from crowncount.errors import BadInput, BadModel, EngineError

log = logging.getLogger("crowncount.engine")
_STATIC_SHAPE_MIN_PX = 1280  # tiles whose shorter side is at least this get a static-shape network
_MAX_STATIC_NETWORKS = 3


class _BlasThreadLimit:
    """Limits NumPy's BLAS to one thread while any runtime is open, since each core already runs a stream."""

    _lock, _user_count, _limits = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            _BlasThreadLimit._user_count += 1
            if self._user_count == 1:
                self._limits.enter_context(threadpool_limits(1, "blas"))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            _BlasThreadLimit._user_count -= 1
            if not self._user_count:
                self._limits.close()


def compute_reference_anchors(model: Model, canonical_model: ModelProto) -> np.ndarray:
    """Return the output that the self-check expects for the probe tiles. Raises BadModel if there is no valid one.

    It comes from ONNX Runtime with every optimisation disabled, which shares no code with the runtimes that it checks.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.enable_cpu_mem_arena, options.log_severity_level = 1, False, 4
    tiles = _make_probe_tiles(model)

    def run_tile(tile: InputTile) -> np.ndarray:
        pixels = np.empty((1, model.height, model.width, 3), np.uint8)
        tile.frame.cut_tile(tile.left, tile.top, pixels[0])
        return session.run(None, {canonical.INPUT: pixels})[0][0].T

    try:
        session = onnxruntime.InferenceSession(canonical_model.SerializeToString(), options, ["CPUExecutionProvider"])
        with ThreadPoolExecutor(count_usable_cores()) as executor:
            anchors = np.stack(list(executor.map(run_tile, tiles)))
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise BadModel(f"{model.path.name} cannot be used: {error}") from error
    if not np.isfinite(anchors).all():  # NaN scores would look like an image without trees
        raise BadModel(f"{model.path.name} cannot be used: its scores or boxes are not numbers.")
    return anchors


def _make_probe_tiles(model: Model) -> list[InputTile]:
    return probe.make_tiles(model, lambda requests: [HostFrame.from_request(request) for request in requests])


class _EngineBuilder:
    """Compiles the variants of one model, and selects the fastest that passes the self-check."""

    def __init__(self, model: Model, precision_setting: CpuPrecision, stream_count: int) -> None:
        self._model, self._precision_setting, self._stream_count = model, precision_setting, stream_count
        self._graph = canonical.canonicalize_model(model)
        self._is_quantized = any(node.op_type == "DequantizeLinear" for node in self._graph.graph.node)
        self._calibration = Calibration.read(model.read_graph())

    def build_engine(self) -> CpuEngine:
        """Build the engine for tiles of the model's own size."""
        precisions: list[Precision] = ["bf16" if self._precision_setting != "fp32" and has_bf16() else "fp32"]
        if self._precision_setting == "auto" and (self._calibration.ranges or self._is_quantized) and has_exact_int8():
            precisions.insert(0, "int8")
        return self._select_variant(self._graph, self._model.size, precisions)

    def build_wide_engine(self, size: Size | None, precision: Precision) -> CpuEngine:
        """Build the engine for wide tiles of `size`, or of any size for None."""
        graph = widening.make_size_dynamic(self._graph, *self._model.size)
        if size:  # the probe tiles do not fit it, and the same variant has passed at the model's own size
            return self._compile_variant(graph, size, precision)
        return self._select_variant(graph, None, [precision])

    @cached_property
    def _expected(self) -> np.ndarray:
        return compute_reference_anchors(self._model, self._graph)

    def _select_variant(self, graph: ModelProto, size: Size | None, precisions: list[Precision]) -> CpuEngine:
        for precision in precisions:
            try:
                return self._check_engine(self._compile_variant(graph, size, precision))
            except (EngineError, RuntimeError) as error:
                log.warning("%s Falling back to a slower variant.", error)
        try:
            return self._check_engine(compile_engine(graph, "fp32", size))
        except (EngineError, RuntimeError) as error:
            raise BadModel(f"OpenVINO cannot run {self._model.path.name}: {error}") from error

    def _compile_variant(self, graph: ModelProto, size: Size | None, precision: Precision) -> CpuEngine:
        if self._is_quantized:  # the rewrites need floating-point weights
            return compile_engine(graph, precision, size)
        if precision == "int8":
            return compile_engine(int8.quantize_model(graph, self._calibration), precision, size)
        graph = eliminate_copies(graph)
        if size and (head := SparseHead.split_model(graph)):
            return compile_engine(graph, precision, size, head)
        return compile_engine(fold_graph(graph), precision, size)

    def _check_engine(self, engine: CpuEngine) -> CpuEngine:
        model, expected = self._model, self._expected
        candidates = CompiledNetwork(engine, self._stream_count).run_tiles(None, _make_probe_tiles(model), model.size)
        # In a quantized export, a rounding error can move a value to the next of 256 levels at any precision.
        tolerance_precision = "int8" if self._is_quantized else engine.precision
        name = f"The {engine.precision} engine for {model.name}"
        probe.check_agreement(probe.stack_anchors(candidates, model), expected, name, tolerance_precision)
        return engine


class _CpuModel:
    """The networks of one model. Those for wide tiles are loaded on first use."""

    def __init__(
        self, model: Model, precision_setting: CpuPrecision, stream_count: int, cache_directory: Path | None
    ) -> None:
        self.model, self._precision_setting = model, precision_setting
        self._stream_count, self._cache_directory = stream_count, cache_directory
        self._dynamic_network: CompiledNetwork | None = None
        self._static_networks: dict[Size, CompiledNetwork] = {}  # least recently used first
        self._wide_lock = threading.Lock()
        self.network = self._load_network("own size", lambda: self._builder.build_engine())

    def get_wide_network(self, size: Size) -> CompiledNetwork:
        with self._wide_lock:
            if self.network.engine.box_branches and min(size) >= _STATIC_SHAPE_MIN_PX:
                network = self._static_networks.pop(size, None) or self._load_wide_network(size)
                self._static_networks = dict([*self._static_networks.items(), (size, network)][-_MAX_STATIC_NETWORKS:])
                return network
            if self._dynamic_network is None:
                self._dynamic_network = self._load_wide_network(None)
            return self._dynamic_network

    @cached_property
    def _builder(self) -> _EngineBuilder:
        return _EngineBuilder(self.model, self._precision_setting, self._stream_count)

    def _load_wide_network(self, size: Size | None) -> CompiledNetwork:
        precision = self.network.engine.precision
        return self._load_network(f"wide {size} {precision}", lambda: self._builder.build_wide_engine(size, precision))

    def _load_network(self, variant: str, build_engine: Callable[[], CpuEngine]) -> CompiledNetwork:
        if self._cache_directory is None:
            return CompiledNetwork(build_engine(), self._stream_count)
        key = f"{self.model.sha256} {self._precision_setting} {variant}"
        return CompiledNetwork(load_or_build_engine(self._cache_directory, key, build_engine), self._stream_count)


class CpuRuntime:
    """Runs a batch's tiles sequentially on one stream: on a core, batching adds only cache misses."""

    backend = "openvino"
    device = "cpu"
    jpeg_decoder = "libjpeg-turbo"
    decode_batch_size = 1

    def __init__(
        self, max_batch_size: int | None = None, precision: CpuPrecision = "auto", cache_directory: Path | None = None
    ) -> None:
        self.max_batch_size = max_batch_size or 4
        self.stream_count = count_usable_cores()
        self.decode_thread_count = 1 + self.stream_count // 4
        self.on_fallback: Callable[[int], object] = lambda count: None  # never called: the CPU decodes everything
        self._precision_setting, self._cache_directory = precision, cache_directory
        self._active_streams: set[int] = set()  # indices of the streams that are running a batch
        self._exit_stack = ExitStack()
        self._models: dict[str, _CpuModel] = {}

    def load_model(self, model: Model) -> None:
        self._models[model.sha256] = _CpuModel(model, self._precision_setting, self.stream_count, self._cache_directory)
        self._exit_stack.enter_context(_BlasThreadLimit())

    def warm_model(self, model: str) -> None:
        loaded = self._models[model]
        blank = [InputTile(HostFrame(np.zeros((1, 1, 3), np.uint8), (1, 1)), 0, 0, 1)]
        networks = [loaded.network]
        if loaded.model.wide:
            networks.append(loaded.get_wide_network(loaded.model.size))
        for network in networks:
            with ThreadPoolExecutor(self.stream_count) as threads:
                runs = [
                    threads.submit(network.run_tiles, stream_index, blank, loaded.model.size)
                    for stream_index in range(self.stream_count)
                ]
                for run in runs:
                    run.result()

    def get_precision(self, model: str) -> Precision:
        return self._models[model].network.engine.precision

    def unload_model(self, model: str) -> None:
        del self._models[model]

    def decode_images(self, requests: Sequence[InferenceRequest]) -> list[Any | BadInput]:
        return [decode_on_cpu(request) for request in requests]

    def run_batch(
        self, stream_index: int, model: str, tiles: Sequence[InputTile], size: Size | None = None
    ) -> Candidates:
        loaded = self._models[model]
        network = loaded.get_wide_network(size) if size else loaded.network
        self._active_streams.add(stream_index)
        is_only_tile = len(tiles) == len(self._active_streams) == 1
        candidates = network.run_tiles(None if is_only_tile else stream_index, tiles, size or loaded.model.size)
        self._active_streams.remove(stream_index)
        return candidates

    def close(self) -> None:
        self._models.clear()
        self._exit_stack.close()
