"""Orthomosaics whose every tree is labelled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio
import shapely
from affine import Affine
from PIL import Image

from crowncount.survey.detection.merging import compute_centres
from crowncount.survey.geo.placement import MapPlacement
from crowncount.survey.geo.vectors import read_features
from crowncount.training.dataset import load


@dataclass(frozen=True)
class LabelledSite:
    image: Path
    plots: Path | None  # the labelled part, if that is not all of it
    points: np.ndarray  # the trees' centres, in the image's pixels
    species: np.ndarray


def load_plantation(directory: Path) -> LabelledSite:
    """Load a directory that contains mosaic.tif, crowns.gpkg and labelled.geojson."""
    crowns = read_features(directory / "crowns.gpkg")
    with rasterio.open(directory / "mosaic.tif") as raster:
        placement = MapPlacement(raster.crs.to_wkt(), list(raster.transform)[:6])
    points = placement.to_pixels(shapely.get_coordinates(shapely.centroid(crowns.reproject_shapes("EPSG:4326"))))
    return LabelledSite(
        directory / "mosaic.tif", directory / "labelled.geojson", points, np.array(crowns.fields["species"])
    )


def build_mosaic(data: Path, prefixes: Sequence[str], output_path: Path) -> LabelledSite:
    """Write a square mosaic of the dataset's images whose names start with one of `prefixes`."""
    dataset = load(data)
    samples = [sample for sample in dataset.samples if sample.image.name.startswith(tuple(prefixes))]
    side, columns = samples[0].width, math.isqrt(len(samples))
    samples = [sample for sample in samples if sample.width == sample.height == side]
    rows = len(samples) // columns
    pixels, points, labels = np.empty((rows * side, columns * side, 3), np.uint8), [], []
    for index, sample in enumerate(samples[: columns * rows]):
        top, left = np.multiply(divmod(index, columns), side)
        pixels[top : top + side, left : left + side] = np.asarray(Image.open(sample.image).convert("RGB"))
        points.append(compute_centres(sample.boxes) + np.array([left, top]))
        labels.append(sample.labels)
    gsd_m = samples[0].gsd_m or 0.1
    profile = {"crs": "EPSG:32633", "transform": Affine(gsd_m, 0, 500_000, 0, -gsd_m, 6_400_000), "tiled": True}
    with rasterio.open(output_path, "w", "GTiff", columns * side, rows * side, 3, dtype="uint8", **profile) as raster:
        raster.write(pixels.transpose(2, 0, 1))
    return LabelledSite(output_path, None, np.concatenate(points), np.array(dataset.classes)[np.concatenate(labels)])
