"""Measures the vegetation in each crown's box, from a fixed grid of samples.

The crown is the part of the box's inscribed ellipse whose vegetation index is nearer that of the ellipse's middle than
that of the ground around it. Each tree thus has its own threshold, which a colour cast or a cloud's shadow does not
upset. If the middle does not stand out from its surroundings, as in a closed canopy or for a dead tree, the whole
ellipse is the crown.
"""

import numpy as np

_SAMPLES, _EXTENT = 14, 1.2  # along each side of the box as enlarged by this factor
_OFFSETS = ((np.arange(_SAMPLES) + 0.5) / _SAMPLES * 2 - 1) * _EXTENT  # in half-sides of the box
_RADII = np.hypot(_OFFSETS[:, None], _OFFSETS).ravel()
_IS_CORE, _IS_INSIDE, _IS_AROUND = _RADII < 0.5, _RADII < 1, _RADII > 1.1
_MIN_CONTRAST = 0.03


def measure_vegetation(pixels: np.ndarray, ndvi: np.ndarray | None, boxes: np.ndarray) -> np.ndarray:
    """Return rows of the fraction of each box that is crown, and the crown's mean vegetation index.

    `ndvi` runs from 0 to 255 for -1 to 1. Without it, the index is the green leaf index of the RGB `pixels`.
    """
    height, width = pixels.shape[:2]
    centres, half_sides = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    x, y = (centres.T[..., None] + half_sides.T[..., None] * _OFFSETS).astype(np.intp)
    cells = (y.clip(0, height - 1)[:, :, None] * width + x.clip(0, width - 1)[:, None, :]).reshape(-1, _SAMPLES**2)
    red, green, blue = np.moveaxis(pixels.reshape(-1, 3).take(cells, axis=0), 2, 0).astype(np.float32)
    brightness = 2 * green + red + blue + 1
    indexes = (2 * green - red - blue) / brightness if ndvi is None else ndvi.take(cells) / np.float32(127.5) - 1

    def average_indexes(weights: np.ndarray) -> np.ndarray:  # shade, whose index is noisy, has little weight
        weights = weights * brightness
        return np.einsum("ij,ij->i", indexes, weights)[:, None] / np.maximum(weights.sum(axis=1, keepdims=True), 1)

    core = average_indexes(_IS_CORE)
    ground = average_indexes(
        _IS_AROUND & (indexes <= average_indexes(_IS_AROUND) + 1e-4)
    )  # the greener half may be other crowns
    is_crown = _IS_INSIDE & ((indexes > (core + ground) / 2) | (core - ground < _MIN_CONTRAST))
    return np.column_stack([is_crown.sum(axis=1) / _IS_INSIDE.sum() * np.pi / 4, average_indexes(is_crown)])
