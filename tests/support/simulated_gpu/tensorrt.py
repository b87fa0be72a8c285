"""TensorRT on OpenVINO, with only the API of the version in SIMULATED_TENSORRT.

Files in the SIMULATED_FAULTS directory inject faults: `broken` (it cannot load), `wrong` (its scores are off), `crash`
(a CUDA error), `hold` (batches wait until it is removed) and `slow` (each takes 50 ms). Each build appends its optimal
shape to the file `builds` there. A tile whose first pixel is magenta always causes a CUDA error.
"""

import enum
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from pycuda import driver

from crowncount.engines.cpu_network import openvino

__version__ = os.environ.get("SIMULATED_TENSORRT", "10.16.1")
_major = int(__version__.split(".")[0])
_faults = Path(os.environ["SIMULATED_FAULTS"])
if (_faults / "broken").exists():
    raise ImportError("libnvinfer.so.10: cannot open shared object file")

float16, float32 = "float16", "float32"
NetworkDefinitionCreationFlag = enum.IntEnum(
    "Flag",
    {8: {"EXPLICIT_BATCH": 0}, 10: {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1}, 11: {"STRONGLY_TYPED": 0}}[_major],
)
BuilderFlag = enum.Enum("BuilderFlag", ["FP16", "PREFER_PRECISION_CONSTRAINTS"] if _major < 11 else ["TF32"])
LayerType = enum.Enum("LayerType", "CONVOLUTION ACTIVATION ELEMENTWISE POOLING SOFTMAX REDUCE MATRIX_MULTIPLY SHUFFLE")
_LAYER_TYPES = {"Conv": LayerType.CONVOLUTION, "Sigmoid": LayerType.ACTIVATION, "Sub": LayerType.ELEMENTWISE}
ExecutionContextAllocationStrategy = enum.Enum("Strategy", "STATIC USER_MANAGED")
if _major >= 10:
    IProgressMonitor = type("IProgressMonitor", (), {})
else:
    PreviewFeature = enum.Enum("PreviewFeature", "PROFILE_SHARING_0806")


def _get_platform():
    return f"{__version__} {os.environ['SIMULATED_GPU_NAME']}".encode()


class Logger:
    ERROR = 1

    def __init__(self, severity):
        pass


class _Layer:
    precision = None

    def __init__(self, node):
        self.name, self.type = node.name, _LAYER_TYPES.get(node.op_type, LayerType.SHUFFLE)

    def get_output(self, index):
        return SimpleNamespace(dtype=float32)

    def set_output_type(self, index, dtype):
        assert dtype == self.precision


class _Network(list):
    pass


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, content):
        self._network.content = content
        self._network.extend(map(_Layer, onnx.load_model_from_string(content).graph.node))
        return True


class _Config(SimpleNamespace):
    def set_flag(self, flag):
        self.flags.add(flag.name)

    def set_preview_feature(self, feature, enabled):
        self.flags.add(feature.name)

    def add_optimization_profile(self, profile):
        self.profile = profile

    def create_timing_cache(self, content):
        return SimpleNamespace(serialize=lambda: content + b"timings;")

    def set_timing_cache(self, cache, ignore_mismatch):
        return cache.serialize().startswith(b"timings;")


class _Profile:
    def set_shape(self, name, minimum, optimal, maximum):
        assert np.less_equal(minimum, optimal).all() and np.less_equal(optimal, maximum).all()
        self.limits, self.optimal = [minimum, maximum], optimal


class Builder:
    def __init__(self, logger):
        self.create_optimization_profile = _Profile

    def create_network(self, flags):
        return _Network()

    def create_builder_config(self):
        return _Config(flags=set())

    def build_serialized_network(self, network, config):
        types = {tensor.data_type for tensor in onnx.load_model_from_string(network.content).graph.initializer}
        if _major == 8:
            assert {"FP16", "PROFILE_SHARING_0806"} <= config.flags
            assert {layer.precision for layer in network if layer.type == LayerType.ELEMENTWISE} == {float32}
            assert float16 in {layer.precision for layer in network if layer.type == LayerType.CONVOLUTION}
        else:
            assert onnx.TensorProto.FLOAT16 in types and not config.flags
        with (_faults / "builds").open("a") as builds:
            builds.write(f"{config.profile.optimal}\n")
        return b"%s\n%s\n%s" % (_get_platform(), json.dumps(config.profile.limits).encode(), network.content)


class Runtime:
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, plan):
        platform, limits, content = plan.split(b"\n", 2)
        if platform == _get_platform():
            return _Engine(content, json.loads(limits))
        return None


class _Engine:
    def __init__(self, content, limits):
        core = openvino.Core()
        self.network, self.limits = core.read_model(content), limits
        self.compiled = core.compile_model(self.network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        if _major < 10:
            self.device_memory_size = 64
            self.create_execution_context_without_device_memory = lambda: _Context(self, device_memory=None)
        else:
            self.device_memory_size_v2 = 64

    def create_execution_context(self, *strategy):
        return _Context(self, None if strategy == (ExecutionContextAllocationStrategy.USER_MANAGED,) else "own")


class _Context:
    def __init__(self, engine, device_memory):
        driver.require_context()
        self._network, self._limits, self._addresses = engine.network, engine.limits, {}
        self._request, self.device_memory = engine.compiled.create_infer_request(), device_memory
        if _major >= 10:
            self.set_device_memory = lambda address, size: setattr(self, "device_memory", address)

    def set_input_shape(self, name, shape):
        self._shape = shape
        return all(minimum <= side <= maximum for side, minimum, maximum in zip(shape, *self._limits, strict=True))

    def get_tensor_shape(self, name):
        self._network.reshape(list(self._shape))
        return tuple(self._network.output(name).shape)

    def set_tensor_address(self, name, address):
        self._addresses[name] = address

    def execute_async_v3(self, stream):
        assert self.device_memory
        driver.enqueue_operation(stream, self._run)
        return True

    def _run(self):
        while (_faults / "hold").exists():
            time.sleep(0.01)
        if (_faults / "slow").exists():
            time.sleep(0.05)
        if (_faults / "crash").exists():
            (_faults / "crash").unlink(missing_ok=True)
            raise driver.LogicError("cuStreamSynchronize failed: an illegal memory access was encountered")
        input_address, output_address = self._addresses.values()
        tiles = driver.view_memory(input_address, self._shape)
        if any(np.array_equal(tile.flat[:3], (255, 0, 255)) for tile in tiles):
            raise driver.LogicError("cuStreamSynchronize failed: an illegal memory access was encountered")
        output = self._request.infer(tiles)[0]
        if (_faults / "wrong").exists():
            output[:, 4] += 0.2
        np.copyto(driver.view_memory(output_address, output.shape, np.float32), output)
