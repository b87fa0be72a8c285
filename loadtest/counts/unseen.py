"""`python -m loadtest.counts.unseen DATA`: the bundled model's unchecked counts at sites that it was not trained on."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
import shapely
import typer

import crowncount
from crowncount.survey.geo.vectors import read_features
from crowncount.training.dataset import load
from loadtest.counts.sites import load_plantation

_FIXED_THRESHOLDS = 0.37, 0.25


class LabelledImage(NamedTuple):
    path: Path
    gsd_m: float | None
    boxes: np.ndarray
    names: list[str]  # each box's class; for IDTReeS, the id of the tree in the field data


def list_dataset_images(directory: Path, prefix: str = "") -> list[LabelledImage]:
    dataset = load(directory)
    return [
        LabelledImage(sample.image, sample.gsd_m, sample.boxes, [dataset.classes[label] for label in sample.labels])
        for sample in dataset.samples
        if sample.image.name.startswith(prefix)
    ]


def list_idtrees_images(directory: Path, site: str) -> Iterator[LabelledImage]:
    crowns = read_features(directory / f"train_{site}.shp")
    for path in sorted((directory / "rgb").glob(f"{site}_*.tif")):
        if path.stem == "OSBS_35":  # It covers the same ground as OSBS_16.
            continue
        with rasterio.open(path) as raster:
            rows = np.flatnonzero(shapely.contains(shapely.box(*raster.bounds), shapely.centroid(crowns.shapes)))
            west, south, east, north = shapely.bounds(crowns.shapes[rows]).T
            boxes = np.column_stack([*(~raster.transform @ (west, north)), *(~raster.transform @ (east, south))])
        yield LabelledImage(path, None, boxes, [crowns.fields["indvdID"][row] for row in rows])


def print_row(name: str, labelled_count: int, results: list[crowncount.Result]) -> None:
    """Print the count errors at the default and the fixed thresholds, and the plausible range, summed over images."""

    def count_trees(result: crowncount.Result) -> int:
        return len(result.plots[0].trees) if result.plots else result.count

    versions = [results, *([result.with_confidence(value) for result in results] for value in _FIXED_THRESHOLDS)]
    errors = [f"{sum(map(count_trees, version)) / labelled_count - 1:+.0%}" for version in versions]
    ranges = [result.get_plausible_range(count_trees(result)) or {} for result in results]
    low, high = (sum(limits[key] for limits in ranges) for key in ("low", "high"))
    print(name, f"{labelled_count:,}", *errors, f"{low:,} to {high:,}", sep=" | ", flush=True)


def measure_counts(data: Path) -> None:
    sites = {
        "Larch B03": list_dataset_images(data / "sites/larch", "B03"),
        "Planted forest": list_dataset_images(data / "sites/planted-forest"),
        "IDTReeS OSBS": list(list_idtrees_images(data / "idtrees", "OSBS")),
    }
    sites |= {f"NEON {site}": list_dataset_images(data / "sites/neon", site) for site in ("BLAN", "BONA", "HARV")}
    print("Site", "Labelled", "Default", *_FIXED_THRESHOLDS, "Plausible range", sep=" | ")
    with crowncount.Detector() as detector:
        plantation = load_plantation(data / "sites/plantation")
        print_row("Plantation", len(plantation.points), [detector.detect(plantation.image, plots=plantation.plots)])
        for name, images in sites.items():
            results = [detector.detect(image.path, gsd_m=image.gsd_m) for image in images]
            print_row(name, sum(len(image.boxes) for image in images), results)


if __name__ == "__main__":
    typer.run(measure_counts)
