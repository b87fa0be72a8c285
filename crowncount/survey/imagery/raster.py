"""An image of any size, read by windows through GDAL."""

import logging
import math
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
import rasterio
from rasterio.env import set_gdal_config
from rasterio.errors import NotGeoreferencedWarning, RasterBlockError, RasterioError
from rasterio.io import DatasetReader

from crowncount.engines.hardware import count_usable_cores
from crowncount.engines.pixels import ExifOrientation
from crowncount.errors import BadImage, TooLarge, UnsupportedFormat
from crowncount.survey.imagery.bands import BandReader, get_sample_dtype
from crowncount.survey.imagery.dataset_pool import DatasetPool, OverviewLevel
from crowncount.survey.imagery.gdal_file import GdalFile, RasterFile
from crowncount.survey.imagery.georeference import read_ground
from crowncount.survey.imagery.resampling import Strip, read_resampled
from crowncount.survey.imagery.source import ImageRegion
from crowncount.survey.imagery.window import Window
from crowncount.survey.options import Options

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_AS_STORED = ExifOrientation()
_MAX_BLOCK_BYTES = 256 << 20  # a block is decoded whole, and held two or three times over
_SMALL_BLOCK_BYTES = 16 << 20
_MIN_THREADED_BLOCK_PX = 128 * 128
_MAX_PIXELS_PER_BYTE = 1000
_DAMAGED = "The raster is damaged or cut short. Copy or export it again."

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # reported in the result
if "GDAL_CACHEMAX" not in os.environ:
    set_gdal_config("GDAL_CACHEMAX", 256 << 20)  # by default it grows to a twentieth of the host's memory

_damage = threading.local()


def _record_damage(record: logging.LogRecord) -> bool:
    """Record a damaged JPEG block in a TIFF, which GDAL reports only as a warning in the reading thread."""
    if re.search(r"JPEGLib: ?(Corrupt|Premature)", record.getMessage()):
        _damage.seen = True
        return False
    return True


for _name in ("rasterio._env", "rasterio._err"):
    logging.getLogger(_name).addFilter(_record_damage)
    logging.getLogger(_name).setLevel(logging.WARNING)  # regardless of the parent logger's level


def check_size(
    width: int,
    height: int,
    max_pixels: int,
    setting: str = "CROWNCOUNT_MAX_PIXELS",
    error_type: type[TooLarge] = TooLarge,
) -> None:
    if width * height > max_pixels:
        raise error_type(
            f"The image is {width} x {height} pixels, over the limit of {max_pixels / 1e6:,.6g} megapixels ({setting})."
        )


class Raster:
    def __init__(
        self,
        file: RasterFile,
        driver: str,
        options: Options,
        orientation: ExifOrientation = _AS_STORED,
        forward_only: bool = False,
    ) -> None:
        """Open `file` with `driver` only: with format detection, GDAL would follow a VRT's links to other files."""
        self._driver, self._options, self.forward_only = driver, options, forward_only
        self._bands_lock = threading.Lock()
        self._file = GdalFile(file)
        self._bands: BandReader | None = None
        self._datasets = DatasetPool(self._open_level)
        try:
            with self._guard_read(None) as dataset:
                reject_external_links(dataset, file)
                ground = read_ground(dataset, file)
        except BaseException:
            self.close()
            raise
        self._mapped = ground.to_lonlat is not None
        self.ground = ground.with_gsd(options.gsd_m)
        # GIS programs ignore a map's orientation tag, and picture viewers ignore a picture's transform.
        self.orientation = ground.north_up
        self._stored_orientation = self.orientation if self._mapped else orientation
        stored = dataset.width, dataset.height
        self.width, self.height = stored[::-1] if orientation.swap and not self._mapped else stored
        # Each dataset has its own cache, so parallel readers would download a remote file's shared blocks twice.
        self.reads_in_parallel = not forward_only and not self._file.is_remote
        # A strip is always decoded whole, so blocks of tiles extend along the strips.
        striped = dataset.block_shapes[0][1] >= dataset.width > 4096
        self.block_shape: tuple[int, int] | None = (4, 4)
        if striped:
            self.block_shape = (1, 24) if self._stored_orientation.swap else (24, 1)

    @property
    def warnings(self) -> list[str]:
        return self._bands.warnings if self._bands else []

    def read(self, window: Window, size: tuple[int, int]) -> ImageRegion:
        return self._read_region(window, size, self._stored_orientation)

    def read_ndvi(self, window: Window, size: tuple[int, int]) -> np.ndarray | None:
        """Return the NDVI of the pixels that `read` returns, or None if the raster has no near-infrared band."""
        if not (bands := self.get_band_reader()).infrared_band:
            return None

        def read_strip(dataset: DatasetReader, strip: rasterio.windows.Window) -> Strip:
            return cv2.cvtColor(bands.read_ndvi(dataset, strip), cv2.COLOR_GRAY2RGB), None

        region = self._read_region(window, size, self._stored_orientation, read_strip=read_strip)
        return cv2.extractChannel(np.ascontiguousarray(region.image), 0)

    def read_unrotated(
        self, window: Window, size: tuple[int, int], check: Callable[[], None] | None = None
    ) -> ImageRegion:
        """Read as `read` does, but without rotating a georeferenced raster to north-up."""
        return self._read_region(window, size, _AS_STORED if self._mapped else self._stored_orientation, check)

    def read_preview(self, size: tuple[int, int], check: Callable[[], None] | None = None) -> np.ndarray:
        return np.asarray(self.read_unrotated(Window(0, 0, *size), size, check).image)

    def get_band_reader(self, bright: float | None = None) -> BandReader:
        """Return the band reader, creating it on the first call, after the caller has checked the size.

        Creating it reads pixel data. `bright` sets the scaling, so that all tiles of a site can use the same.
        """
        if self._bands is None:
            with self._bands_lock, self._guard_read(None) as dataset:
                self._bands = self._bands or self._create_band_reader(dataset, bright)
        return self._bands

    def close(self) -> None:
        self._datasets.close()
        self._file.close()

    def _read_region(
        self,
        window: Window,
        size: tuple[int, int],
        orientation: ExifOrientation,
        check: Callable[[], None] | None = None,
        read_strip: Callable[[DatasetReader, rasterio.windows.Window], Strip] | None = None,
    ) -> ImageRegion:
        read_window = read_strip or self.get_band_reader().read
        level = self._select_level(size[::-1] if orientation.swap else size)
        with self._guard_read(level) as dataset:
            stored_size = dataset.width, dataset.height

        def read(strip: Window) -> Strip:
            if check:
                check()
            with self._guard_read(level) as dataset:
                return read_window(dataset, rasterio.windows.Window(strip.left, strip.top, *strip.size))

        return read_resampled(read, stored_size, window, size, orientation)

    def _create_band_reader(self, dataset: DatasetReader, bright: float | None) -> BandReader:
        tiny = dataset.width * dataset.height > self._file.size * _MAX_PIXELS_PER_BYTE
        if tiny and self._driver == "GTiff" and not _has_stored_block(dataset):
            raise BadImage(f"The TIFF declares {dataset.width} x {dataset.height} pixels, and holds none.")
        return BandReader(dataset, self._options.bands, self._mapped, bright)

    def _select_level(self, size: tuple[int, int]) -> OverviewLevel:
        """Return the smallest overview with twice the detail of `size`, because GDAL's default overviews alias."""
        with self._guard_read(None) as full:
            max_factor = min(full.width / size[0], full.height / size[1]) / 2
            factors = full.overviews(1) if self._driver == "GTiff" and max_factor >= 1.99 else []
        usable = [(factor, level) for level, factor in enumerate(factors) if factor <= max_factor * 1.01]
        return max(usable)[1] if usable else None

    def _open_level(self, level: OverviewLevel) -> DatasetReader:
        options = {} if level is None else {"overview_level": level}
        dataset = self._file.open_dataset(self._driver, **options)
        # Multithreaded decompression keeps the engine busy, but triples the cost for thin strips. It would also
        # request a remote file's blocks one at a time, instead of a window's blocks together.
        has_large_blocks = math.prod(dataset.block_shapes[0]) >= _MIN_THREADED_BLOCK_PX
        if self._driver == "GTiff" and has_large_blocks and not self._file.is_remote:
            dataset.close()
            threads = max(count_usable_cores() // 2, min(count_usable_cores(), 2))
            dataset = self._file.open_dataset(self._driver, num_threads=threads, **options)
        _check_blocks(dataset)
        return dataset

    @contextmanager
    def _guard_read(self, level: OverviewLevel) -> Iterator[DatasetReader]:
        """Lend a dataset of `level` to this thread, and turn GDAL's errors and warnings into BadImage."""
        try:
            # Without these options, GDAL silently fills in the missing part of a damaged JPEG or PNG.
            with (
                self._file.enable_access(),
                rasterio.Env(GDAL_ERROR_ON_LIBJPEG_WARNING=True, GDAL_PNG_WHOLE_IMAGE_OPTIM=False),
            ):
                _damage.seen = False
                with self._datasets.acquire_dataset(level) as dataset:
                    yield dataset
                if _damage.seen:
                    raise BadImage(_DAMAGED)
        except (RasterioError, ValueError) as error:
            if "missing codec" in str(error):
                raise UnsupportedFormat("The TIFF's compression cannot be read. Save it with Deflate.") from error
            raise BadImage(_DAMAGED) from error


def _check_blocks(dataset: DatasetReader) -> None:
    """Raise TooLarge for blocks that need much memory to decode, or that are far larger than the raster."""
    rows, columns = dataset.block_shapes[0]
    size = rows * columns * dataset.count * get_sample_dtype(dataset).itemsize
    oversized = rows * columns > 4 * dataset.width * dataset.height
    if size > (_SMALL_BLOCK_BYTES if oversized else _MAX_BLOCK_BYTES):
        raise TooLarge(
            f"The raster is stored in blocks of {columns} x {rows} pixels. Save it as a GeoTIFF with tiles of 512."
        )


def reject_external_links(dataset: DatasetReader, file: RasterFile) -> None:
    """Reject overviews and masks that GDAL would open from another location or with another driver."""
    if "OVERVIEW_FILE" in map(str.upper, dataset.tags(ns="OVERVIEWS")):
        raise UnsupportedFormat("The raster's metadata points to another file. Supply a self-contained GeoTIFF.")
    if isinstance(file, Path):
        for suffix in (".ovr", ".OVR", ".msk", ".MSK"):
            with suppress(FileNotFoundError), file.with_name(file.name + suffix).open("rb") as sidecar:
                if sidecar.read(4) not in TIFF_SIGNATURES:
                    raise UnsupportedFormat(f"{file.name}{suffix}, beside the raster, is not a TIFF. Remove it.")


def _has_stored_block(dataset: DatasetReader) -> bool:
    rows, columns = dataset.block_shapes[0]
    for row, column in np.ndindex(math.ceil(dataset.height / rows), math.ceil(dataset.width / columns)):
        with suppress(RasterBlockError):
            return bool(dataset.block_size(1, row, column))
    return False
