"""`python -m loadtest.counts.comparison SITES`: measure `compare` on simulated pairs of flights.

The second flight is the first one shifted, warped, resampled and relit, with some labelled trees painted out.
"""

import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import rasterio
import typer
from affine import Affine
from scipy.spatial import KDTree

from crowncount import Detector, compare
from crowncount.survey.records.trees import Trees
from loadtest.counts import sites

_REMOVED_FRACTION, _SHIFT_M, _WARP_M, _RESAMPLING = 0.03, (3.9, 3.1), 1.0, 0.87


def simulate_flight(image: Path, gsd_m: float, discs: np.ndarray, output_path: Path) -> None:
    """Write a second flight without the trees in `discs`, which are rows of x, y and radius in pixels."""
    with rasterio.open(image) as raster:
        pixels, crs, transform = raster.read([1, 2, 3]).transpose(1, 2, 0).copy(), raster.crs, raster.transform
    mask = np.zeros(pixels.shape[:2], np.uint8)
    for x, y, radius in np.rint(discs).astype(int).tolist():
        cv2.circle(mask, (x, y), radius, 255, cv2.FILLED)
    pixels = cv2.inpaint(pixels, mask, 3, cv2.INPAINT_TELEA)
    height, width = (round(side * _RESAMPLING) for side in pixels.shape[:2])
    x, y = np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32))
    warp_px = _WARP_M / gsd_m
    map_x = (x + 0.5) / _RESAMPLING - 0.5 + warp_px * np.sin(3 * y / height)
    map_y = (y + 0.5) / _RESAMPLING - 0.5 + warp_px * np.cos(3 * x / width)
    warped = cv2.remap(pixels, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    relit = (255 * (np.arange(256)[:, None] / 255) ** 1.2 * [1.05, 0.97, 0.9]).clip(0, 255).astype(np.uint8)
    transform = transform @ Affine.translation(*np.divide(_SHIFT_M, gsd_m)) @ Affine.scale(1 / _RESAMPLING)
    with rasterio.open(output_path, "w", "GTiff", width, height, 3, crs, transform, "uint8", tiled=True) as raster:
        raster.write(cv2.LUT(warped, relit[None]).transpose(2, 0, 1))


def measure_pair(detector: Detector, name: str, site: sites.LabelledSite, directory: Path) -> None:
    before = detector.detect(site.image, formats=["gpkg"])
    labelled = np.flatnonzero(
        KDTree(site.points).query(before.listed.centres)[0] < np.ptp(before.boxes[:, ::2], axis=1) / 4
    )
    removed = labelled[np.random.default_rng(0).random(len(labelled)) < _REMOVED_FRACTION]
    discs = np.column_stack(
        [before.listed.centres[removed], (before.boxes[removed, 2:] - before.boxes[removed, :2]).max(axis=1) / 2]
    )
    assert before.ground.gsd_m
    simulate_flight(site.image, before.ground.gsd_m, discs, after_image := directory / "after.tif")
    after = detector.detect(after_image, formats=["gpkg"])
    for label, images in (("yes", {"before_image": site.image, "after_image": after_image}), ("no", {})):
        columns = compare(before, after, **images).columns
        distances, nearest = KDTree(discs[:, :2]).query(np.column_stack([columns["before_x"], columns["before_y"]]))
        is_removed, is_untouched = np.isin(columns["id"], before.ids[removed]), distances > discs[nearest, 2]
        fractions = (
            np.isin(columns["status"][is_untouched], ["lost", "new"]).mean(),
            np.mean(columns["status"] == "uncertain"),
            np.mean(columns["status"][is_removed] == "lost"),
        )
        cells = " | ".join(f"{fraction:.2%}" for fraction in fractions)
        print(f"| {name} | {len(is_removed):,} | {is_removed.sum():,} | {label} | {cells} |", flush=True)


def measure_speed(detector: Detector, site: sites.LabelledSite) -> None:
    """Compare two surveys of 100,000 trees on a 4 m grid, without images."""
    rng, template = np.random.default_rng(0), detector.detect(site.image)
    assert template.ground.gsd_m
    points = (np.indices((317, 317)).reshape(2, -1).T * 4 + rng.normal(10, 0.3, (317**2, 2))) / template.ground.gsd_m
    results = []
    for shift_m in (0, 2.5):
        centres = points[rng.random(len(points)) > 0.02]
        centres = centres + rng.normal(shift_m, 0.15, centres.shape) / template.ground.gsd_m
        boxes = np.hstack([centres - 1.5 / template.ground.gsd_m, centres + 1.5 / template.ground.gsd_m])
        trees = Trees.from_detections(boxes, np.full(len(boxes), 0.9), np.zeros(len(boxes), np.intp))
        side = int(centres.max() + 100)
        results.append(replace(template, detections=trees, width=side, height=side, area_ha=None, empty=None))
    start_time = time.process_time()
    comparison = compare(results[0], results[1])
    comparison.to_dict()
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(comparison.counts, comparison.shift_m)
    print(f"{time.process_time() - start_time:.1f} s of CPU, peak {peak_mb:.0f} MB")


def main(
    directory: Annotated[Path, typer.Argument(help="Contains plantation/ and the dataset larch/.")],
    only: Annotated[str | None, typer.Option(help="plantation, larch or speed.")] = None,
) -> None:
    print(
        "| Site | Trees | Painted out | Images | False changes | Uncertain | Painted out and lost |\n"
        + "|---" * 7
        + "|"
    )
    with Detector() as detector, tempfile.TemporaryDirectory() as scratch:
        larch = sites.build_mosaic(directory / "larch", ["B03"], Path(scratch, "larch.tif"))
        if only in (None, "speed"):  # first, so that the peak memory is its own
            measure_speed(detector, larch)
        if only in (None, "larch"):
            measure_pair(detector, "Larch", larch, Path(scratch))
        if only in (None, "plantation"):
            measure_pair(detector, "Plantation", sites.load_plantation(directory / "plantation"), Path(scratch))


if __name__ == "__main__":
    typer.run(main)
