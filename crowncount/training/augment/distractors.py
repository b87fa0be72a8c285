"""Draws synthetic negatives: open ground, roads, boulders, cars and roofs."""

import cv2
import numpy as np
from numpy.typing import NDArray

from crowncount.training.augment.colours import Pixels

MAX_BOULDER_PX = 70
RIBBED_PROBABILITY = 0.3  # a texture like roof tiles or corrugated iron
GROUND_COLOURS = np.array(
    [(100, 130, 50), (150, 170, 90), (70, 110, 60), (160, 155, 165), (110, 110, 115), (185, 165, 140)]
)


def generate_noise(cells: int, width: int, height: int, rng: np.random.Generator) -> NDArray[np.float32]:
    coarse = rng.standard_normal((cells, cells), np.float32)
    return np.asarray(cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC))


def generate_ground(side: int, rng: np.random.Generator) -> Pixels:
    """Return a square image without crowns, made of rounded regions of lawn, road and soil."""
    fields = np.stack([generate_noise(side // 80 + 2, side, side, rng) for _ in range(3)], 2).argmax(2)
    colours = rng.permutation(GROUND_COLOURS)[:3] * rng.uniform(0.7, 1.25, (3, 1)) * rng.uniform(0.92, 1.08, (3, 3))
    mottle = sum(0.13 * rng.random() ** 2 * generate_noise(side // grain, side, side, rng) for grain in (1, 3, 8, 24))
    ground = (colours.astype(np.float32)[fields] * (1 + np.atleast_3d(mottle))).clip(0, 255).astype(np.uint8)
    return np.asarray(cv2.GaussianBlur(ground, (3, 3), rng.uniform(0.3, 1)))


def draw_roads(ground: Pixels, rng: np.random.Generator) -> None:
    """Draw up to three straight roads or tracks, with kerbs, and some with a line along the middle."""
    for _ in range(rng.integers(4)):
        angle, width = rng.uniform(0, np.pi), int(rng.integers(12, 90))
        half_length = 2 * len(ground) * np.array([np.cos(angle), np.sin(angle)])
        centre = rng.uniform(0, len(ground), 2)
        ends = (centre - half_length).astype(int).tolist(), (centre + half_length).astype(int).tolist()
        surface = rng.uniform(60, 190) * rng.uniform(0.94, 1.06, 3)
        cv2.line(ground, *ends, (surface * rng.uniform(0.8, 1.3)).tolist(), width + 8, cv2.LINE_AA)
        cv2.line(ground, *ends, surface.tolist(), width, cv2.LINE_AA)
        if rng.random() < 0.4:
            cv2.line(ground, *ends, (225, 225, 215), 1, cv2.LINE_AA)


def generate_distractor(size: NDArray[np.int64], rng: np.random.Generator) -> tuple[Pixels, NDArray[np.float32]]:
    """Return the pixels and opacity of a smooth object: a pale boulder, or a panelled rectangle like a car or roof."""
    width, height = size.tolist()
    colour = rng.uniform(110, 235) * rng.uniform((0.95, 0.94, 0.8), (1.1, 1, 1.1))
    if size.max() < MAX_BOULDER_PX and rng.random() < 0.4:
        sides, min_gain = int(rng.integers(5, 9)), 0.75
        angles = (np.arange(sides) + rng.uniform(-0.4, 0.4, sides)) * 2 * np.pi / sides
        outline = np.column_stack((np.cos(angles), np.sin(angles))) * rng.uniform(0.75, 1, (sides, 1))
        faces = [outline[rng.choice(sides, 3, replace=False)] for _ in range(3)]
    else:
        rotation = np.diag((1, rng.uniform(0.4, 1))) @ cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 180), 0.7)[:, :2]
        spans, min_gain = [(-1, 1), *rng.uniform(-1, 1, (3, 2))], 0.2
        outline, *faces = (np.array([(start, -1), (end, -1), (end, 1), (start, 1)]) @ rotation for start, end in spans)
        paint = rng.uniform(0.3, 1, 3)
        if rng.random() < 0.5:
            colour = colour * paint
    body, opacity = np.full((height, width, 3), colour, np.float32), np.zeros((height, width), np.float32)
    outline, *faces = (((corners + 1) / 2 * size).astype(np.int32) for corners in (outline, *faces))
    cv2.fillPoly(opacity, [outline], (1,))
    for face in faces:
        cv2.fillPoly(body, [face], (colour * rng.uniform(min_gain, 1.1)).tolist())
    if rng.random() < RIBBED_PROBABILITY:
        ribs = np.add.outer(np.arange(height) * rng.uniform(-1.5, 1.5), np.arange(width) * rng.uniform(-1.5, 1.5))
        body *= 1 + np.atleast_3d(rng.uniform(0.03, 0.2) * np.sin(ribs.astype(np.float32)))
    body *= 1 + np.atleast_3d(
        0.05 * generate_noise(4, width, height, rng) + 0.02 * generate_noise(width // 2, width, height, rng)
    )
    blurred_body, blurred_opacity = (cv2.GaussianBlur(layer, (3, 3), 0.7) for layer in (body, opacity))
    return blurred_body.clip(0, 255).astype(np.uint8), np.asarray(blurred_opacity, np.float32)
