"""Compiles a model's graph with OpenVINO, and runs tiles through it."""

import sys
import threading
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from onnx import ModelProto

from crowncount.engines.graph.sparse_head import BoxBranch, SparseHead, decode_candidates
from crowncount.engines.runtime import Candidates, InputTile, Precision, Size, select_candidates

# Importing OpenVINO's model converter sends telemetry. OpenVINO works without it if the import is blocked.
_blocked = sys.modules.setdefault("openvino.tools.ovc", None) is None  # type: ignore[arg-type]
import openvino  # noqa: E402
from openvino import opset13  # noqa: E402

if _blocked:
    del sys.modules["openvino.tools.ovc"]
# The first call fills a table under a C++ lock while releasing the GIL, so two concurrent first calls deadlock.
openvino.Type.u8.to_dtype()

_MAX_LATENCY_THREADS = 8  # one tile has too little work for more threads
# OpenVINO's Python API cannot construct this attribute, but can copy it from a model that has it.
_KERNEL_PRIORITY_MODEL = b"""<net version="11"><layers>
<layer id="0" name="input" type="Parameter" version="opset1"><data shape="" element_type="f32"/>
<rt_info><attribute name="primitives_priority" version="0" value="cpu:jit_avx2_1x1,cpu:jit_avx2"/></rt_info>
<output><port id="0" precision="FP32"/></output></layer>
<layer id="1" name="output" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""
_CPU_AVX2, _CPU_AVX512 = 11, 13  # OpenCV's feature IDs, which its Python API does not name


@cache
def _get_core() -> openvino.Core:
    return openvino.Core()


class CpuEngine(NamedTuple):
    """A model variant as OpenVINO has compiled it, in a form that can be stored."""

    precision: Precision
    blobs: list[bytes]  # the graph, or its trunk followed by each of `box_branches`
    box_branches: list[BoxBranch]  # empty unless the head is evaluated sparsely


def compile_engine(
    graph: ModelProto, precision: Precision, size: Size | None, head: SparseHead | None = None
) -> CpuEngine:
    """Compile `graph` for tiles of `size`, or of any size for None. With a `head`, compile its parts separately."""
    core, branches = _get_core(), head.branches if head else []
    models = [core.read_model((head.trunk if head else graph).SerializeToString())]
    models[0].reshape([1, *(size[::-1] if size else (-1, -1)), 3])
    for scale, branch in enumerate(branches):
        models.append(core.read_model(branch.extract_model(graph).SerializeToString()))
        models[-1].reshape(models[0].output(2 * scale + 1).partial_shape)
    if head:
        _prefer_direct_convolutions(models[0])
    options = _get_options(precision, 1, 1)
    blobs = [core.compile_model(model, "CPU", options).export_model().getvalue() for model in models]
    return CpuEngine(precision, blobs, branches)


def _prefer_direct_convolutions(model: openvino.Model) -> None:
    """With AVX2 but no AVX-512, oneDNN's direct FP32 kernels are faster than its default, batch-reduce GEMM."""
    if cv2.checkHardwareSupport(_CPU_AVX2) and not cv2.checkHardwareSupport(_CPU_AVX512):
        key = "primitives_priority_0"
        priority = _get_core().read_model(_KERNEL_PRIORITY_MODEL).get_parameters()[0].rt_info[key]
        for node in model.get_ops():
            if node.get_type_name() == "Convolution":
                node.set_rt_info(priority, key)


def _get_options(precision: Precision, stream_count: int, thread_count: int) -> dict[str, object]:
    return {
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
        # Otherwise OpenVINO runs a quantized export in INT8 even on a processor where that saturates.
        "LP_TRANSFORMS_MODE": precision == "int8",
        "NUM_STREAMS": stream_count,
        "INFERENCE_NUM_THREADS": thread_count,
        "ENABLE_CPU_PINNING": False,  # the cores are shared with decoding and HTTP
    }


class _InferStream(NamedTuple):
    request: openvino.InferRequest
    branches: list[openvino.InferRequest]  # the box branches, which read the request's outputs in place

    def run_branch(self, scale: int) -> np.ndarray:
        return self.branches[scale].infer(share_outputs=True)[0][0]


class CompiledNetwork:
    """An engine that is loaded on first use, twice: with a stream per core for throughput, and with one for latency."""

    def __init__(self, engine: CpuEngine, stream_count: int) -> None:
        self.engine, self._stream_count = engine, stream_count
        self._streams: dict[int, list[_InferStream]] = {}  # by stream count
        self._load_lock = threading.Lock()

    def run_tiles(self, stream_index: int | None, tiles: Sequence[InputTile], size: Size) -> Candidates:
        """Run `tiles` sequentially on one stream, or on the latency stream for None. A stream is not thread-safe."""
        stream = self._get_streams(1 if stream_index is None else self._stream_count)[stream_index or 0]
        pixels, candidates = np.empty((1, size[1], size[0], 3), np.uint8), []
        for frame, left, top, confidence in tiles:
            frame.cut_tile(left, top, pixels[0])
            stream.request.infer(pixels, share_inputs=True, share_outputs=True)
            outputs = [tensor.data for tensor in stream.request.output_tensors]
            if branches := self.engine.box_branches:
                maps = [output[0] for output in outputs]
                candidates.append(decode_candidates(branches, maps, size[1], confidence, stream.run_branch))
            else:
                candidates += select_candidates(outputs[0], [confidence])
        return candidates

    def _get_streams(self, stream_count: int) -> list[_InferStream]:
        if stream_count not in self._streams:
            with self._load_lock:
                if stream_count not in self._streams:
                    self._streams[stream_count] = self._create_streams(stream_count)
        return self._streams[stream_count]

    def _create_streams(self, stream_count: int) -> list[_InferStream]:
        thread_count = max(stream_count, min(self._stream_count, _MAX_LATENCY_THREADS))
        core, options = _get_core(), _get_options(self.engine.precision, stream_count, thread_count)
        compiled, *branches = [core.import_model(blob, "CPU", options) for blob in self.engine.blobs]
        streams = [_InferStream(compiled.create_infer_request(), []) for _ in range(stream_count)]
        for scale, branch in enumerate(branches):
            for stream in streams:
                stream.branches.append(branch.create_infer_request())
                stream.branches[-1].set_input_tensor(stream.request.get_output_tensor(2 * scale + 1))
        return streams


def measure_tensor_ranges(graph: ModelProto, tensors: Sequence[str], tiles: Sequence[np.ndarray]) -> np.ndarray:
    """Return the minimum and maximum of each tensor for each tile, in FP32, with shape [tiles, tensors, 2]."""
    core = _get_core()
    network = core.read_model(graph.SerializeToString())
    network.reshape([1, *tiles[0].shape])
    outputs = network.add_outputs(list(tensors))
    request = core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
    ranges = []
    for tile in tiles:
        request.infer(tile[None], share_outputs=True)
        values = [request.get_output_tensor(network.get_result_index(output)).data for output in outputs]
        ranges.append([(array.min(), array.max()) for array in values])
    return np.array(ranges)


def describe_platform() -> str:
    """Return a string that differs wherever a compiled engine may not be reused."""
    processor = _get_core().get_property("CPU", "FULL_DEVICE_NAME")
    return f"{openvino.get_version()} {processor} {cv2.getCPUFeaturesLine()} {has_bf16()} {has_exact_int8()}"


@cache
def has_bf16() -> bool:
    return "BF16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@cache
def has_exact_int8() -> bool:
    """Test a worst-case INT8 convolution. Without VNNI, pairs of 8-bit products are summed in 16 bits and saturate."""
    shape, white = [1, 64, 8, 8], np.float32(255)
    pixels = opset13.parameter(shape, np.float32)
    rounded = opset13.fake_quantize(pixels, 0 * white, white, 0 * white, white, 256)
    limit, ones = np.float32(1), opset13.constant(np.ones((16, 64, 3, 3), np.float32))
    kernel = opset13.fake_quantize(ones, -limit, limit, -limit, limit, 255)
    sums = opset13.convolution(rounded, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    compiled = _get_core().compile_model(openvino.Model([sums], [pixels]), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return bool(np.allclose(compiled(np.full(shape, white))[0], 64 * 9 * white, rtol=1e-3))
