"""Device memory for decoded images. Buffers are reused, because an allocation stalls every stream."""

import threading
from collections import defaultdict, deque
from typing import Any

from pycuda import driver

_MAX_FREE_BYTES = 1 << 30


class DeviceBuffer:
    __slots__ = ("_allocation", "address", "capacity", "view_size", "views")

    def __init__(self, capacity: int) -> None:
        self._allocation = driver.mem_alloc(capacity)
        self.address, self.capacity = int(self._allocation), capacity
        self.views: dict[int, Any] = {}  # the JPEG decoder's view of the buffer, by stream handle
        self.view_size = 0, 0  # the width and height of those views


class DeviceBufferPool:
    """Unlike pycuda's pool, it needs no CUDA context in the thread that releases a buffer by adding to `released`."""

    def __init__(self) -> None:
        self.released: deque[DeviceBuffer] = deque()
        self._free: defaultdict[int, list[DeviceBuffer]] = defaultdict(list)
        self._free_bytes = 0
        self._lock = threading.RLock()

    def acquire_buffer(self, min_bytes: int) -> DeviceBuffer:
        """Return an uninitialised buffer of at least `min_bytes`. Raises driver.MemoryError if the GPU is full."""
        step = 1 << max(min_bytes.bit_length() - 3, 8)
        capacity = -(-min_bytes // step) * step
        with self._lock:
            while self.released:
                buffer = self.released.popleft()
                self._free[buffer.capacity].append(buffer)
                self._free_bytes += buffer.capacity
            if self._free[capacity]:
                self._free_bytes -= capacity
                return self._free[capacity].pop()
            if self._free_bytes > _MAX_FREE_BYTES:
                self.clear()
        try:
            return DeviceBuffer(capacity)
        except driver.MemoryError:
            self.clear()
            return DeviceBuffer(capacity)

    def clear(self) -> None:
        with self._lock:
            self.released.clear()
            self._free.clear()
            self._free_bytes = 0


class DeviceFrame:
    """`width` by `height` RGB pixels in device memory, which represent an image of `size`."""

    __slots__ = ("_pool", "address", "buffer", "height", "size", "width")

    def __init__(
        self, pool: DeviceBufferPool, buffer: DeviceBuffer, width: int, height: int, size: tuple[int, int]
    ) -> None:
        self._pool, self.buffer, self.address = pool, buffer, buffer.address
        self.width, self.height, self.size = width, height, size

    def __del__(self) -> None:
        self._pool.released.append(self.buffer)
