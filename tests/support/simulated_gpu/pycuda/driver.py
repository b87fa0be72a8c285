"""pycuda over host memory. As on a GPU, a stream's work happens later, and every call needs a current context.

Files in the SIMULATED_FAULTS directory inject faults: with `low-memory`, allocations of over 8 MB fail, and with
`empty-graphs`, a CUDA graph records nothing.
"""

import ctypes
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_thread = threading.local()
_streams = {}
_graphs = [None]
_faults = Path(os.environ["SIMULATED_FAULTS"])


class Error(Exception):
    pass


class LogicError(Error):
    pass


class MemoryError(Error):
    pass


def require_context():
    if not getattr(_thread, "depth", 0):
        raise LogicError("no currently active context")


def view_memory(address, shape, dtype=np.uint8):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(int(address)), dtype).reshape(shape)


def enqueue_operation(handle, operation):
    require_context()
    _streams[handle].operations.append(operation)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _begin_capture(handle):
    assert not _streams[handle].operations


@ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)
def _end_capture(handle):
    _graphs.append([] if (_faults / "empty-graphs").exists() else _streams[handle].operations)
    _streams[handle].operations = []
    return len(_graphs) - 1


@ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_void_p)
def _launch_graph(graph, handle):
    _streams[handle].operations += _graphs[graph]


def init():
    library = ctypes.CDLL("libcuda.so.1")
    for name, callback in (
        ("begin_capture", _begin_capture),
        ("end_capture", _end_capture),
        ("launch_graph", _launch_graph),
    ):
        ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(callback, ctypes.c_void_p).value


class Device:
    def __init__(self, index):
        assert index < int(os.environ["SIMULATED_GPUS"])

    def retain_primary_context(self):
        return _Context()


class _Context:
    def push(self):
        _thread.depth = getattr(_thread, "depth", 0) + 1

    def pop(self):
        require_context()
        _thread.depth -= 1


class Stream:
    def __init__(self, flags=0):
        require_context()
        self.handle, self.operations = id(self), []
        _streams[self.handle] = self


host_alloc_flags = SimpleNamespace(DEVICEMAP=2)
event_flags = SimpleNamespace(BLOCKING_SYNC=1, DISABLE_TIMING=2)


class Event:
    """The only way to wait that is offered, since the others spin."""

    def __init__(self, flags):
        require_context()
        assert flags & event_flags.BLOCKING_SYNC

    def record(self, stream):
        self._stream = stream
        return self

    def synchronize(self):
        require_context()
        while self._stream.operations:
            self._stream.operations.pop(0)()


class _Allocation:
    def __init__(self, size):
        self._memory = np.full(size, 0xAB, np.uint8)

    def __int__(self):
        return self._memory.ctypes.data


def mem_alloc(size):
    require_context()
    if size > 8e6 and (_faults / "low-memory").exists():
        raise MemoryError("cuMemAlloc failed: out of memory")
    return _Allocation(size)


def pagelocked_empty(shape, dtype, mem_flags=0):
    require_context()
    return np.empty(shape, dtype)


def memcpy_htod_async(destination, source, stream):
    assert source.flags.c_contiguous
    enqueue_operation(stream.handle, lambda: np.copyto(view_memory(destination, source.shape, source.dtype), source))


def memcpy_dtoh_async(destination, source, stream):
    enqueue_operation(
        stream.handle, lambda: np.copyto(destination, view_memory(source, destination.shape, destination.dtype))
    )


class _Module:
    def get_function(self, name):
        launch = ctypes.CDLL(str(Path(os.environ["SIMULATED_LIBRARIES"], "launch.so")))[f"launch_{name}"]

        def enqueue_kernel(*arguments, block, grid, stream):
            sizes = (ctypes.c_int * 3)(*grid), (ctypes.c_int * 3)(*block)
            words = (ctypes.c_size_t * len(arguments))(*map(int, arguments))
            enqueue_operation(stream.handle, lambda: launch(*sizes, words))

        return enqueue_kernel


def module_from_buffer(cubin):
    require_context()
    assert cubin.startswith(b"\x7fELF")
    return _Module()
