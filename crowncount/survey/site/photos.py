"""Renders a flight's photos onto its map grid."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import cv2
import numpy as np

from crowncount.engines.pixels import downscale_image
from crowncount.engines.runtime import EncodedImage
from crowncount.survey.imagery.opening import open_image
from crowncount.survey.imagery.photo import Photo
from crowncount.survey.imagery.resampling import Strip
from crowncount.survey.imagery.window import Window
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.remote import RemoteFile
from crowncount.survey.site.composite import create_empty_strip, prefix_errors
from crowncount.survey.site.layout import FlightLayout, SiteLayout

_DECODED_BYTES = 192 << 20


def decode_photo(file: Path | RemoteFile, reduction: float, settings: SurveySettings) -> np.ndarray:
    """Decode a photo in sensor orientation, ignoring its orientation tag, and downsample it by `reduction`."""
    image = cast(EncodedImage, cast(Photo, open_image(file, Options(), settings)).image)
    size = max(round(image.width / reduction), 1), max(round(image.height / reduction), 1)
    return downscale_image(replace(image, orientation=1), size)


def project_points(
    camera: np.ndarray, x: np.ndarray, y: np.ndarray, depth: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Project grid points into a photo, as fractions of its width and height."""
    across, down, forward = (row[0] * x + row[1] * y + row[2] * depth + row[3] for row in camera.tolist())
    return across / forward, down / forward


def sample_photo(photo: np.ndarray, across: np.ndarray, down: np.ndarray, interpolation: int) -> np.ndarray:
    columns, rows = across * photo.shape[1] - 0.5, down * photo.shape[0] - 0.5
    return cv2.remap(
        photo, columns.astype(np.float32), rows.astype(np.float32), interpolation, borderMode=cv2.BORDER_REPLICATE
    )


def upsample_window(coarse: np.ndarray, window: Window, size: tuple[int, int]) -> np.ndarray:
    """Return `window` of the map `coarse` after bilinear upsampling to `size`."""
    step = np.divide(coarse.shape[::-1], size)
    first = (np.add(window[:2], 0.5)) * step - 0.5
    left, top = np.maximum(first, 0).astype(int)
    right, bottom = (np.multiply(window[2:], step) + 2).astype(int)
    to_coarse = np.column_stack([np.diag(step), first - (left, top)])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(coarse[top:bottom, left:right], to_coarse, window.size, None, flags, cv2.BORDER_REPLICATE)


class PhotoCompositor:
    def __init__(self, site: SiteLayout, files: Sequence[Path | RemoteFile], settings: SurveySettings) -> None:
        self._site, self._files, self._settings = site, files, settings
        self._layout = cast(FlightLayout, site.layout)
        self._decoded: dict[tuple[int, int], np.ndarray] = {}  # an LRU cache by owner and reduction
        self.warnings: list[str] = []

    def render_window(self, window: Window, size: tuple[int, int], check: Callable[[], None] | None) -> Strip:
        pixels, valid = create_empty_strip(window)
        layout, step = self._layout, np.divide((self._site.width, self._site.height), size)
        x, y = np.arange(window.left, window.right) + 0.5, np.arange(window.top, window.bottom) + 0.5
        columns = (x * layout.owners.shape[1] / size[0]).astype(int)
        rows = (y * layout.owners.shape[0] / size[1]).astype(int)
        owners = layout.owners[rows][:, columns]
        in_view = np.unique(layout.owners[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]).tolist()
        reduction = round(step.min())
        # Cached photos are rendered first, before others evict them.
        for owner in sorted(in_view, key=lambda owner: (owner, reduction) not in self._decoded):
            if owner < 0 or not (mask := cv2.compare(owners, owner, cv2.CMP_EQ)).any():
                continue
            if check:
                check()
            left, top, width, height = cv2.boundingRect(mask)
            inside = np.s_[top : top + height, left : left + width]
            part = Window(window.left + left, window.top + top, window.left + left + width, window.top + top + height)
            depths = upsample_window(layout.depths, part, size)
            on_grid = (
                (x[None, inside[1]] * step[0]).astype(np.float32),
                (y[inside[0], None] * step[1]).astype(np.float32),
            )
            across, down = project_points(layout.cameras[owner], *on_grid, depths)
            colours = sample_photo(self._load_photo(owner, reduction), across, down, cv2.INTER_CUBIC)
            cv2.copyTo(colours, mask[inside], pixels[inside])
            valid[inside] |= mask[inside]
        return pixels, None if valid.all() else valid

    def close(self) -> None:
        self._decoded.clear()

    def _load_photo(self, owner: int, reduction: int) -> np.ndarray:
        if (pixels := self._decoded.pop((owner, reduction), None)) is None:
            while sum(cached.nbytes for cached in self._decoded.values()) > _DECODED_BYTES:
                del self._decoded[next(iter(self._decoded))]
            index = int(self._layout.indexes[owner])
            with prefix_errors(self._site.names[index]):
                pixels = decode_photo(self._files[index], reduction, self._settings)
            if len(self._layout.gains):
                pixels = cv2.convertScaleAbs(pixels, alpha=float(self._layout.gains[owner]))
        self._decoded[owner, reduction] = pixels
        return pixels
