"""CUDA contexts, streams and graphs. pycuda has no calls for priorities or graphs, so those use ctypes."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from pycuda import driver

from crowncount.errors import EngineError

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: the stream does not wait for CUDA's default stream
_PRIORITY = 8  # CU_STREAM_ATTRIBUTE_PRIORITY
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED: other threads may allocate memory during a capture

type Dimensions = tuple[int, int, int]


@contextmanager
def activate_context(context: Any) -> Iterator[None]:
    """Make a CUDA context current. pycuda aborts the process if a thread ends with a context still pushed."""
    context.push()
    try:
        yield
    finally:
        context.pop()


class CudaStream:
    """Call its methods with the GPU's context current."""

    def __init__(self, high_priority: bool = False) -> None:
        self.cuda = driver.Stream(_NON_BLOCKING)
        self.handle: int = self.cuda.handle
        self._done = driver.Event(driver.event_flags.BLOCKING_SYNC | driver.event_flags.DISABLE_TIMING)
        if high_priority:  # if the driver refuses, the stream keeps the default priority
            value = (ctypes.c_int * 16)()  # a union of 64 bytes, which begins with the priority
            _load_driver().cuCtxGetStreamPriorityRange(ctypes.byref(ctypes.c_int()), value)
            _load_driver().cuStreamSetAttribute(ctypes.c_void_p(self.handle), _PRIORITY, value)

    def launch_kernel(self, kernel: Any, grid: Dimensions, block: Dimensions, *arguments: Any) -> None:
        kernel(*arguments, grid=grid, block=block, stream=self.cuda)

    def synchronize(self) -> None:
        """Sleep until the stream is idle. CUDA's own stream synchronisation would keep a core busy."""
        self._done.record(self.cuda).synchronize()


class CudaGraph:
    """The operations that `enqueue` adds to `stream`, recorded so that one call launches them all."""

    def __init__(self, stream: CudaStream, enqueue: Callable[[], object]) -> None:
        self._stream, self._executable, graph = ctypes.c_void_p(stream.handle), ctypes.c_void_p(), ctypes.c_void_p()
        _call_driver("cuStreamBeginCapture_v2", self._stream, _RELAXED_CAPTURE)
        try:
            enqueue()
        finally:
            _call_driver("cuStreamEndCapture", self._stream, ctypes.byref(graph))
        _call_driver("cuGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, ctypes.c_ulonglong(0))
        _call_driver("cuGraphDestroy", graph)
        weakref.finalize(self, _load_driver().cuGraphExecDestroy, self._executable).atexit = False

    def launch(self) -> None:
        _call_driver("cuGraphLaunch", self._executable, self._stream)


@cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call_driver(function: str, *arguments: Any) -> None:
    if status := getattr(_load_driver(), function)(*arguments):
        raise EngineError(f"{function} failed with CUDA error {status}.")
