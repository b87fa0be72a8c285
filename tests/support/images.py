"""Helpers that write image files and locate the reference data."""

import io
from pathlib import Path

import pytest
import rasterio
from affine import Affine
from PIL import Image

ROOT = Path(__file__).parents[2]
UTM, EAST, NORTH = "EPSG:32611", 500_000, 4_100_000


def get_shared_path(path):
    """Return a path in the reference data, which is not part of the repository, or skip the test."""
    full_path = ROOT.parent / "shared" / path
    if not full_path.exists():
        pytest.skip(f"the reference data ({path}) is not beside the repository")
    return full_path


def encode_image(pixels, format="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    if format == "JPEG":
        options = {"quality": 98, "subsampling": 0} | options
    image.save(content := io.BytesIO(), format, **options)
    return content.getvalue()


def make_north_up_transform(gsd_m):
    return Affine(gsd_m, 0, EAST, 0, -gsd_m, NORTH)


def write_geotiff(path, pixels, gsd_m=0.1, **profile):
    height, width, count = pixels.shape
    profile = {"crs": UTM, "transform": make_north_up_transform(gsd_m)} | profile
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **profile) as file:
        file.write(pixels.transpose(2, 0, 1))
    return path
