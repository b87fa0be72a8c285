"""Presents an orthophoto with north up and square pixels, for cutting into tiles."""

from dataclasses import dataclass

import numpy as np
import shapely

from crowncount.engines.pixels import HostFrame, downscale_image
from crowncount.errors import BadInput
from crowncount.survey.imagery.source import ImageRegion, ImageSource
from crowncount.survey.imagery.window import Window
from crowncount.training.dataset.images import fit_size

MAX_UPSCALE = 8
MIN_IMAGE_PX = 32
COARSE_SIDE_PX = 256


@dataclass
class NorthUpRaster:
    """An image with north up and square pixels, at the tiles' resolution."""

    source: ImageSource
    scale: np.ndarray  # along the source's own axes
    gsd_m: float | None
    _frame: tuple[ImageRegion, HostFrame] | None = None

    @classmethod
    def from_source(cls, source: ImageSource, gsd_m: float | None) -> NorthUpRaster:
        source_gsd_m = source.ground.gsd_xy_m
        if gsd_m and not source_gsd_m:
            raise BadInput(f"cannot resample to {gsd_m:g} m per pixel, because the image's own resolution is unknown.")
        gsd_m = gsd_m or source.ground.gsd_m
        scale = np.divide(source_gsd_m, gsd_m) if source_gsd_m and gsd_m else np.ones(2)
        if scale.max() > MAX_UPSCALE:
            raise BadInput(f"{gsd_m:g} m per pixel would enlarge it {scale.max():.0f} times. Is the unit metres?")
        if scale.max() < 0.5 and max(source.width, source.height) * scale.max() < MIN_IMAGE_PX:
            raise BadInput(f"{gsd_m:g} m per pixel would leave it too small to show a crown. Is the unit metres?")
        if np.allclose(scale, 1, atol=0.005):  # projected metres differ slightly from ground metres
            scale = np.ones(2)
        pixels = np.array([source.width, source.height])
        return cls(source, np.maximum((pixels * scale).round(), 1) / pixels, gsd_m)

    @property
    def _unrotated_size(self) -> tuple[int, int]:
        return round(self.source.width * self.scale[0]), round(self.source.height * self.scale[1])

    @property
    def size(self) -> tuple[int, int]:
        return self._unrotated_size[::-1] if self.source.orientation.swap else self._unrotated_size

    def to_source(self, window: Window) -> np.ndarray:
        return self.source.orientation.restore_boxes(np.array(window), *self.size) / np.tile(self.scale, 2)

    def project_shapes(self, shapes: np.ndarray) -> np.ndarray:
        """Project shapes from longitude and latitude to this raster's pixels."""
        to_pixels = self.source.ground.to_pixels
        if to_pixels is None or self.source.ground.estimated:
            raise BadInput("outlines can be placed only on a GeoTIFF with a coordinate reference system.")

        def to_view(lonlat: np.ndarray) -> np.ndarray:
            as_boxes = np.tile(to_pixels(lonlat) * self.scale, 2)
            return self.source.orientation.inverse.restore_boxes(as_boxes, *self._unrotated_size)[:, :2]

        return shapely.transform(shapes, to_view)

    def sample_valid_points(self) -> tuple[np.ndarray, float]:
        """Return a regular grid of points on valid pixels, and the square metres that each represents."""
        size = fit_size(*self.size, min(COARSE_SIDE_PX, max(self.size)))
        points = np.indices(size).reshape(2, -1).T + 0.5
        step = np.divide(self.size, size)
        imaged = self.source.read(Window(0, 0, *size), size).sample_mask(points)
        return points[imaged] * step, float(step.prod() * (self.gsd_m or 1) ** 2)

    def read(self, window: Window) -> tuple[ImageRegion, np.ndarray]:
        # A photo is read whole, so it is decoded once for all its tiles.
        if self._frame is None or self.source.block_shape is not None:
            patch = self.source.read(window, self.size)
            self._frame = patch, HostFrame(downscale_image(patch.image, patch.window.size), patch.window.size)
        patch, frame = self._frame
        rgb = np.empty((*window.size[::-1], 3), np.uint8)
        frame.cut_tile(window.left - patch.window.left, window.top - patch.window.top, rgb)
        return patch, rgb
