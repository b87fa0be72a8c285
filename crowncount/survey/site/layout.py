"""The positions of a site's files on its map grid, as data that is computed once and stored."""

import io
import json
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np


class TileLayout(NamedTuple):
    indexes: np.ndarray  # of the files, in order of priority where they overlap
    boxes: np.ndarray  # the bounds of each, in grid pixels


class FlightLayout(NamedTuple):
    """A flight's cameras. `depths` and `owners` are coarse rasters with the same extent as the grid."""

    indexes: np.ndarray  # of the files that were matched
    cameras: np.ndarray  # 3 x 4 projections from the grid's x, y and depth to normalised photo coordinates
    depths: np.ndarray  # the canopy's distance below the flight, in grid pixels
    owners: np.ndarray  # the index of the camera that each cell is rendered from, or -1
    gains: np.ndarray = np.empty(0)  # of each photo's brightness; empty in a layout from release 0.2.0


@dataclass(frozen=True)
class SiteLayout:
    names: list[str]  # of every file given
    wkt: str
    transform: list[float]  # the six terms of the affine map from the grid's pixels to the CRS
    width: int
    height: int
    layout: TileLayout | FlightLayout
    bright: float | None = None  # the highlight level of tiles with more than 8 bits
    left_out: list[tuple[int, str]] = field(default_factory=list)  # the index of each excluded file, and the reason
    warnings: list[str] = field(default_factory=list)
    magnification: float = 1.0  # as in `Ground`

    def to_bytes(self) -> bytes:
        header = {item.name: getattr(self, item.name) for item in fields(self) if item.name != "layout"}
        np.savez_compressed(content := io.BytesIO(), about=json.dumps(header).encode(), **self.layout._asdict())
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> SiteLayout:
        arrays = dict(np.load(io.BytesIO(content)))
        header = json.loads(arrays.pop("about").item())
        header["left_out"] = [tuple(entry) for entry in header["left_out"]]
        return cls(**header, layout=FlightLayout(**arrays) if "cameras" in arrays else TileLayout(**arrays))


def format_exclusions(excluded: dict[int, str], names: list[str]) -> list[str]:
    """Return one warning for each reason in `excluded`, which names the files that it applies to."""
    by_reason: dict[str, list[str]] = {}
    for index, reason in sorted(excluded.items()):
        by_reason.setdefault(reason, []).append(names[index])
    return [f"Left out of the count: {', '.join(files)}. {reason}" for reason, files in by_reason.items()]
