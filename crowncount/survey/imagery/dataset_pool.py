"""Lets several threads read one raster at once. A GDAL dataset is not thread-safe, so each reader gets its own."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rasterio.io import DatasetReader

type OverviewLevel = int | None  # None is the full resolution


class DatasetPool:
    def __init__(self, open_dataset: Callable[[OverviewLevel], DatasetReader]) -> None:
        self._open_dataset = open_dataset
        self._idle: defaultdict[OverviewLevel, list[DatasetReader]] = defaultdict(list)
        self._condition = threading.Condition()
        self._reader_count = 0
        self._closed = False

    @contextmanager
    def acquire_dataset(self, level: OverviewLevel) -> Iterator[DatasetReader]:
        """Lend the most recently used idle dataset of `level`, or open another. Raises ValueError once closed."""
        with self._condition:
            if self._closed:
                raise ValueError("The raster is closed.")
            dataset = self._idle[level].pop() if self._idle[level] else self._open_dataset(level)
            self._reader_count += 1
        try:
            yield dataset
        finally:
            with self._condition:
                self._idle[level].append(dataset)
                self._reader_count -= 1
                self._condition.notify_all()

    def close(self) -> None:
        """Wait for the reads in progress and refuse new ones. The owner of the datasets can then close them."""
        with self._condition:
            self._closed = True
            self._condition.wait_for(lambda: not self._reader_count)
