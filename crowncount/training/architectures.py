"""Parses architecture names into a stock Ultralytics network and the optional parts that a paper adds to it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from crowncount.errors import BadInput

Activation = Literal["silu", "hardswish", "relu"]

FOREST_PARTS = ("cmea", "dpsa", "mdf")
ORCHARD_PARTS = ("odconv", "asff", "mpdiou", "balance")
BUNDLED_ARCHITECTURE = "yolov8n-cmea-dpsa"
ARCHITECTURE_NAMES = (
    "yolov8n-cmea-dpsa, yolo11-oam, yolov8n or yolo11n, with s, m, l or x for a larger scale (as in yolo11m-oam)"
)


@dataclass(frozen=True)
class Architecture:
    stock: str
    parts: tuple[str, ...] = ()

    @classmethod
    def from_name(cls, name: str, without: Iterable[str] = ()) -> Architecture:
        match = re.fullmatch(r"(yolov8)([nsmlx]?)(-cmea-dpsa)?", name) or re.fullmatch(
            r"(yolo11)([nsmlx]?)(-oam)?", name
        )
        if not match:
            raise BadInput(f"There is no architecture called {name!r}. Choose {ARCHITECTURE_NAMES}.")
        family, scale, paper = match.groups()
        parts = {"-cmea-dpsa": FOREST_PARTS, "-oam": ORCHARD_PARTS}.get(paper, ())
        disabled = set(without)
        if unknown := sorted(disabled.difference(parts)):
            raise BadInput(f"{name} has no part called {unknown[0]!r}. Its parts: {', '.join(parts) or 'none'}.")
        return cls(family + (scale or "n"), tuple(part for part in parts if part not in disabled))

    @property
    def paper_recipe(self) -> str:
        return "cmea-dpsa" if self.stock.startswith("yolov8") else "oam"

    @property
    def fits_bundled_model(self) -> bool:
        """Whether training can start from the bundled model's weights."""
        return self.stock == Architecture.from_name(BUNDLED_ARCHITECTURE).stock

    def __str__(self) -> str:
        return "+".join((self.stock, *self.parts))
