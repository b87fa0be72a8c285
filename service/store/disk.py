"""Keeps free space on the data directory's disk, since even deleting a job starts with a write to SQLite."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from crowncount.service.errors import DiskFull

_HEADROOM_BYTES = 32 << 20
_RELEASE_BYTES = 1 << 20  # enough for a few dozen small transactions


class DiskSpace:
    """Stops the service's writes short of a full disk, and holds a reserve file in case another program fills it."""

    def __init__(self, data_dir: Path) -> None:
        self.directory = data_dir.absolute()
        self._reserve = self.directory / "reserve"

    def check_free_space(self, additional_bytes: int) -> None:
        """Raise DiskFull if writing `additional_bytes` would use the headroom."""
        if additional_bytes > self._get_available_bytes():
            raise DiskFull

    def release_reserve(self) -> None:
        """Shrink the reserve file if the disk is full. Call this before a transaction that must not fail."""
        with suppress(FileNotFoundError):
            if shutil.disk_usage(self.directory).free < _RELEASE_BYTES:
                os.truncate(self._reserve, max(self._reserve.stat().st_size - _RELEASE_BYTES, 0))

    def refill_reserve(self) -> None:
        size = self._get_headroom_bytes() // 2
        if self._get_available_bytes() > size:
            with self._reserve.open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, size)

    def _get_headroom_bytes(self) -> int:
        return min(_HEADROOM_BYTES, shutil.disk_usage(self.directory).total // 8)

    def _get_available_bytes(self) -> int:
        return shutil.disk_usage(self.directory).free - self._get_headroom_bytes()
