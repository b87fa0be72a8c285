"""An image that the engine decodes whole: a photo, a tile, or pixels in memory."""

from collections.abc import Callable

import numpy as np

from crowncount.engines.pixels import ExifOrientation, downscale_image
from crowncount.engines.runtime import EncodedImage
from crowncount.survey.geo.camera import Camera
from crowncount.survey.geo.ground import Ground
from crowncount.survey.imagery.source import ImageRegion
from crowncount.survey.imagery.window import Window


class Photo:
    orientation = ExifOrientation()
    block_shape: tuple[int, int] | None = None
    forward_only = reads_in_parallel = False

    def __init__(
        self, image: EncodedImage | np.ndarray, ground: Ground, warnings: list[str], camera: Camera | None = None
    ) -> None:
        self.image, self.ground, self.warnings, self.camera = image, ground, warnings, camera
        if isinstance(image, EncodedImage):
            stored = image.width, image.height
            self.width, self.height = stored[::-1] if ExifOrientation.from_exif(image.orientation).swap else stored
        else:
            self.height, self.width = image.shape[:2]

    def read(self, window: Window, size: tuple[int, int]) -> ImageRegion:
        return ImageRegion(self.image, Window(0, 0, *size))

    def read_preview(self, size: tuple[int, int], check: Callable[[], None] | None = None) -> np.ndarray:
        return downscale_image(self.image, size)

    def close(self) -> None:
        pass
