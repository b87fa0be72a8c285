"""Decoding, orienting and resampling images on the CPU."""

import io
import re
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import BmpImagePlugin, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from crowncount.engines.runtime import PADDING_VALUE, EncodedImage, InferenceRequest
from crowncount.errors import BadImage, BadInput

_READERS: dict[str, type[ImageFile.ImageFile]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WEBP": WebPImagePlugin.WebPImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
}
_PNG_HEADER, _PNG_CHUNK_HEAD = 33, 8  # in bytes
# Quirks that some cameras write into intact files. Any other libjpeg warning means that pixels are lost.
# More than 8 unread bytes at the end mean that damage desynchronised the decoder, and it finished early.
_HARMLESS_WARNING = re.compile(
    r"Invalid SOS parameters|unknown JFIF revision"
    r"|extraneous bytes before marker 0x(?!d[0-79])| [1-8] extraneous bytes before marker 0xd9"
)
# Zero padding before EOI. The first 4 zeros stay, since they may be data. The rest must go before a strict decode,
# because zeros are valid Huffman codes, and would complete a scan whose end was overwritten with them.
_ZERO_PADDING = re.compile(rb"(?<=[^\0]\0{4})\0++(?=\xff++\xd9)")
_SEGMENT_START = re.compile(rb"\xff[^\0\xff]")


class ExifOrientation(NamedTuple):
    """The transform from stored pixels to upright ones: swap the axes, then mirror each."""

    swap: bool = False
    mirror_x: bool = False
    mirror_y: bool = False

    @classmethod
    def from_exif(cls, orientation: int) -> ExifOrientation:
        return cls(orientation in (5, 6, 7, 8), orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8))

    @property
    def inverse(self) -> ExifOrientation:
        return ExifOrientation(True, self.mirror_y, self.mirror_x) if self.swap else self

    def orient_pixels(self, pixels: np.ndarray) -> np.ndarray:
        if self.swap:
            pixels = cv2.transpose(pixels)
        if self.mirror_x:
            pixels = cv2.flip(pixels, 1)
        return cv2.flip(pixels, 0) if self.mirror_y else pixels

    def restore_boxes(self, boxes: np.ndarray, width: int, height: int) -> np.ndarray:
        """Convert `boxes` from an upright image of `width` by `height` to the stored one."""
        left, top, right, bottom = boxes.T
        if self.mirror_x:
            left, right = width - right, width - left
        if self.mirror_y:
            top, bottom = height - bottom, height - top
        return np.stack((top, left, bottom, right) if self.swap else (left, top, right, bottom), axis=-1)


def open_header(data: bytes | memoryview, format: str) -> ImageFile.ImageFile:
    """Return Pillow's reader, without `Image.open`'s limit on pixels: callers apply the configured one."""
    return _READERS[format](io.BytesIO(data))


def decode_image(image: EncodedImage, reduction_factor: int = 1) -> np.ndarray:
    """Return upright RGB pixels. A JPEG is decoded `reduction_factor` (1, 2, 4 or 8) times smaller, which is faster."""
    try:
        if image.format == "JPEG":
            pixels = _decode_jpeg(image, reduction_factor)
        elif (png_pixels := _decode_intact_png(image)) is not None:
            pixels = png_pixels
        else:
            pixels = np.asarray(open_header(image.data, image.format).convert("RGB"))
    except Exception as error:  # decoders report damage through many types
        raise BadImage(f"The {image.format} image is damaged or cut short: {error}.") from error
    return ExifOrientation.from_exif(image.orientation).orient_pixels(pixels)


def _decode_jpeg(image: EncodedImage, reduction_factor: int) -> np.ndarray:
    size = (
        {"min_width": -(-image.width // reduction_factor), "min_height": -(-image.height // reduction_factor)}
        if reduction_factor > 1
        else {}
    )
    try:
        return simplejpeg.decode_jpeg(image.data, **size)
    except ValueError as error:
        scan_offset = open_header(image.data, "JPEG").fp.tell()  # type: ignore[union-attr]
        if len(header := _remove_header_padding(image.data[:scan_offset])) < scan_offset:
            return _decode_jpeg(replace(image, data=b"".join((header, image.data[scan_offset:]))), reduction_factor)
        if _HARMLESS_WARNING.search(str(error)):
            return simplejpeg.decode_jpeg(image.data, strict=False, **size)
        if not (padding := _ZERO_PADDING.search(image.data, scan_offset)):
            raise
    unpadded = b"".join((image.data[: padding.start()], b"\xff\xd9"))
    return _decode_jpeg(replace(image, data=unpadded), reduction_factor)


def _remove_header_padding(header: bytes | memoryview) -> bytes:
    """Return a JPEG's header without the bytes between its segments, which simplejpeg rejects in any mode."""
    segments, offset = [header[:2]], 2
    while marker := _SEGMENT_START.search(header, offset):
        offset = marker.end() + int.from_bytes(header[marker.end() : marker.end() + 2])
        segments.append(header[marker.start() : offset])
    return b"".join(segments)


def _decode_intact_png(image: EncodedImage) -> np.ndarray | None:
    """Decode an intact RGB PNG with OpenCV, which is a third faster than Pillow but prints warnings. Else None."""
    if (image.format, image.mode) != ("PNG", "RGB"):
        return None
    header = open_header(image.data, "PNG")
    first_pixels = header.tile[0].offset - _PNG_CHUNK_HEAD
    try:
        header.verify()
    except OSError, SyntaxError:  # as Pillow reports a missing end, and a wrong checksum
        return None
    without_metadata = np.frombuffer(b"".join((image.data[:_PNG_HEADER], image.data[first_pixels:])), np.uint8)
    return cv2.imdecode(without_metadata, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)


def downscale_image(image: EncodedImage | np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return upright RGB pixels of `size`, or of the image's own size where that is smaller."""
    if isinstance(image, EncodedImage):
        stored = (image.width, image.height)
        reduction = min(max(stored) // max(size), min(stored) // min(size))
        image = decode_image(
            image, max(reduction_factor for reduction_factor in (1, 2, 4, 8) if reduction_factor <= max(reduction, 1))
        )
    target_size = (min(size[0], image.shape[1]), min(size[1], image.shape[0]))
    return image if target_size == image.shape[1::-1] else cv2.resize(image, target_size, interpolation=cv2.INTER_AREA)


class HostFrame(NamedTuple):
    """Pixels that represent an image of `size`. They may be fewer: enlarging is left to each tile, to save memory."""

    pixels: np.ndarray
    size: tuple[int, int]

    @classmethod
    def from_request(cls, request: InferenceRequest) -> HostFrame:
        return cls(downscale_image(request.image, request.size), request.size)

    def cut_tile(self, left: int, top: int, tile: np.ndarray) -> None:
        """Fill `tile` with the part of the image at this origin."""
        x0, y0 = max(left, 0), max(top, 0)
        x1, y1 = min(left + tile.shape[1], self.size[0]), min(top + tile.shape[0], self.size[1])
        inside = tile[y0 - top : y1 - top, x0 - left : x1 - left]
        if inside.shape != tile.shape:
            tile.fill(PADDING_VALUE)
        if self.pixels.shape[1::-1] == self.size:
            inside[:] = self.pixels[y0:y1, x0:x1]
        elif inside.shape[1::-1] == self.size:
            cv2.resize(self.pixels, self.size, dst=inside)  # bit-identical to Ultralytics' letterbox
        else:
            step_x, step_y = self.pixels.shape[1] / self.size[0], self.pixels.shape[0] / self.size[1]
            source_x, source_y = (x0 + 0.5) * step_x - 0.5, (y0 + 0.5) * step_y - 0.5
            # OpenCV warps only images under 32,768 px a side.
            column, row = max(int(source_x), 0), max(int(source_y), 0)
            source_region = self.pixels[row : row + tile.shape[0] + 2, column : column + tile.shape[1] + 2]
            to_source = np.array([[step_x, 0, source_x - column], [0, step_y, source_y - row]])
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            cv2.warpAffine(source_region, to_source, inside.shape[1::-1], inside, flags, cv2.BORDER_REPLICATE)


def decode_on_cpu(request: InferenceRequest) -> HostFrame | BadInput:
    try:
        return HostFrame.from_request(request)
    except BadInput as error:
        return error
