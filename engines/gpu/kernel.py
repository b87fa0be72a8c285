"""Compiles the CUDA kernels with NVRTC, which needs no CUDA toolkit on the host."""

from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from crowncount.engines.runtime import PADDING_VALUE
from crowncount.errors import EngineError


def compile_cubin(capability: tuple[int, int]) -> bytes:
    """Compile every .cu file of this package into one module, for GPUs of compute `capability`."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.cu")))
    program = _check_result(nvrtc.nvrtcCreateProgram(source, b"kernels.cu", 0, [], []))
    options = [b"--gpu-architecture=sm_%d%d" % capability, b"-DPADDING_VALUE=%d" % PADDING_VALUE]
    if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        messages = bytearray(_check_result(nvrtc.nvrtcGetProgramLogSize(program)))
        nvrtc.nvrtcGetProgramLog(program, messages)
        raise EngineError(f"NVRTC cannot compile for compute capability {capability}: {messages[:-1].decode()}")
    cubin = bytearray(_check_result(nvrtc.nvrtcGetCUBINSize(program)))
    _check_result(nvrtc.nvrtcGetCUBIN(program, cubin))
    _check_result(nvrtc.nvrtcDestroyProgram(program))
    return bytes(cubin)


def _check_result(result: tuple[Any, ...]) -> Any:
    """Return the value of an NVRTC call, or raise EngineError if its status is not success."""
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise EngineError(f"NVRTC failed: {result[0].name}.")
    return result[-1]
