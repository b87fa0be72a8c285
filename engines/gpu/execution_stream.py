"""One CUDA stream that runs one engine: it cuts the tiles, infers, and selects the candidates."""

import math
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from pycuda import driver

from crowncount.engines.gpu.builder import Shape, is_legacy_tensorrt
from crowncount.engines.gpu.streams import CudaGraph, CudaStream
from crowncount.engines.graph import canonical
from crowncount.engines.runtime import Candidates, InputTile, Size
from crowncount.errors import EngineError

TILE_SPEC = np.dtype(
    [("pixels", "u8")]
    + [(name, "i4") for name in ("width", "height", "scaled_width", "scaled_height", "left", "top")]
    + [("confidence", "f4")],
    align=True,
)
_EMPTY_TILE = (0, 0, 0, 0, 0, 0, 0, math.inf)  # all padding, and no candidates
_CUT_BLOCK, _SELECT_BLOCK = (32, 8, 1), (256, 1, 1)
_ROW_LENGTH = 6


class _Binding(NamedTuple):
    """An execution context, with the input shape that is set on it."""

    context: Any
    shape: Shape
    anchor_count: int


class ExecutionStream:
    """Call its methods with the GPU's context current."""

    def __init__(self, engine: Any, max_shape: Shape, kernels: Any) -> None:
        self._engine, self._max_batch_size = engine, max_shape[0]
        self._cut_tiles, self._count_candidates, self._copy_candidates = map(
            kernels.get_function, ("cut_tiles", "count_candidates", "copy_candidates")
        )
        self._stream = CudaStream()
        self._workspace: Any = None
        self._graphs: dict[Shape, tuple[CudaGraph, _Binding]] = {}  # by the shape of the batch before padding
        self._binding = _bind_shape(engine.create_execution_context(), max_shape)
        self._specs = driver.pagelocked_empty((self._max_batch_size,), TILE_SPEC)
        # The GPU writes these two directly. With unified addressing, they have the same address on both sides.
        mapped, output_size = driver.host_alloc_flags.DEVICEMAP, max_shape[0] * self._binding.anchor_count * _ROW_LENGTH
        self._rows = driver.pagelocked_empty((output_size,), np.float32, mem_flags=mapped)
        self._row_counts = driver.pagelocked_empty((self._max_batch_size,), np.int32, mem_flags=mapped)
        self._device_specs = driver.mem_alloc(self._specs.nbytes)
        self._device_tiles = driver.mem_alloc(math.prod(max_shape))
        self._device_anchors = driver.mem_alloc(self._rows.nbytes)
        self._device_range_counts = driver.mem_alloc(self._row_counts.nbytes * _SELECT_BLOCK[0])

    def run_tiles(self, tiles: Sequence[InputTile], size: Size) -> Candidates:
        """Run tiles of `size`. The batcher fills a batch by area, so small wide tiles may need several launches."""
        if len(tiles) > (limit := self._max_batch_size):
            return self.run_tiles(tiles[:limit], size) + self.run_tiles(tiles[limit:], size)
        shape = len(tiles), size[1], size[0], 3
        graph, binding = self._graphs.get(shape) or (None, self._binding)
        if graph is None and binding.shape != shape:
            self._binding = binding = _bind_shape(binding.context, shape)
        specs = [(f.address, f.width, f.height, *f.size, left, top, confidence) for f, left, top, confidence in tiles]
        self._specs[: binding.shape[0]] = specs + [_EMPTY_TILE] * (binding.shape[0] - len(tiles))
        if graph:
            graph.launch()
        else:
            self._enqueue_batch(binding)
        self._stream.synchronize()
        rows = np.ndarray((len(tiles), binding.anchor_count, _ROW_LENGTH), np.float32, self._rows)
        return [rows[index, :count].copy() for index, count in enumerate(self._row_counts[: len(tiles)].tolist())]

    def capture_graphs(self, trt: ModuleType, batch_sizes: Sequence[int], size: Size) -> None:
        """Record a CUDA graph for each of the ascending `batch_sizes`. Other batches are padded to the next one.

        TensorRT forbids changing the shape of a context that a graph was captured from. So each graph has its own
        context, and they share one workspace because they never run at the same time.
        """
        is_legacy = is_legacy_tensorrt(trt)
        workspace_bytes = self._engine.device_memory_size if is_legacy else self._engine.device_memory_size_v2
        self._workspace = driver.mem_alloc(max(workspace_bytes, 1))
        self._specs[:] = [_EMPTY_TILE] * self._max_batch_size
        for batch_size in reversed(batch_sizes):
            if is_legacy:
                context = self._engine.create_execution_context_without_device_memory()
            else:
                context = self._engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            binding = _bind_shape(context, (batch_size, size[1], size[0], 3))
            if is_legacy:
                context.device_memory = int(self._workspace)
            else:
                context.set_device_memory(int(self._workspace), workspace_bytes)
            self._enqueue_batch(binding)  # the first run of a shape does set-up work that cannot be captured
            self._stream.synchronize()
            graph = CudaGraph(self._stream, partial(self._enqueue_batch, binding))
            for tile_count in range(1, batch_size + 1):
                self._graphs[tile_count, *binding.shape[1:]] = graph, binding

    def discard_graphs(self) -> None:
        self._graphs.clear()
        self._workspace = None

    def _enqueue_batch(self, binding: _Binding) -> None:
        context, (tile_count, height, width, _), anchor_count = binding
        stream, specs = self._stream, self._device_specs
        driver.memcpy_htod_async(specs, self._specs.view(np.uint8), stream.cuda)
        grid = -(-width // _CUT_BLOCK[0]), -(-height // _CUT_BLOCK[1]), tile_count
        stream.launch_kernel(
            self._cut_tiles, grid, _CUT_BLOCK, specs, self._device_tiles, np.int32(width), np.int32(height)
        )
        context.set_tensor_address(canonical.INPUT, int(self._device_tiles))
        context.set_tensor_address(canonical.OUTPUT, int(self._device_anchors))
        if not context.execute_async_v3(stream.handle):
            raise EngineError(f"TensorRT could not run a batch of shape {binding.shape}.")
        grid = tile_count, 1, 1
        inputs = specs, self._device_anchors, np.int32(anchor_count), self._device_range_counts
        outputs = np.uintp(self._rows.ctypes.data), np.uintp(self._row_counts.ctypes.data)
        stream.launch_kernel(self._count_candidates, grid, _SELECT_BLOCK, *inputs)
        stream.launch_kernel(self._copy_candidates, grid, _SELECT_BLOCK, *inputs, *outputs)


def _bind_shape(context: Any, shape: Shape) -> _Binding:
    if context is None:
        raise EngineError("The GPU has too little memory for the model. Reduce `max_batch`.")
    if not context.set_input_shape(canonical.INPUT, shape):
        raise EngineError(f"The engine does not accept a batch of shape {shape}.")
    return _Binding(context, shape, context.get_tensor_shape(canonical.OUTPUT)[2])
