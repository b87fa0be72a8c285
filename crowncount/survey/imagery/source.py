"""The interface through which the pipeline reads an image of any format."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from crowncount.engines.pixels import ExifOrientation, HostFrame, downscale_image
from crowncount.engines.runtime import EncodedImage
from crowncount.survey.geo.ground import Ground
from crowncount.survey.imagery.window import Window


class ImageRegion(NamedTuple):
    """Part of an image. Resampling `image` to the size of `window` gives that window of the resampled image."""

    image: EncodedImage | np.ndarray
    window: Window
    valid: np.ndarray | None = None  # a mask over `window` that is 0 on empty ground; None if all is valid

    def get_mask(self, window: Window) -> np.ndarray | None:
        if self.valid is None:
            return None
        (left, top), (right, bottom) = (
            self._to_mask_pixels(np.reshape(window, (2, 2)), self.valid).round().astype(int).tolist()
        )
        left, top = min(left, self.valid.shape[1] - 1), min(top, self.valid.shape[0] - 1)
        return self.valid[max(top, 0) : max(bottom, top + 1), max(left, 0) : max(right, left + 1)]

    def sample_mask(self, points: np.ndarray) -> np.ndarray:
        if self.valid is None:
            return np.ones(len(points), bool)
        x, y = self._to_mask_pixels(points, self.valid).astype(int).clip(0, np.subtract(self.valid.shape[::-1], 1)).T
        return self.valid[y, x] > 0

    def _to_mask_pixels(self, points: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return (points - self.window[:2]) * np.divide(mask.shape[::-1], self.window.size)


class ImageSource(Protocol):
    width: int  # of the upright image, in whose pixels boxes are reported
    height: int
    ground: Ground
    orientation: ExifOrientation  # from the upright image to the north-up image that `read` uses
    block_shape: tuple[int, int] | None  # tiles to read at once, across and down; None to read all at once
    reads_in_parallel: bool  # whether `read` gains from being called by several threads at once
    forward_only: bool  # whether reading a row decodes all earlier rows, so that one pass is cheapest

    @property
    def warnings(self) -> list[str]: ...

    def read(self, window: Window, size: tuple[int, int]) -> ImageRegion:
        """Return a region that contains `window` of the image as resampled to `size`."""

    def read_preview(self, size: tuple[int, int], check: Callable[[], None] | None = None) -> np.ndarray:
        """Return the whole upright image in RGB, at `size` or smaller. `check` may raise to cancel the read."""

    def close(self) -> None: ...


def read_crop(source: ImageSource, box: Sequence[float], size: tuple[int, int]) -> np.ndarray:
    """Return RGB pixels of `size` for `box`, given in upright pixels. Pixels outside the image are grey."""
    scale = np.divide(size, np.subtract(box[2:], box[:2]))
    scaled_size = np.maximum(np.rint(scale * (source.width, source.height)), 1).astype(int).tolist()
    corner = np.rint(scale * box[:2]).astype(int)
    requested = Window(
        *source.orientation.inverse.restore_boxes(np.concatenate([corner, corner + size]), *scaled_size).tolist()
    )
    width, height = scaled_size[::-1] if source.orientation.swap else scaled_size
    region = source.read(Window(*np.clip(requested, 0, (width, height) * 2).tolist()), (width, height))
    pixels = np.empty((*requested.size[::-1], 3), np.uint8)
    frame = HostFrame(downscale_image(region.image, region.window.size), region.window.size)
    frame.cut_tile(requested.left - region.window.left, requested.top - region.window.top, pixels)
    return source.orientation.inverse.orient_pixels(pixels)
