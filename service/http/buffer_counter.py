"""The total size of the request bodies that all HTTP processes hold in memory."""

import fcntl
import mmap
import os
from contextlib import suppress
from pathlib import Path


class BufferCounter:
    """Each process writes its own counter in a shared memory map and reads the sum, so updates need no lock.

    A process adds to its counter before it reads the sum, so two that race cannot both miss a full budget.
    """

    def __init__(self, directory: Path, process_count: int) -> None:
        with (directory / "buffered-bytes").open("a+b") as file:
            os.ftruncate(file.fileno(), 8 * process_count)
            self._counters = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._index = next(index for index in range(process_count) if _try_lock(directory / f"http-{index}.lock"))
        self._counters[self._index] = 0  # a killed predecessor may have left a count

    def add_bytes(self, size: int) -> None:
        self._counters[self._index] += size

    @property
    def total_bytes(self) -> int:
        return sum(self._counters)


def _try_lock(path: Path) -> bool:
    """Lock `path` for the life of this process, unless it is already locked."""
    descriptor = os.open(path, os.O_CREAT | os.O_WRONLY, 0o600)
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    os.close(descriptor)
    return False
