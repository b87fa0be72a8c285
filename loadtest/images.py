"""Synthetic images for load tests."""

from pathlib import Path

import simplejpeg

from crowncount.engines.probe import draw_canopy

TILE_SIZE, FRAME_SIZE = (640, 640), (5280, 3956)


def generate_images(directory: Path, size: tuple[int, int], count: int) -> Path:
    """Write `count` JPEGs with different crown counts, so that a response for the wrong image is detected."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        pixels = draw_canopy(*size, seed=index, spacing=80 + 120 * index // count)
        (directory / f"{index:03}.jpg").write_bytes(simplejpeg.encode_jpeg(pixels, 90, colorsubsampling="420"))
    return directory
