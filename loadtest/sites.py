"""Compares whole-site surveys with the mosaic that they were cut from: `python -m loadtest.sites MOSAIC [FLIGHT]`.

Each survey runs in its own process, which reports its CPU time and peak memory.
"""

import math
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import cv2
import numpy as np
import rasterio
import shapely
import typer
from affine import Affine
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from rasterio.windows import Window

from crowncount.engines.runtime import PADDING_VALUE
from crowncount.survey.detector import BaseDetector
from crowncount.survey.geo.ground import Ground, measure_raster_ground
from crowncount.survey.geo.placement import WGS84
from crowncount.survey.inventory.result import Result
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.records.grids import sample_grid
from crowncount.survey.site.layout import FlightLayout
from crowncount.survey.site.opening import fit_site
from crowncount.survey.site.photos import project_points

_EQUIVALENT_MM = 24


class SiteScenario(StrEnum):
    tiles = "tiles"
    flights = "flights"
    growth = "growth"
    real = "real"


def cut_tiles(mosaic: Path, directory: Path, across: int, overlap_px: int = 0) -> list[Path]:
    """Write the mosaic as `across` by `across` GeoTIFFs."""
    files = []
    with rasterio.open(mosaic) as full:
        xs, ys = (np.linspace(0, side, across + 1).astype(int).tolist() for side in (full.width, full.height))
        for row, column in product(range(across), repeat=2):
            right, bottom = min(xs[column + 1] + overlap_px, full.width), min(ys[row + 1] + overlap_px, full.height)
            window = Window(xs[column], ys[row], right - xs[column], bottom - ys[row])
            profile = full.meta | {"width": window.width, "height": window.height}
            profile["transform"] = full.transform @ Affine.translation(window.col_off, window.row_off)
            files.append(directory / f"{row}-{column}.tif")
            with rasterio.open(files[-1], "w", **profile) as tile:
                tile.write(full.read(window=window))
    return files


def save_photo(path: Path, pixels: np.ndarray, lonlat: np.ndarray, height_m: float, heading_deg: float) -> Path:
    """Write a JPEG with the metadata of a nadir DJI camera."""
    exif = Image.Exif()
    exif[IFD.Exif] = {
        Base.FocalLengthIn35mmFilm: _EQUIVALENT_MM,
        Base.ExifImageWidth: pixels.shape[1],
        Base.ExifImageHeight: pixels.shape[0],
    }
    lon, lat = ((abs(angle) // 1, abs(angle) * 60 % 60 // 1, abs(angle) * 3600 % 60) for angle in lonlat.tolist())
    exif[IFD.GPSInfo] = {
        GPS.GPSLongitudeRef: "E" if lonlat[0] > 0 else "W",
        GPS.GPSLongitude: lon,
        GPS.GPSLatitudeRef: "N" if lonlat[1] > 0 else "S",
        GPS.GPSLatitude: lat,
    }
    tags = {"RelativeAltitude": height_m, "GimbalYawDegree": heading_deg, "GimbalPitchDegree": -90}
    xmp = " ".join(f'drone-dji:{name}="{value:+.2f}"' for name, value in tags.items())
    Image.fromarray(pixels).save(path, quality=95, subsampling=0, exif=exif, xmp=xmp.encode())
    return path


def cut_flight(
    pixels: np.ndarray, ground: Ground, directory: Path, size: tuple[int, int], overlap: float, seed: int
) -> list[Path]:
    """Write a lawnmower flight over a north-up mosaic, with errors of 3 m per axis and 5 degrees (1 sigma)."""
    assert ground.to_lonlat and ground.gsd_m
    random = np.random.default_rng(seed)
    files: list[Path] = []
    height_m = ground.gsd_m * _EQUIVALENT_MM * math.hypot(*size) / math.hypot(36, 24)
    xs, ys = (
        np.linspace(side * 0.4, full - side * 0.4, math.ceil((full - side * 0.8) / (side * (1 - overlap))) + 1)
        for side, full in zip(size, pixels.shape[1::-1], strict=True)
    )
    for line, x in enumerate(xs):
        for y in ys if line % 2 else ys[::-1]:
            heading_deg = 180 * (line % 2) + random.normal(0, 2)
            to_photo = cv2.getRotationMatrix2D((x - 0.5, y - 0.5), heading_deg, 1)
            to_photo[:, 2] += np.divide(size, 2) - (x, y)
            photo = cv2.warpAffine(pixels, to_photo, size, flags=cv2.INTER_LANCZOS4, borderValue=(PADDING_VALUE,) * 3)
            east, north = random.normal(0, 3, 2)
            lon, lat = ground.to_lonlat(np.array([[x, y]]))[0]
            lonlat = np.array(WGS84.fwd(lon, lat, math.degrees(math.atan2(east, north)), math.hypot(east, north))[:2])
            path = directory / f"{len(files):04}.jpg"
            files.append(save_photo(path, photo, lonlat, height_m, heading_deg + random.normal(0, 5)))
    return files


def _survey_files(files: list[Path]) -> Result:
    with BaseDetector() as detector:
        return detector.detect(files[0]) if len(files) == 1 else detector.detect_as_one(files)


def _count_trees(files: list[Path]) -> str:
    result = _survey_files(files)
    return f"{result.count} trees on {result.area_ha:.2f} ha"


def _compare_halves(photos: list[Path]) -> str:
    """Compare all photos with the odd and the even ones, overall and on the ground that all three cover."""
    results = {
        "all": _survey_files(photos),
        "first of each two": _survey_files(photos[::2]),
        "second": _survey_files(photos[1::2]),
    }
    outlines = [shapely.transform(result.imaged, result.ground.to_lonlat) for result in results.values()]
    common = shapely.intersection_all(outlines)
    return "; ".join(
        f"{name}: {result.count / (result.area_ha or 1):.0f} a hectare on {result.area_ha:.2f} ha, "
        f"{shapely.intersects(common, shapely.points(result.lonlat)).sum()} trees on common ground"
        for name, result in results.items()
    )


def _compare_photos(photos: list[Path]) -> str:
    """Compare each photo's own count with the count of the whole flight on the ground that the photo shows."""
    layout = fit_site(photos, Options(), SurveySettings.resolve()).layout
    assert isinstance(layout, FlightLayout)
    with BaseDetector() as detector:
        flight = detector.detect_as_one(photos)
        alone = [detector.detect(photos[index]).count for index in layout.indexes]
    centres = flight.listed.centres
    depths = sample_grid(layout.depths, centres, (flight.width, flight.height))
    projected = np.array([project_points(camera, centres[:, 0], centres[:, 1], depths) for camera in layout.cameras])
    in_flight = ((projected >= 0) & (projected < 1)).all(axis=1).sum(axis=1).tolist()
    return f"alone {alone}, sum {sum(alone)}; in the flight of {flight.count} trees {in_flight}, sum {sum(in_flight)}"


def _fit_layout(files: list[Path]) -> str:
    site = fit_site(files, Options(), SurveySettings.resolve())
    return f"{len(site.left_out)} left out, layout of {len(site.to_bytes()) / 1e6:.1f} MB"


def _measure_cost(function: Callable[[], str]) -> str:
    start_time = time.process_time()
    outcome = function()
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{outcome}; {time.process_time() - start_time:.0f} CPU s, {peak_mb:.0f} MB"


def main(
    mosaic: Annotated[Path, typer.Argument(exists=True, help="A north-up RGB orthomosaic that fits in memory.")],
    flight: Annotated[Path | None, typer.Argument(exists=True, help="A directory of a real flight's photos.")] = None,
    part: Annotated[list[SiteScenario] | None, typer.Option(help="May repeat. Default: all.")] = None,
) -> None:
    parts = part or list(SiteScenario)
    with rasterio.open(mosaic) as file:
        pixels = np.ascontiguousarray(file.read((1, 2, 3)).transpose(1, 2, 0))
        ground = measure_raster_ground(file.crs.to_wkt(), file.transform, file.width, file.height)
    # The fork server is small, so that the peak memory is the survey's own.
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:

        def run_scenario(
            name: str, function: Callable[[list[Path]], str], make_files: Callable[[Any], list[Path]]
        ) -> None:
            with tempfile.TemporaryDirectory() as directory:
                files = make_files(Path(directory))
                print(
                    f"{name}, {len(files)} files: {pool.apply(_measure_cost, [partial(function, files)])}", flush=True
                )

        if SiteScenario.tiles in parts or SiteScenario.flights in parts:
            run_scenario("The mosaic", _count_trees, lambda _: [mosaic])
        if SiteScenario.tiles in parts:
            run_scenario("Abutting tiles", _count_trees, partial(cut_tiles, mosaic, across=32))
            run_scenario("Overlapping tiles", _count_trees, partial(cut_tiles, mosaic, across=3, overlap_px=100))
        if SiteScenario.flights in parts:
            run_scenario(
                "A flight", _count_trees, partial(cut_flight, pixels, ground, size=(1200, 900), overlap=0.7, seed=0)
            )
        if SiteScenario.growth in parts:
            for fraction in (0.35, 1):
                corner = pixels[: int(len(pixels) * fraction), : int(pixels.shape[1] * fraction)]
                run_scenario(
                    "Fitting alone",
                    _fit_layout,
                    partial(cut_flight, corner, ground, size=(400, 300), overlap=0.6, seed=0),
                )
        if SiteScenario.real in parts and flight:
            run_scenario("A real flight", _compare_halves, lambda _: sorted(flight.iterdir()))
            run_scenario("Its photos", _compare_photos, lambda _: sorted(flight.iterdir()))
            run_scenario("Its first three", _compare_photos, lambda _: sorted(flight.iterdir())[:3])


if __name__ == "__main__":
    typer.run(main)
