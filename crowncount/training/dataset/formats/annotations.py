"""Code shared by the label formats: listing files, parsing numbers, and validating boxes against the image."""

import math
import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import cv2
import numpy as np

from crowncount.errors import BadInput
from crowncount.names import format_truncated_list, normalize_name
from crowncount.training.dataset.images import ImageHeader, read_header
from crowncount.training.dataset.samples import UNSPLIT, Sample, transform_boxes
from crowncount.training.dataset.species import ClassList

SPLIT_NAMES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}

Box = tuple[float, float, float, float]  # left, top, right, bottom


class CrownAnnotation(NamedTuple):
    species: str
    box: Box
    location: str  # the file and line, for messages


def compute_bounds(coordinates: Sequence[float]) -> Box:
    """Return the bounding box of points that are given as x, y, x, y and so on."""
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def rotate_box(box: Box, degrees: float) -> Box:
    """Return the axis-aligned box of a crown whose box is rotated about its centre, as by CVAT's `rotation`."""
    if not degrees or box[2] < box[0] or box[3] < box[1]:
        return box
    matrix = cv2.getRotationMatrix2D(((box[0] + box[2]) / 2, (box[1] + box[3]) / 2), degrees, 1)
    left, top, right, bottom = transform_boxes(np.array([box]), matrix)[0].round(3).tolist()
    return left, top, right, bottom


def normalize_stem(path: Path) -> str:
    """Return the key of an image and its label file. Label Studio percent-encodes names, and macOS stores NFD."""
    return unicodedata.normalize("NFC", unquote(path.stem)).casefold()


def list_files(directory: Path) -> list[Path]:
    """List the files below `directory`, except hidden ones and the __MACOSX entries of archives."""
    files = []
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".") and name != "__MACOSX"]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def infer_split(words: Iterable[str]) -> str:
    """Return the split that one of `words` names, or UNSPLIT. The words are parts of a path or a file name."""
    keys = (word.lower().rstrip("0123456789") for word in words)
    return next((SPLIT_NAMES[key] for key in keys if key in SPLIT_NAMES), UNSPLIT)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None


def parse_number(value: object, location: str) -> float:
    try:
        result = float(str(value))
    except ValueError:
        result = math.nan
    if not math.isfinite(result):
        raise BadInput(f"{location}: {value!r} is not a number. Write numbers like 0.25, with a decimal point.")
    return result


def check_size(image: ImageHeader, declared_size: tuple[float, float], location: str) -> None:
    """Raise BadInput if the labels were drawn on a resized or unrotated copy, because they would be misaligned."""
    if all(declared_size) and declared_size != (image.width, image.height):
        raise BadInput(
            f"{location}: the labels are for an image of {declared_size[0]:g}x{declared_size[1]:g}, but "
            f"{image.path.name} is {image.width}x{image.height} when upright. Use the image that was labelled."
        )


@dataclass
class SampleCollector:
    """Validates and collects the samples of a format reader, and its warnings."""

    classes: ClassList = field(default_factory=ClassList)
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    _locations: dict[str, list[object]] = field(default_factory=dict)

    def add_warning(self, warning: str, location: object) -> None:
        self._locations.setdefault(warning, []).append(location)

    @property
    def warnings(self) -> list[str]:
        return [
            f"{warning} ({len(locations)}): {format_truncated_list(locations)}."
            for warning, locations in self._locations.items()
        ]

    def add_sample(self, split: str, image: ImageHeader, crowns: Iterable[CrownAnnotation]) -> None:
        rows: dict[tuple[float, ...], None] = {}
        for species, (left, top, right, bottom), location in crowns:
            if not normalize_name(species):
                raise BadInput(f"{location}: this crown has no species name.")
            if right < left or bottom < top:
                raise BadInput(f"{location}: the box ends before it starts.")
            if left > image.width or top > image.height or right < 0 or bottom < 0:
                raise BadInput(f"{location}: the box lies outside {image.path.name} ({image.width}x{image.height}).")
            left, top, right, bottom = max(left, 0), max(top, 0), min(right, image.width), min(bottom, image.height)
            row = (self.classes.add_name(species), left, top, right, bottom)
            if left == right or top == bottom:
                self.add_warning("Boxes with no area were left out", location)
            elif row in rows:
                self.add_warning("Repeated boxes were counted once", location)
            else:
                rows[row] = None
        table = np.array(list(rows), dtype=np.float64).reshape(-1, 5)
        boxes, labels = table[:, 1:].astype(np.float32), table[:, 0].astype(np.int64)
        sample = Sample(image.path, image.width, image.height, boxes, labels, image.gsd_m, image.footprint)
        self.splits.setdefault(split, []).append(sample)


class ImageIndex:
    """Finds the image that a label file names, even if its directory, case or extension has changed."""

    def __init__(self, images: Iterable[Path]) -> None:
        self._unclaimed = dict.fromkeys(images)
        self._by_stem: dict[str, list[Path]] = {}
        for image in self._unclaimed:
            self._by_stem.setdefault(normalize_stem(image), []).append(image)

    def __contains__(self, name: Path) -> bool:
        return normalize_stem(name) in self._by_stem

    @property
    def unclaimed(self) -> list[Path]:
        return list(self._unclaimed)

    def claim_for_labels(self, labels: Path, declared: Path) -> ImageHeader:
        """Claim the image of a per-image label file. The file's own stem wins, because `declared` may be stale."""
        name = labels.with_suffix(declared.suffix or labels.suffix)
        return self.claim_image(declared if name not in self and declared in self else name, labels, str(labels))

    def claim_image(self, name: Path, labels: Path, location: str) -> ImageHeader:
        """Claim the image called `name` whose path is most similar to that name and to the label file's path."""
        if name not in self:
            raise BadInput(f"{location}: there is no image named {name.name}.")
        hints = {*labels.parts, *name.parts}
        split = infer_split(labels.stem.replace("-", "_").split("_"))
        similarity = {
            image: (split != UNSPLIT and infer_split(image.parts[::-1]) == split, len(hints & set(image.parts)))
            for image in self._by_stem[normalize_stem(name)]
        }
        best = [image for image, score in similarity.items() if score == max(similarity.values())]
        if len(best) > 1:
            raise BadInput(
                f"{location}: these labels could belong to any of {format_truncated_list(best)}. Keep only one."
            )
        if best[0] not in self._unclaimed:
            raise BadInput(f"{location}: {best[0]} already has labels from elsewhere. Keep one set.")
        del self._unclaimed[best[0]]
        return read_header(best[0])
