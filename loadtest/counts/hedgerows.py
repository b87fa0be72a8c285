"""`python -m loadtest.counts.hedgerows CROWNS`: measure how many trees removed from simulated hedgerows are found.

Each orchard is drawn from the labelled crowns of the dataset CROWNS, pasted in rows with their shadows on generated
ground. A road crosses it, and a tenth of its trees are left out. The bundled model then surveys it with the spacing
given. A gap is correct if it can be paired with a missing tree, one to one, within three quarters of the tree spacing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import typer
from PIL import Image
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from crowncount import Detector
from crowncount.training.dataset import load

GSD_M = 0.08
_SOIL, _GRASS = (176, 150, 118), (128, 150, 84)


@dataclass(frozen=True)
class Orchard:
    row_m: float = 6
    tree_m: float = 2.5
    crown_m: float = 3.2
    angle_deg: float = 20
    bend_m: float = 0  # the amplitude of the rows' curve
    grass: float = 0.2  # the fraction of the ground that is green
    missing: float = 0.1
    side_m: float = 160


ORCHARDS = {
    "citrus on soil": Orchard(),
    "grassed aisles": Orchard(grass=0.9, angle_deg=97),
    "curved rows": Orchard(bend_m=6, angle_deg=50),
    "narrow hedges": Orchard(row_m=4, tree_m=1.5, crown_m=1.9, angle_deg=0),
    "nearly closed": Orchard(row_m=7, tree_m=4, crown_m=5.2, angle_deg=140),
    "young trees": Orchard(tree_m=3.5, crown_m=1.8, angle_deg=75),
}


def draw_orchard(
    orchard: Orchard, crowns: Sequence[np.ndarray], seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return RGB pixels, and the positions in metres of the trees that are present and of those that are missing."""
    random, side = np.random.default_rng(seed), round(orchard.side_m / GSD_M)

    def make_noise(scale_m: float) -> np.ndarray:
        coarse = random.standard_normal((round(orchard.side_m / scale_m) + 1,) * 2, np.float32)
        return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)[..., None]

    cover = np.clip(orchard.grass + 0.2 * make_noise(8) + 0.15 * make_noise(1), 0, 1)
    pixels = (_SOIL + cover * np.subtract(_GRASS, _SOIL)) * (1 + 0.04 * make_noise(3) + 0.06 * make_noise(0.2))
    along, across = (
        axis.ravel()
        for axis in np.meshgrid(
            *(
                np.arange(-0.32, 0.32, step / orchard.side_m) * orchard.side_m
                for step in (orchard.tree_m, orchard.row_m)
            )
        )
    )
    is_beside_road = np.abs(along - 0.2 * across) > 2.5 + orchard.crown_m / 2
    points = along + 1j * (across + orchard.bend_m * np.sin(along / 25))
    points = points[is_beside_road] * np.exp(1j * np.radians(orchard.angle_deg))
    positions = np.column_stack([points.real, points.imag]) + random.normal(orchard.side_m / 2, 0.1, (len(points), 2))
    is_missing = random.random(len(positions)) < orchard.missing
    trees, sprites = positions[~is_missing], []
    for position in trees:
        size = round(orchard.crown_m * random.uniform(0.8, 1.15) / GSD_M)
        y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
        alpha = np.clip((0.95 + 0.05 * np.sin(5 * np.arctan2(y, x) + random.uniform(0, 7)) - np.hypot(x, y)) * 12, 0, 1)
        crown = cv2.resize(crowns[int(random.integers(len(crowns)))], (size, size), interpolation=cv2.INTER_AREA)
        sprites.append((position / GSD_M - size / 2, crown, alpha[..., None]))
    shade = np.ones((side, side, 1))
    for corner, _, alpha in sprites:
        left, top = (corner + np.array([0.15, -0.25]) * len(alpha)).astype(int)
        region = shade[top : top + len(alpha), left : left + len(alpha)]
        np.minimum(region, 1 - alpha[: len(region), : region.shape[1]], out=region)
    pixels *= shade + (1 - shade) * (0.33, 0.36, 0.45)
    for corner, crown, alpha in sprites:
        left, top = corner.astype(int)
        region = pixels[top : top + len(alpha), left : left + len(alpha)]
        region += alpha * (crown - region)
    return pixels.clip(0, 255).astype(np.uint8), trees, positions[is_missing]


def count_matches(gaps: np.ndarray, missing: np.ndarray, tree_m: float) -> int:
    is_near = cdist(gaps, missing) < 0.75 * tree_m
    return int(is_near[linear_sum_assignment(is_near, maximize=True)].sum())


def _load_crowns(directory: Path, seed: int) -> list[np.ndarray]:
    """Return the largest crowns of two images, so that one orchard has one lighting and few species."""
    samples, crowns = load(directory).samples, []
    start = np.random.default_rng(seed).integers(len(samples) - 1)
    for sample in samples[start : start + 2]:
        pixels = np.asarray(Image.open(sample.image).convert("RGB"))
        sides = (sample.boxes[:, 2:] - sample.boxes[:, :2]).min(axis=1)
        crowns += [pixels[t:b, l:r] for l, t, r, b in sample.boxes[sides >= np.median(sides)].astype(int)]  # noqa: E741
    return crowns


def main(crowns: Path, seed: int = 100, draws: int = 2) -> None:
    totals = np.zeros(3, int)
    with Detector() as detector:
        for number, (name, orchard) in enumerate(ORCHARDS.items()):
            counts = np.zeros(3, int)
            for draw_seed in range(seed + number * draws, seed + (number + 1) * draws):
                pixels, _, missing = draw_orchard(orchard, _load_crowns(crowns, draw_seed), draw_seed)
                gaps = detector.detect(
                    pixels, gsd_m=GSD_M, gaps=True, row_spacing_m=orchard.row_m, tree_spacing_m=orchard.tree_m
                ).gaps
                assert gaps
                counts += len(missing), len(gaps.points), count_matches(gaps.points * GSD_M, missing, orchard.tree_m)
            totals += counts
            _print_counts(name, *counts)
    _print_counts("all", *totals)


def _print_counts(name: str, missing: int, gaps: int, matched: int) -> None:
    print(f"{name}: {matched / missing:.1%} of {missing} found, {1 - matched / max(gaps, 1):.1%} of {gaps} gaps false")


if __name__ == "__main__":
    typer.run(main)
