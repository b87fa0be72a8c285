"""`python -m loadtest.counts.adapting SITES`: measure the count error after adapting to a few checked patches."""

import math
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import shapely
import typer

from crowncount import detect
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.transfer import transfer_review
from crowncount.training.adapting import adapt
from loadtest.counts import sites
from loadtest.counts.checker import check_open_patches

LARCH = {"larch_healthy": "healthy", "larch_light_damage": "damaged", "larch_high_damage": "damaged"}
FRESH_PATCHES, FRESH_DRAWS = 20, 20


def adapt_and_compare(
    site: sites.LabelledSite, patches: int, seed: int, model: Path | None, output_path: Path
) -> Result:
    """Survey, check, adapt and survey again, and print how the counts on the unchecked ground compare."""
    first = detect(site.image, model=model, plots=site.plots)
    checked = check_open_patches(first.with_patches(patches, seed), site.points, site.species)
    start_time, cpu = time.monotonic(), time.process_time()
    adaptation = adapt(checked, site.image, output_path, model=model, device="cpu", minutes=math.inf)
    adapted_result = transfer_review(
        checked, detect(site.image, model=adaptation.model, **adaptation.options), trained=adaptation.improved
    )
    print(
        f"{adaptation.message}\nWith its survey: {time.monotonic() - start_time:.0f} s, "
        f"{time.process_time() - cpu:.0f} s of CPU."
    )

    unchecked = checked.site.difference(shapely.union_all([patch.shape for patch in checked.review.checked]))
    shapely.prepare(unchecked)
    rows = {"Labels": (site.points, site.species)}
    for name, result in (("Before", first), ("Adapted", adapted_result)):
        counted = result.detections[result.counted]
        if (widths_m := result.measure_widths_m(counted.boxes)) is not None:
            print(f"{name}: the median crown is {np.median(widths_m):.2f} m wide")
        rows[name] = counted.centres, np.array(result.model.classes)[counted.labels]
    for name, (points, species) in rows.items():
        names, counts = np.unique(species[shapely.intersects_xy(unchecked, points)], return_counts=True)
        percentages = ", ".join(
            f"{label} {count / counts.sum():.1%}" for label, count in zip(names, counts, strict=True)
        )
        print(f"{name}: {counts.sum():,} on the unchecked ground ({percentages})")
    return adapted_result


def measure_fresh_intervals(result: Result, site: sites.LabelledSite) -> None:
    """Print the interval's half-width from new patches, over several random orders of the cells."""
    truth, widths, covered_count = shapely.intersects_xy(result.site, site.points).sum(), [], 0
    trained = result.review.patches
    for _ in range(FRESH_DRAWS):
        assert result.review.grid
        drawn = check_open_patches(result.with_patches(FRESH_PATCHES), site.points, site.species)
        assert drawn.estimate
        widths.append((drawn.estimate["high"] - drawn.estimate["low"]) / 2 / truth)
        covered_count += drawn.estimate["low"] <= truth <= drawn.estimate["high"]
        reshuffled = result.review.grid.model_copy(update={"seed": result.review.grid.seed + 1000})
        result = result.with_review(result.review.with_fields(patches=trained, grid=reshuffled))
    print(
        f"From {FRESH_PATCHES} fresh patches, in {FRESH_DRAWS} draws: median half-width {np.median(widths):.1%} "
        f"({min(widths):.1%} to {max(widths):.1%}); {covered_count} hold the true {truth:,}."
    )


def main(
    directory: Annotated[Path, typer.Argument(help="Holds plantation/, and the dataset larch/.")],
    larch: Annotated[str, typer.Option(help="The flight.")] = "B03",
    only: Annotated[str | None, typer.Option(help="plantation or larch.")] = None,
    model: Path | None = None,
    seed: Annotated[int, typer.Option(help="Decides which patches are drawn.")] = 0,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        output_path = Path(scratch, "adapted.onnx")
        if only != "larch":
            print("The plantation, from 20 patches")
            site = sites.load_plantation(directory / "plantation")
            measure_fresh_intervals(adapt_and_compare(site, 20, seed, model, output_path), site)
        if only != "plantation":
            print(f"Larch {larch}, from 40 patches")
            site = sites.build_mosaic(directory / "larch", [larch], Path(scratch, "larch.tif"))
            site = replace(site, species=np.array([LARCH.get(name, "other") for name in site.species]))
            adapt_and_compare(site, 40, seed, model, output_path)


if __name__ == "__main__":
    typer.run(main)
