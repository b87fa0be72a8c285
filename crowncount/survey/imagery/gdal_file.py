"""GDAL's access to a raster that is on disk, in memory or at a URL.

GDAL never connects to a URL itself, because it would follow redirects and look for sidecar files. It reads a remote
raster through a Python file system that contains nothing but the rasters that are open.
"""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from pathlib import Path, PurePosixPath
from typing import Any

import rasterio
from rasterio._vsiopener import _OPEN_FILE_EXIT_STACKS, _OPENER_REGISTRY, _opener_registration
from rasterio.abc import MultiByteRangeResourceContainer
from rasterio.io import DatasetReader, MemoryFile

from crowncount.errors import BadImage
from crowncount.survey.remote import RangeReader, RemoteFile

RasterFile = Path | bytes | RemoteFile


class GdalFile:
    """A raster file and its open datasets, which must be opened and read within `access()`."""

    def __init__(self, file: RasterFile) -> None:
        self.file, self.is_remote = file, isinstance(file, RemoteFile)
        self.read_error: Exception | None = None
        self._resources = ExitStack()
        self._path: Path | str
        if isinstance(file, Path):
            self._path, self.size = file.resolve(), file.stat().st_size
        elif isinstance(file, bytes):
            self._path, self.size = self._resources.enter_context(MemoryFile(file)).name, len(file)
        else:
            self._path, self.size = self._resources.enter_context(_file_system.mount_file(self)), file.size

    @contextmanager
    def enable_access(self) -> Iterator[None]:
        """Enable GDAL's access from this thread. A failed request is raised in place of GDAL's own error."""
        if not self.is_remote:
            yield
            return
        try:
            with _file_system.activate_opener():
                yield
        finally:
            if self.read_error:
                raise self.read_error

    def open_dataset(self, driver: str, **options: Any) -> DatasetReader:
        """Open the file with `driver` only: left to detect the format, GDAL would follow a VRT to other files."""
        dataset = rasterio.open(self._path, driver=driver, **options)
        self._resources.callback(dataset.close)
        return dataset

    def close(self) -> None:
        with _file_system.activate_opener():
            self._resources.close()


class _GdalReader(RangeReader):
    """An exception cannot pass through GDAL, so it is stored for `GdalFile.access` and the read returns no data."""

    def __init__(self, owner: GdalFile) -> None:
        assert isinstance(owner.file, RemoteFile)
        super().__init__(owner.file)
        self._owner = owner

    def get_byte_ranges(self, offsets: list[int], sizes: list[int]) -> list[bytes]:
        """rasterio calls this for the blocks of one window, and does not notice a short read."""
        ranges = [(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
        if any(end > self._file.size for _, end in ranges):
            self._owner.read_error = BadImage(f"{self._file.name} is cut short: its blocks extend past its end.")
        return self._read_ranges(ranges)

    def _read_ranges(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        if not self._owner.read_error:
            try:
                return super()._read_ranges(ranges)
            except Exception as error:
                self._owner.read_error = error
        return [b""] * len(ranges)


class _RemoteFileSystem(MultiByteRangeResourceContainer):
    """The open remote rasters, each under a random name.

    `rasterio.open(opener=...)` would add and remove a GDAL file system for each dataset, which is not thread-safe, and
    it keeps its state in context variables, which other threads lack. So this file system is registered once, at
    import, and `activate_opener` sets those variables in whichever thread calls GDAL.
    """

    def __init__(self) -> None:
        self._files: dict[str, GdalFile] = {}
        self._exit_stacks: dict[Any, Any] = {}
        context = Context()
        self._registration = _opener_registration("remote", self)
        self._root = context.run(self._registration.__enter__)
        self._registry = context[_OPENER_REGISTRY]

    @contextmanager
    def mount_file(self, file: GdalFile) -> Iterator[str]:
        name = uuid.uuid4().hex
        self._files[name] = file
        try:
            yield f"{self._root}/{name}"
        finally:
            del self._files[name]

    @contextmanager
    def activate_opener(self) -> Iterator[None]:
        registry_token = _OPENER_REGISTRY.set(self._registry)
        stacks_token = _OPEN_FILE_EXIT_STACKS.set(self._exit_stacks)
        try:
            yield
        finally:
            _OPEN_FILE_EXIT_STACKS.reset(stacks_token)
            _OPENER_REGISTRY.reset(registry_token)

    def open(self, path: str, mode: str = "r", **_: Any) -> _GdalReader:
        return _GdalReader(self._files[PurePosixPath(path).name])

    def isfile(self, path: str) -> bool:
        return PurePosixPath(path).name in self._files

    def size(self, path: str) -> int:
        return self._files[PurePosixPath(path).name].size

    def isdir(self, path: str) -> bool:
        return False

    def ls(self, path: str) -> list[str]:
        return []

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(path)


_file_system = _RemoteFileSystem()
