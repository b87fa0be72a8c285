"""Lays a grid of tiles over an image. Coordinates are in model pixels, which are those of the resampled image.

Tiles start at multiples of the network's stride, so their features align with those of one pass over the whole image.
For a model that accepts wide tiles, the grid has the fewest and smallest tiles that cover the image.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from crowncount.engines.graph.widening import MAX_TILE_PX, STRIDE
from crowncount.engines.model import Model
from crowncount.survey.imagery.window import Window

_STANDARD_STEP_PX = 512  # between the origins of adjacent 640 px tiles


class Span(NamedTuple):
    """The extent of one tile along one axis."""

    origin: int  # negative where a short image is centred in the tile
    start: int  # the range of the image that the tile covers
    end: int
    core_start: int  # the range that is nearer to this tile's centre than to its neighbours'
    core_end: int


class Cell(NamedTuple):
    x: Span
    y: Span

    @property
    def view(self) -> Window:
        return Window(self.x.start, self.y.start, self.x.end, self.y.end)

    @property
    def core(self) -> Window:
        return Window(self.x.core_start, self.y.core_start, self.x.core_end, self.y.core_end)


def compute_overlap(model: Model) -> int:
    """Return a tile overlap that contains a large crown. Merging joins the fragments of any larger crown."""
    side = min(model.width, model.height)
    return math.ceil(min(max(model.crown_px or side, side * 0.2), side * 0.3) / STRIDE) * STRIDE


@lru_cache(maxsize=256)
def _compute_spans(length: int, tile: int, overlap: int) -> tuple[Span, ...]:
    if length <= tile:
        return (Span(-((tile - length) // 2), 0, length, 0, length),)
    stride_count = math.ceil((length - tile) / STRIDE)
    step_count = math.ceil(stride_count / max((tile - overlap) // STRIDE, 1))
    origins = [step * stride_count // step_count * STRIDE for step in range(step_count + 1)]
    seams = [0, *((before + tile + after) // 2 for before, after in pairwise(origins)), length]
    return tuple(
        Span(origin, origin, min(origin + tile, length), *core)
        for origin, core in zip(origins, pairwise(seams), strict=True)
    )


def _compute_wide_side(length: int, overlap: int) -> int:
    """Return the side of the fewest equal tiles that cover `length`."""
    count = max(math.ceil((length - overlap) / (MAX_TILE_PX - overlap)), 1)
    return math.ceil((length + (count - 1) * overlap) / count / STRIDE) * STRIDE


@dataclass(frozen=True)
class TileGrid:
    size: tuple[int, int]
    columns: tuple[Span, ...]
    rows: tuple[Span, ...]
    tile: tuple[int, int] | None = None  # the width and height of wide tiles; None for the model's own size

    @classmethod
    def cover_image(cls, size: tuple[int, int], model: Model) -> TileGrid:
        overlap, tile = compute_overlap(model), None
        if model.wide and (size[0] > model.width or size[1] > model.height):
            tile = _compute_wide_side(size[0], overlap), _compute_wide_side(size[1], overlap)
        width, height = tile or model.size
        return cls(size, _compute_spans(size[0], width, overlap), _compute_spans(size[1], height, overlap), tile)

    def __len__(self) -> int:
        return len(self.columns) * len(self.rows)

    @property
    def cells(self) -> list[Cell]:
        return [Cell(column, row) for row in self.rows for column in self.columns]

    def split_into_blocks(self, block_columns: int, block_rows: int) -> Blocks:
        """Group the cells into rectangular blocks, in row-major order, or column-major if they are one cell wide.

        `block_columns` and `block_rows` count 640 px tiles, so a block has fewer cells if the tiles are wide.
        """
        column_major = block_columns == 1
        if self.tile:
            block_columns = math.ceil(block_columns * _STANDARD_STEP_PX / self.tile[0])
            block_rows = math.ceil(block_rows * _STANDARD_STEP_PX / self.tile[1])
        count = math.ceil(len(self.columns) / block_columns) * math.ceil(len(self.rows) / block_rows)
        return Blocks(self, block_columns, block_rows, column_major, range(count))


@dataclass(frozen=True)
class Blocks(Sequence[list[Cell]]):
    """A lazy sequence of the blocks of a grid, which can have millions of cells."""

    grid: TileGrid
    block_columns: int
    block_rows: int
    column_major: bool
    indexes: range

    def __len__(self) -> int:
        return len(self.indexes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, indexes=self.indexes[index])
        columns, rows = self.grid.columns, self.grid.rows
        if self.column_major:
            x, y = divmod(self.indexes[index], math.ceil(len(rows) / self.block_rows))
        else:
            y, x = divmod(self.indexes[index], math.ceil(len(columns) / self.block_columns))
        columns, rows = (
            columns[x * self.block_columns : (x + 1) * self.block_columns],
            rows[y * self.block_rows : (y + 1) * self.block_rows],
        )
        return [Cell(column, row) for row in rows for column in columns]
