"""`python -m loadtest.counts.gaps PLANTATION`: remove labelled palms, and measure how many are found as gaps."""

from pathlib import Path

import numpy as np
import rasterio
import shapely
import typer
from scipy.spatial import KDTree

from crowncount.survey.geo.ground import measure_raster_ground
from crowncount.survey.geo.plots import Plots
from crowncount.survey.planting.lattice import Planting
from loadtest.counts.sites import load_plantation

_MATCH_RADIUS_M = 4  # under half the distance between palms


def main(directory: Path, fraction: float = 0.05, draws: int = 5) -> None:
    site = load_plantation(directory)
    with rasterio.open(site.image) as raster:
        ground = measure_raster_ground(raster.crs.to_wkt(), raster.transform, raster.width, raster.height)
    assert site.plots and ground.placement
    placement, gsd_m = ground.placement, np.array(ground.gsd_xy_m)
    labelled = shapely.transform(Plots.read(site.plots).shapes[0], lambda lonlat: placement.to_pixels(lonlat) * gsd_m)
    palms = site.points * gsd_m
    complete = Planting.from_trees(palms, labelled)
    print(f"With every palm: {complete.classify_block(slice(None))}, {len(complete.gaps)} gaps")
    hits_by_half: dict[str, list[bool]] = {"west": [], "east": []}
    for seed in range(draws):
        is_removed = np.random.default_rng(seed).random(len(palms)) < fraction
        hits = (
            KDTree(Planting.from_trees(palms[~is_removed], labelled).gaps).query(palms[is_removed])[0] < _MATCH_RADIUS_M
        )
        for x, hit in zip(palms[is_removed, 0], hits, strict=True):
            hits_by_half["west" if x < np.median(palms[:, 0]) else "east"].append(hit)
    for half, half_hits in hits_by_half.items():
        print(f"Found {np.mean(half_hits):.1%} of {len(half_hits)} palms removed from the {half} half")


if __name__ == "__main__":
    typer.run(main)
