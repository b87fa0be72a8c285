"""The benchmark's inputs, which are generated from one directory of real images."""

import math
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import rasterio
from affine import Affine
from rasterio.windows import Window

from crowncount.survey.imagery.opening import SUFFIXES
from loadtest.images import FRAME_SIZE, TILE_SIZE

GSD_M = 0.07  # of the mosaics
_MAX_TILES = 64


class Workload:
    def __init__(self, images: Path, temp_directory: Path) -> None:
        files = sorted(file for file in images.rglob("*") if file.suffix.lower() in SUFFIXES)
        if not files:
            raise SystemExit(f"{images} contains no images.")
        selected_files = files[:: math.ceil(len(files) / _MAX_TILES)]
        self.pixels = [cv2.resize(np.asarray(cv2.imread(str(file))), TILE_SIZE) for file in selected_files]  # BGR
        self.temp_directory = temp_directory

    @cached_property
    def tiles(self) -> list[Path]:
        return self.write_images("tile.jpg", self.pixels)

    @cached_property
    def frames(self) -> list[Path]:
        return self.write_images("frame.jpg", [self.stitch_images(FRAME_SIZE, seed) for seed in range(4)])

    def write_images(self, name: str, images: list[np.ndarray], *options: int) -> list[Path]:
        paths = [self.temp_directory / f"{index}-{name}" for index in range(len(images))]
        for path, image in zip(paths, images, strict=True):
            cv2.imwrite(str(path), image, options)
        return paths

    def stitch_images(self, size: tuple[int, int], seed: int) -> np.ndarray:
        """Return an image of `size` made of randomly chosen tiles, at a random offset from the tile grid."""
        random = np.random.default_rng(seed)
        rows = random.integers(len(self.pixels), size=(size[1] // TILE_SIZE[1] + 2, size[0] // TILE_SIZE[0] + 2))
        left, top = random.integers(TILE_SIZE)
        stitched = np.vstack([np.hstack([self.pixels[index] for index in row]) for row in rows])
        return np.ascontiguousarray(stitched[top : top + size[1], left : left + size[0]])

    def write_mosaic(self, megapixels: int, tiled: bool = True) -> Path:
        path = self.temp_directory / f"{megapixels}-{'tiled' if tiled else 'striped'}.tif"
        if path.exists():
            return path
        side = round(math.sqrt(megapixels * 1e6))
        profile = {
            "crs": "EPSG:32611",
            "transform": Affine(GSD_M, 0, 500_000, 0, -GSD_M, 4_100_000),
            "dtype": "uint8",
        }
        layout = {"compress": "jpeg", "photometric": "ycbcr", "jpeg_quality": 90, "tiled": tiled, "bigtiff": "yes"}
        with rasterio.open(path, "w", "GTiff", side, side, 3, **profile, **layout) as file:
            for top in range(0, side, 1280):
                band = self.stitch_images((side, min(1280, side - top)), seed=top)
                file.write(band.transpose(2, 0, 1)[::-1], window=Window(0, top, side, len(band)))
        return path
