"""Converts a raster's bands to 8-bit RGB and a validity mask. Each choice is made once for the whole raster."""

import math
import re
from collections.abc import Iterator
from itertools import islice, product

import cv2
import numpy as np
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader
from rasterio.windows import Window

from crowncount.errors import BadInput, UnsupportedFormat

GREYSCALE_WARNING = "The image is greyscale, and models trained on colour miss trees in it."
_UNDECLARED_NODATA_WARNING = (
    "Solid black or white areas were taken as empty ground, though the raster does not mark them."
)
_COLOURS = ("red", "green", "blue")
_INITIALS = {"r": "red", "g": "green", "b": "blue"}
_INVISIBLE = re.compile(r"infra|red ?edge|thermal|\b(re|n?ir|[sml]wir|tir|ndvi)\b")
_NEAR_INFRARED = re.compile(r"(?<![a-z])nir(?![a-z])|near.?(infra|ir)", re.IGNORECASE)
_FULL_SCALES = (255, 1023, 4095, 16383, 65535)
_SAMPLE_WINDOWS, _SAMPLE_SIDE = 64, 256
# Sunlit leaves and deep shade also reach the nodata value, but in regions smaller than this kernel.
_MIN_REGION_KERNEL = np.ones((9, 9), np.uint8)
# Lossy compression shifts a flat colour by a few levels, and adds ringing in blocks that also hold imagery.
_LOSSY_SHIFT, _LOSSY_RINGING = 6, 32
_LOSSY_BLOCK = np.ones((33, 33), np.uint8)


class NoVisibleBands(UnsupportedFormat):
    """A raster of elevations, an index, or bands that do not include red, green and blue."""


def get_sample_dtype(dataset: DatasetReader) -> np.dtype:
    return np.dtype(dataset.dtypes[0].replace("_int16", ""))  # NumPy has no complex_int16


class BandReader:
    def __init__(self, dataset: DatasetReader, bands: str | None, mapped: bool, bright: float | None = None) -> None:
        """Choose the bands and scaling. `bright` is the highlight level above 8 bits; by default it is sampled."""
        self.warnings: list[str] = []
        self._dtype = get_sample_dtype(dataset)
        if self._dtype.kind not in "uif":
            raise UnsupportedFormat(f"The raster holds {dataset.dtypes[0]} values, not colours.")
        roles = dataset.colorinterp
        self._palette = _read_palette(dataset) if roles[0] == ColorInterp.palette else None
        self._indexes = self._select_colour_bands(dataset, bands)
        alpha = roles.index(ColorInterp.alpha) + 1 if ColorInterp.alpha in roles else None
        self._alpha = alpha if alpha and alpha not in self._indexes and _is_transparency(dataset, alpha) else None
        self.infrared_band = self._find_infrared_band(dataset)
        self._masked = dataset.mask_flag_enums[self._indexes[0] - 1] == [MaskFlags.per_dataset]

        nodata = dataset.nodata if self._palette is None else None  # a palette has its own alpha
        self._declared_fills = self._fills = [] if nodata is None or math.isnan(nodata) else [nodata]
        compression = dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", dataset.driver)
        self._lossy = self._dtype == np.uint8 and bool(re.search("JPEG|WEBP|JXL", compression))
        self._border_fills = set(self._declared_fills)  # the fill values that are known to occur
        if mapped:
            self._border_fills |= self._find_corner_fills(dataset)
            unmarked = nodata is None and not self._alpha and not self._masked
            self._fills = sorted(self._border_fills | {0, self._white} if unmarked else self._border_fills)
        eight_bit = self._dtype == np.uint8 or self._palette is not None
        self.bright = None if eight_bit else bright or self._sample_highlights(dataset)
        self._full_scale = self._find_full_scale(dataset)

    @property
    def _white(self) -> int:
        return 255 if self._dtype == np.uint8 or self._palette is not None else 65535

    def read(self, dataset: DatasetReader, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        """Return RGB pixels, and a mask that is 0 on empty ground or None if all pixels are valid."""
        values, valid = self._read_values(dataset, window)
        if values.dtype != np.uint8 or self._full_scale != 255:
            scaled = np.nan_to_num(values.astype(np.float32), copy=False).clip(0, self._full_scale)
            values = cv2.convertScaleAbs(scaled, alpha=255 / self._full_scale)
        return values, valid

    def read_ndvi(self, dataset: DatasetReader, window: Window) -> np.ndarray:
        """Return the NDVI, from 0 for -1 to 255 for 1. The raster must have an `infrared_band`."""
        red, infrared = dataset.read([self._indexes[0], self.infrared_band], window=window, out_dtype=np.float32)
        return cv2.divide(infrared, red + infrared, scale=255, dtype=cv2.CV_8U)

    def _find_infrared_band(self, dataset: DatasetReader) -> int | None:
        """Return the band named near-infrared, or else the unnamed fourth band of an RGB raster if it is not alpha."""
        others = [band for band in dataset.indexes if band not in self._indexes and band != self._alpha]
        names = {
            band: f"{dataset.descriptions[band - 1] or ''} {dataset.colorinterp[band - 1].name}" for band in others
        }
        if named := [band for band, name in names.items() if _NEAR_INFRARED.search(name)]:
            return named[0]
        is_unnamed = dataset.count == 4 and len(others) == 1 and not dataset.descriptions[others[0] - 1]
        return others[0] if is_unnamed and not _is_transparency(dataset, others[0]) else None

    def _read_values(self, dataset: DatasetReader, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        values = np.empty((window.height, window.width, len(self._indexes)), self._dtype)
        dataset.read(self._indexes, window=window, out=values.transpose(2, 0, 1))
        masks = []
        if self._palette is not None:
            colours = self._palette[values[..., 0]]
            values = np.ascontiguousarray(colours[..., :3])
            masks.append(colours[..., 3])
        elif len(self._indexes) == 1:
            values = values.repeat(3, axis=2)
        if self._alpha:
            masks.append(dataset.read(self._alpha, window=window))
        if self._masked:
            masks.append(dataset.read_masks(self._indexes[0], window=window))
        if values.dtype.kind == "f":
            masks.append(np.asarray(np.isfinite(values).all(axis=2)))
        masks = [mask for mask in masks if not mask.all()]
        for fill in self._fills:
            mask_fill = _mask_lossy_fill if self._lossy and fill in self._border_fills else _mask_fill
            if (outside := mask_fill(values, fill)) is not None:
                inferred = fill not in self._declared_fills and np.logical_and.reduce([~outside, *masks]).any()
                if inferred and _UNDECLARED_NODATA_WARNING not in self.warnings:
                    self.warnings.append(_UNDECLARED_NODATA_WARNING)
                masks.append(outside)
        return values, np.logical_and.reduce(masks).view(np.uint8) * np.uint8(255) if masks else None

    def _find_corner_fills(self, dataset: DatasetReader) -> set[float]:
        """Return the black or white fill values in the corners, which many exports do not declare as nodata."""
        fills: set[float] = set()
        width, height = min(dataset.width, len(_MIN_REGION_KERNEL)), min(dataset.height, len(_MIN_REGION_KERNEL))
        for top, left in product((0, dataset.height - height), (0, dataset.width - width)):
            values, valid = self._read_values(dataset, Window(left, top, width, height))
            if valid is not None:
                continue
            low, high = values.min().item(), values.max().item()
            if low == high and (low <= 0 or low in (255, self._white)):
                fills.add(low)
            elif self._lossy and high <= _LOSSY_SHIFT:
                fills.add(0)
            elif self._lossy and low >= 255 - _LOSSY_SHIFT:
                fills.add(255)
        return fills

    def _select_colour_bands(self, dataset: DatasetReader, bands: str | None) -> list[int]:
        roles = dataset.colorinterp
        if self._palette is not None:
            return [1]
        if bands:
            indexes = [int(index) for index in bands.split(",")]
            if max(indexes) > dataset.count:
                raise BadInput(f"`bands` names band {max(indexes)}, and the raster has {dataset.count}.")
            return indexes
        # Descriptions take precedence, because GDAL marks any three bands as red, green and blue.
        described = [_parse_colour(name) for name in dataset.descriptions]
        colours = [name or _parse_colour(role.name) for name, role in zip(described, roles, strict=True)]
        for stated in (described, colours):
            if all(colour in stated for colour in _COLOURS):
                return [stated.index(colour) + 1 for colour in _COLOURS]
        if any(stated not in (None, colour) for stated, colour in zip(colours, _COLOURS, strict=False)):
            listed = ", ".join(name or role.name for name, role in zip(dataset.descriptions, roles, strict=True))
            missing = " or ".join(colour for colour in _COLOURS if colour not in colours)
            raise NoVisibleBands(
                f"The raster has no {missing} band: its bands are {listed}. "
                "Supply the RGB orthomosaic, or set `bands` to choose three."
            )
        count = dataset.count - roles.count(ColorInterp.alpha)
        if count in (3, 4):
            if count == 4:
                self.warnings.append("Bands 1 to 3 were taken as red, green and blue. If they are not, set `bands`.")
            return [1, 2, 3]
        if count == 1 and self._dtype.kind == "u":
            self.warnings.append(GREYSCALE_WARNING)
            return [1]
        if count < 3:
            raise NoVisibleBands(
                f"The raster has {count} band of {self._dtype}, as an elevation model or an index has. "
                "Supply the RGB orthomosaic."
            )
        raise BadInput(
            f"The raster does not say which of its {count} bands are red, green and blue. Set `bands`, as in 3,2,1."
        )

    def _sample_highlights(self, dataset: DatasetReader) -> float | None:
        samples = []
        for window in iterate_sample_windows(dataset):
            values, valid = self._read_values(dataset, window)
            pixels = (values if valid is None else values[valid > 0]).reshape(-1, 3)[::3]
            if pixels.any():
                samples.append(pixels)
            if len(samples) == _SAMPLE_WINDOWS:
                break
        bright = float(np.percentile(np.concatenate(samples).max(axis=1), 99.5)) if samples else 0
        return bright if bright > 0 else None

    def _find_full_scale(self, dataset: DatasetReader) -> float:
        """Return the value that maps to white. The dtype does not give it: 16-bit files often hold 8 or 12 bits."""
        if self._palette is not None:
            return 255
        if self._dtype == np.uint8:
            return 2 ** min(int(dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8)), 8) - 1
        if (bright := self.bright) is None:
            return 255
        scales = (1, *_FULL_SCALES) if self._dtype.kind == "f" else _FULL_SCALES
        full = next((scale for scale in scales if bright <= scale * 1.1), math.inf)
        if bright > full * (0.1 if full == 255 else 0.35):
            return full
        self.warnings.append(f"The values fit no usual range, so {bright:.4g} was taken as white.")
        return bright


def _parse_colour(name: str | None) -> str | None:
    """Return the colour in a band's name, 'invisible' for a non-visible band such as infrared, or None."""
    name = (name or "").strip().lower()
    words = re.findall("[a-z]+", name)
    if _INVISIBLE.search(" ".join(words)):
        return "invisible"
    colours = [colour for colour in _COLOURS if colour in words]
    return colours[0] if len(colours) == 1 else _INITIALS.get(name)


def _read_palette(dataset: DatasetReader) -> np.ndarray:
    table = np.zeros((np.iinfo(dataset.dtypes[0]).max + 1, 4), np.uint8)
    for index, colour in dataset.colormap(1).items():
        table[index] = colour
    return table


def _is_transparency(dataset: DatasetReader, band: int) -> bool:
    """Return whether a band is real alpha, mostly 0 or its maximum. GDAL labels any fourth band as alpha."""
    if dataset.driver != "GTiff":
        return True
    sample = np.concatenate(
        [dataset.read(band, window=window).ravel() for window in islice(iterate_sample_windows(dataset), 8)]
    )
    return bool(np.mean((sample == 0) | (sample == sample.max())) > 0.5)


def iterate_sample_windows(dataset: DatasetReader) -> Iterator[Window]:
    """Yield windows that cover the raster, in a seeded random order so that any prefix is an even sample."""
    width = max(_SAMPLE_SIDE, dataset.block_shapes[0][1])
    height = max(_SAMPLE_SIDE**2 // width, 16)
    columns, rows = math.ceil(dataset.width / width), math.ceil(dataset.height / height)
    order = np.random.default_rng(0).permutation(columns * rows)
    for start in range(0, len(order), _SAMPLE_WINDOWS):
        for index in sorted(order[start : start + _SAMPLE_WINDOWS].tolist()):  # a PNG can only be read forwards
            left, top = index % columns * width, index // columns * height
            yield Window(left, top, min(width, dataset.width - left), min(height, dataset.height - top))


def _mask_fill(values: np.ndarray, fill: float) -> np.ndarray | None:
    """Return a mask that is False on wide regions in which every band equals `fill`, or None if there are none."""
    step = len(_MIN_REGION_KERNEL) // 2  # any region as wide as the kernel contains a sampled pixel
    if not (values[::step, ::step, 0] == fill).any():
        return None
    matches: np.ndarray
    if values.dtype == np.uint8:  # twice as fast
        matches = cv2.inRange(values, np.full(3, fill, float), np.full(3, fill, float))
    else:
        matches = ((values[..., 0] == fill) & (values[..., 1] == fill) & (values[..., 2] == fill)).view(np.uint8)
    if matches.all():
        return np.zeros(matches.shape, bool)
    if not cv2.countNonZero(cores := cv2.erode(matches, _MIN_REGION_KERNEL)):
        return None
    count, labels = cv2.connectedComponents(matches)
    regions = np.asarray(labels, np.int32)
    outside = np.ones(count, bool)
    outside[regions[cores > 0]] = False
    return outside[regions]


def _mask_lossy_fill(values: np.ndarray, fill: float) -> np.ndarray | None:
    """Return the same mask for lossy rasters: regions are flat, near `fill`, and include the ringing at their edge."""
    step = len(_MIN_REGION_KERNEL) // 2
    if not (np.abs(values[::step, ::step, 0] - np.float32(fill)) <= _LOSSY_SHIFT).any():
        return None
    near, ringing = (
        cv2.inRange(values, np.full(3, fill - tolerance, float), np.full(3, fill + tolerance, float))
        for tolerance in (_LOSSY_SHIFT, _LOSSY_RINGING)
    )
    flat = cv2.morphologyEx(np.ascontiguousarray(values[..., 1]), cv2.MORPH_GRADIENT, _MIN_REGION_KERNEL) <= 1
    cores = cv2.erode(near, _MIN_REGION_KERNEL) * flat
    if not cores.any():
        return None
    return cv2.bitwise_and(cv2.dilate(cores, _LOSSY_BLOCK), ringing) == 0
