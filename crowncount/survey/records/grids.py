"""Coarse maps with the extent of a survey's image. They are stored so that edits need neither imagery nor heights."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class CanopyGrid:
    scores: np.ndarray  # as `imagery.canopy_grid.map_canopy` returns them
    cached_rows: dict[Any, Any] = field(default_factory=dict)  # shared by all revisions of the survey


def sample_grid(grid: np.ndarray, points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the cells of `grid` at `points`, which are in the pixels of an image of `size`."""
    shape = np.array(grid.shape[::-1])
    columns, rows = (points * shape / size).astype(int).clip(0, shape - 1).T
    return grid[rows, columns]
