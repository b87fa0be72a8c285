"""The stored output of one part of an image, and the overview picture assembled from the parts."""

from dataclasses import dataclass, field

import cv2
import numpy as np
import shapely

from crowncount.errors import CrowncountError
from crowncount.survey.blocks import Block, BlockDetections, TiledImage
from crowncount.survey.export.picture import get_picture_size
from crowncount.survey.imagery.window import Window
from crowncount.survey.inventory.stored import pack_archive, unpack_archive

PART_BLOCKS = 4  # about 64 small tiles: the most work that a crash can lose from one running part


@dataclass
class PartialResult:
    detections: list[BlockDetections] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # those that the source raises only while being read
    details: list[list[float]] = field(default_factory=list)  # for each detailed picture: its index, then its box
    thumbnails: list[tuple[Window, np.ndarray]] = field(default_factory=list)  # with their windows in the overview

    def to_bytes(self, image: TiledImage) -> bytes:
        metadata = {
            "tiling": _describe_tiling(image),
            "imaged_px": [float(block.imaged_px) for block in self.detections],
            "empty": [None if block.empty is None else block.empty.wkb_hex for block in self.detections],
            "warnings": self.warnings,
            "details": self.details,
            "windows": [list(target) for target, _ in self.thumbnails],
        }
        arrays = {f"crowns/{index}": block.crowns for index, block in enumerate(self.detections)}
        arrays |= {f"thumbnails/{index}": pixels for index, (_, pixels) in enumerate(self.thumbnails)}
        return pack_archive(metadata, arrays)

    @classmethod
    def from_bytes(cls, content: bytes, image: TiledImage) -> PartialResult:
        metadata, arrays = unpack_archive(content)
        if metadata["tiling"] != _describe_tiling(image):
            raise CrowncountError("Releases that tile differently worked on this job. Submit it again.")
        detections = [
            BlockDetections(arrays[f"crowns/{index}"], imaged_px, shapely.from_wkb(empty))
            for index, (imaged_px, empty) in enumerate(zip(metadata["imaged_px"], metadata["empty"], strict=True))
        ]
        thumbnails = [
            (Window(*target), arrays[f"thumbnails/{index}"]) for index, target in enumerate(metadata["windows"])
        ]
        return cls(detections, metadata["warnings"], metadata["details"], thumbnails)

    def add_thumbnail(self, image: TiledImage, block: Block, pixels: np.ndarray) -> None:
        """Keep the block's region of the overview, so that a large image need not be read a second time."""
        source, window = image.source, block.region.window
        size = get_picture_size(source.width, source.height)
        if max(image.grid.size) < max(size):
            return  # the model sees the image more coarsely than the overview shows it
        in_overview = (
            image.to_source_pixels(np.array(block.core, float)) * np.tile(size, 2) / ((source.width, source.height) * 2)
        )
        target = Window(*np.rint(in_overview).astype(int).tolist())
        in_pixels = np.subtract(block.core, window[:2] * 2) * np.tile(pixels.shape[1::-1], 2) / (window.size * 2)
        left, top, right, bottom = np.rint(in_pixels).astype(int).tolist()
        if min(target.size) > 0:
            core = np.ascontiguousarray(source.orientation.inverse.orient_pixels(pixels[top:bottom, left:right]))
            self.thumbnails.append((target, cv2.resize(core, target.size, interpolation=cv2.INTER_AREA)))


def assemble_overview(parts: list[PartialResult], size: tuple[int, int]) -> np.ndarray | None:
    """Return the overview, or None if the parts have no thumbnails."""
    if not (thumbnails := [thumbnail for part in parts for thumbnail in part.thumbnails]):
        return None
    overview = np.zeros((size[1], size[0], 3), np.uint8)
    for target, pixels in thumbnails:
        overview[target.top : target.bottom, target.left : target.right] = pixels
    return overview


def _describe_tiling(image: TiledImage) -> list[int]:
    return [*image.grid.size, len(image.grid), *(image.grid.tile or ()), len(image.blocks), PART_BLOCKS]
