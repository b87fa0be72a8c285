"""Reads a dataset's image files with the same code as the service."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import shapely
from PIL import Image

from crowncount.errors import BadInput
from crowncount.survey.imagery.opening import SUFFIXES, open_image
from crowncount.survey.imagery.source import ImageSource
from crowncount.survey.options import Options, SurveySettings

_get_settings = cache(SurveySettings.resolve)


@dataclass(frozen=True)
class ImageHeader:
    path: Path
    width: int
    height: int
    gsd_m: float | None
    footprint: shapely.Polygon | None


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def is_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff")


@contextmanager
def open_dataset_image(path: Path) -> Iterator[ImageSource]:
    """Open an image, and prefix any BadInput with its path so that it can be found among thousands."""
    try:
        with closing(open_image(path, Options(), _get_settings())) as source:
            yield source
    except BadInput as error:
        raise type(error)(f"{path}: {error}") from error


def compute_footprint(source: ImageSource, box: np.ndarray) -> shapely.Polygon | None:
    """Return the polygon, in longitude and latitude, of a pixel box, or None without georeferencing."""
    to_lonlat = source.ground.to_lonlat
    return shapely.transform(shapely.box(*box), to_lonlat) if to_lonlat else None


def read_header(path: Path) -> ImageHeader:
    with open_dataset_image(path) as source:
        ground = compute_footprint(source, np.array([0, 0, source.width, source.height]))
        return ImageHeader(path, source.width, source.height, source.ground.gsd_m, ground)


def fit_size(width: int, height: int, side: int) -> tuple[int, int]:
    """Scale (`width`, `height`) so that the longer side is `side`."""
    return max(round(width * side / max(width, height)), 1), max(round(height * side / max(width, height)), 1)


def read_rgb(path: Path, side: int | None = None) -> np.ndarray:
    """Return the upright pixels, at their original size or with a longer side of `side`."""
    with open_dataset_image(path) as source:
        size = fit_size(source.width, source.height, side) if side else (source.width, source.height)
        return cv2.resize(source.read_preview(size), size)


def compute_excess_green(rgb: np.ndarray) -> np.ndarray:
    """Return each pixel's excess-green index, which is positive on leaves."""
    red, green, blue = np.moveaxis(rgb.astype(np.int16), 2, 0)
    return 2 * green - red - blue


def write_rgb(path: Path, rgb: np.ndarray) -> None:
    # Colour tells species apart, so JPEGs keep it at full resolution.
    Image.fromarray(rgb).save(path, quality=95, subsampling=0)
