"""Shared memory through which images reach an engine process, which then neither receives nor copies them.

It is an anonymous file, which /dev/shm's size does not limit and which disappears with its processes.
"""

import ctypes
import mmap
import os
from contextlib import suppress
from pathlib import Path

_MFD_CLOEXEC = 1
_CAPACITY_BYTES = 512 << 20  # of address space: pages are allocated when first written


class SharedArena:
    """The sender's side, with a first-fit allocator. The receiver maps `path`."""

    def __init__(self, capacity: int = _CAPACITY_BYTES) -> None:
        # Standalone builds of Python lack os.memfd_create.
        self._descriptor = ctypes.CDLL(None).memfd_create(b"crowncount-images", _MFD_CLOEXEC)
        os.ftruncate(self._descriptor, capacity)
        self.path = Path(f"/proc/{os.getpid()}/fd/{self._descriptor}")
        self._memory = mmap.mmap(self._descriptor, capacity)
        self._allocations: list[range] = []  # by ascending offset
        self._recent_end = 0  # the highest offset used since `trim_memory` last ran

    def store_bytes(self, data: bytes | memoryview) -> range | None:
        """Copy `data` into the arena and return its byte range, or None if no free range is large enough."""
        start, index = 0, 0
        for allocation in self._allocations:
            if allocation.start - start >= len(data):
                break
            start, index = allocation.stop, index + 1
        allocation = range(start, start + len(data))
        if not data or allocation.stop > len(self._memory):
            return None
        self._allocations.insert(index, allocation)
        self._recent_end = max(self._recent_end, allocation.stop)
        self._memory[start : allocation.stop] = data
        return allocation

    def release_range(self, allocation: range) -> None:
        self._allocations.remove(allocation)

    def trim_memory(self) -> None:
        """Return to the system the pages beyond those that were used since the previous call."""
        start = -(-self._recent_end // mmap.PAGESIZE) * mmap.PAGESIZE
        if start < len(self._memory):
            with suppress(OSError):  # gVisor does not implement it, and keeps the pages
                self._memory.madvise(mmap.MADV_REMOVE, start)
        self._recent_end = self._allocations[-1].stop if self._allocations else 0


def map_arena(path: Path) -> memoryview:
    with path.open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0))
