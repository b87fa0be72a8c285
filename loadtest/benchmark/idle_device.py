"""The `crowncount` command on a GPU that does nothing, so that all of its processor time is the host's own work.

The GPU runtime runs unchanged over stubs of NVIDIA's libraries. Every tile gets the candidates in the file that
IDLE_CANDIDATES names. The device sleeps for IDLE_BATCH_S in each batch, so that batches fill as they do on a busy GPU.
The service's child processes import this module again, which installs the stubs there too.
"""

import os
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from crowncount.engines import hardware, probe
from crowncount.engines.gpu import builder

_BATCH_S = float(os.environ["IDLE_BATCH_S"])
_CANDIDATES = np.load(os.environ["IDLE_CANDIDATES"])


def _do_nothing(*_: Any, **__: Any) -> Any:
    return 1


def _create_factory(**members: Any) -> Callable[..., Any]:
    instance = SimpleNamespace(**members)
    return lambda *_, **__: instance


def _allocate_page_locked(shape: tuple[int, ...], dtype: Any, **_: Any) -> np.ndarray:
    if dtype == np.float32:  # the rows of a batch's candidates
        return np.resize(_CANDIDATES, shape)
    return np.full(shape, len(_CANDIDATES), dtype) if dtype == np.int32 else np.empty(shape, dtype)


def _mark_scans_valid(destination: np.ndarray, *_: Any) -> None:
    destination.fill(1)


def _decode_files(files: list[bytes], images: list[Any], **_: Any) -> list[Any]:
    time.sleep(_BATCH_S / 4)
    return images


def _run_batch(*_: Any) -> bool:
    time.sleep(_BATCH_S)
    return True


_create_context = _create_factory(
    **dict.fromkeys(("set_tensor_address", "set_input_shape"), _do_nothing),
    get_tensor_shape=lambda name: (1, 6, len(_CANDIDATES)),
    execute_async_v3=_run_batch,
)
_driver = SimpleNamespace(
    **dict.fromkeys(("init", "mem_alloc", "memcpy_htod_async"), _do_nothing),
    Device=_create_factory(retain_primary_context=_create_factory(push=_do_nothing, pop=_do_nothing)),
    Stream=_create_factory(handle=0),
    Event=_create_factory(record=_create_factory(synchronize=_do_nothing)),
    MemoryError=MemoryError,
    event_flags=SimpleNamespace(BLOCKING_SYNC=1, DISABLE_TIMING=2),
    host_alloc_flags=SimpleNamespace(DEVICEMAP=2),
    module_from_buffer=_create_factory(get_function=lambda name: _do_nothing),
    pagelocked_empty=_allocate_page_locked,
    memcpy_dtoh_async=_mark_scans_valid,
)
_codec = SimpleNamespace(
    **dict.fromkeys(("Backend", "DecodeParams"), _do_nothing),
    BackendKind=SimpleNamespace(HW_GPU_ONLY=0, GPU_ONLY=0, HYBRID_CPU_GPU=0),
    Decoder=_create_factory(decode=_decode_files),
    as_image=lambda source, cuda_stream: source.__cuda_array_interface__,
)
_create_engine = _create_factory(
    create_execution_context=_create_context,
    create_execution_context_without_device_memory=_create_context,
    device_memory_size=1,
)
_tensorrt = SimpleNamespace(
    __name__="tensorrt", __version__="0", Runtime=_create_factory(deserialize_cuda_engine=_create_engine)
)
_STUBS: dict[str, Any] = {
    "pycuda": SimpleNamespace(driver=_driver),
    "nvidia": SimpleNamespace(nvimgcodec=_codec),
    "nvidia.nvimgcodec": _codec,
    "cuda.bindings": SimpleNamespace(nvrtc=None),
}
sys.modules |= _STUBS

from crowncount.engines.gpu import kernel, streams  # noqa: E402

_cuda = _create_factory(cuCtxGetStreamPriorityRange=_do_nothing, cuStreamSetAttribute=_do_nothing)
for module, name, replacement in (
    (hardware, "_list_visible_gpus", lambda: [hardware.Gpu(0, "Idle", "GPU-0", (9, 0))]),
    (builder, "load_tensorrt", lambda has_gpu: _tensorrt),
    (builder, "get_logger", _do_nothing),
    (builder, "build_engine", lambda *_: (b"idle", b"")),
    (kernel, "compile_cubin", _do_nothing),
    (streams, "_load_driver", _cuda),
    (streams, "CudaGraph", _create_factory(launch=_run_batch)),
    (probe, "check_agreement", _do_nothing),
):
    assert hasattr(module, name), f"{module.__name__} has no attribute {name}"
    setattr(module, name, replacement)

if __name__ == "__main__":
    from crowncount.cli import main

    main()
