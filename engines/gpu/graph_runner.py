"""Runs an ONNX graph other than a detector, such as the classifier's backbone, as an FP16 TensorRT engine."""

import copy
import math

import numpy as np
from onnx import ModelProto
from pycuda import driver

from crowncount.engines.gpu import builder
from crowncount.engines.gpu.cache import EngineCache
from crowncount.engines.gpu.streams import CudaStream, activate_context
from crowncount.engines.graph import editing
from crowncount.engines.hardware import Gpu
from crowncount.engines.settings import EngineSettings
from crowncount.errors import EngineError


class GraphRunner:
    """The graph has one uint8 input of a static 4-D shape and one float32 output. It serves one thread at a time."""

    def __init__(self, graph: ModelProto, gpu: Gpu, settings: EngineSettings) -> None:
        graph = copy.deepcopy(graph)
        for node in graph.graph.node:
            node.name = node.output[0]
        (graph_input,), (graph_output,) = graph.graph.input, graph.graph.output
        batch_size, height, width, channels = (side.dim_value for side in graph_input.type.tensor_type.shape.dim)
        shape = batch_size, height, width, channels
        # The sums of squares in a normalisation overflow FP16.
        fp32_tensors = {node.output[0] for node in graph.graph.node if node.op_type == "LayerNormalization"}
        half_tensors = editing.find_input_dependent_tensors(graph.graph) - fp32_tensors - {graph_output.name}

        cache = EngineCache(settings, gpu)
        driver.init()
        self._cuda_context = driver.Device(gpu.index).retain_primary_context()
        with activate_context(self._cuda_context):
            options = builder.BuildOptions(shape, shape, shape, optimization_level=1)
            built = cache.get_graph_engine(graph.graph.name, graph, half_tensors, options)
            self._trt = cache.trt.Runtime(builder.get_logger(cache.trt))
            self._engine = self._trt.deserialize_cuda_engine(built.content)
            self._context = self._engine and self._engine.create_execution_context()
            if self._context is None:
                raise EngineError(f"TensorRT cannot load the engine {built.path} on this GPU.")
            self._context.set_input_shape(graph_input.name, shape)
            self._output = driver.pagelocked_empty(tuple(self._context.get_tensor_shape(graph_output.name)), np.float32)
            self._device_input = driver.mem_alloc(math.prod(shape))
            self._device_output = driver.mem_alloc(self._output.nbytes)
            self._context.set_tensor_address(graph_input.name, int(self._device_input))
            self._context.set_tensor_address(graph_output.name, int(self._device_output))
            self._stream, self._input_shape = CudaStream(), shape

    def run(self, batch: np.ndarray) -> np.ndarray:
        if (batch.shape, batch.dtype) != (self._input_shape, np.uint8):
            raise ValueError(f"batch must be uint8 of shape {self._input_shape}, not {batch.dtype} {batch.shape}.")
        with activate_context(self._cuda_context):
            driver.memcpy_htod_async(self._device_input, np.ascontiguousarray(batch), self._stream.cuda)
            if not self._context.execute_async_v3(self._stream.handle):
                raise EngineError("TensorRT could not run a batch.")
            driver.memcpy_dtoh_async(self._output, self._device_output, self._stream.cuda)
            self._stream.synchronize()
        return self._output.copy()

    def close(self) -> None:
        with activate_context(self._cuda_context):
            del self._context, self._engine, self._trt
            del self._stream, self._output, self._device_input, self._device_output
