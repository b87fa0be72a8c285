"""A site as one `ImageSource`, whose windows are rendered from the site's files on demand."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import numpy as np

from crowncount.engines.pixels import ExifOrientation
from crowncount.engines.runtime import PADDING_VALUE
from crowncount.errors import BadInput
from crowncount.survey.geo.ground import Ground
from crowncount.survey.imagery.resampling import Strip, read_resampled
from crowncount.survey.imagery.source import ImageRegion
from crowncount.survey.imagery.window import Window
from crowncount.survey.site.layout import SiteLayout


class Compositor(Protocol):
    warnings: list[str]

    def render_window(self, window: Window, size: tuple[int, int], check: Callable[[], None] | None) -> Strip:
        """Render `window` of the site's grid as downsampled to `size`. `check` is called before each file is read."""

    def close(self) -> None: ...


class CompositeSource:
    block_shape: tuple[int, int] | None = (4, 4)
    forward_only = reads_in_parallel = False

    def __init__(self, site: SiteLayout, ground: Ground, compositor: Compositor) -> None:
        self.width, self.height, self.ground, self.orientation = site.width, site.height, ground, ground.north_up
        self._site, self._compositor = site, compositor
        self._lock = threading.Lock()  # compositors are not thread-safe

    @property
    def warnings(self) -> list[str]:
        return [*self._site.warnings, *self._compositor.warnings]

    def read(self, window: Window, size: tuple[int, int]) -> ImageRegion:
        return self._read_region(window, size, self.orientation, None)

    def read_preview(self, size: tuple[int, int], check: Callable[[], None] | None = None) -> np.ndarray:
        return np.asarray(self._read_region(Window(0, 0, *size), size, ExifOrientation(), check).image)

    def close(self) -> None:
        with self._lock:
            self._compositor.close()

    def _read_region(
        self, window: Window, size: tuple[int, int], orientation: ExifOrientation, check: Callable[[], None] | None
    ) -> ImageRegion:
        """Render at the coarsest power-of-two level with twice the requested detail, as with a raster's overviews."""
        width, height = size[::-1] if orientation.swap else size
        factor = 2 ** max(math.floor(math.log2(min(self.width / width, self.height / height))) - 1, 0)
        level = math.ceil(self.width / factor), math.ceil(self.height / factor)
        with self._lock:
            return read_resampled(
                partial(self._compositor.render_window, size=level, check=check), level, window, size, orientation
            )


def create_empty_strip(window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels and mask of a window that has no valid ground yet."""
    width, height = window.size
    return np.full((height, width, 3), PADDING_VALUE, np.uint8), np.zeros((height, width), np.uint8)


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Prefix the message of any BadInput with `name`, to identify the file among the site's many."""
    try:
        yield
    except BadInput as error:
        raise type(error)(f"{name}: {error}") from error
