"""Writes a dataset to a new directory atomically."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import StrEnum
from itertools import chain, count
from pathlib import Path

import numpy as np
import yaml

from crowncount.errors import BadInput
from crowncount.training.dataset.formats.coco import build_coco_document
from crowncount.training.dataset.formats.footprints import write_footprints
from crowncount.training.dataset.formats.voc import format_voc_xml
from crowncount.training.dataset.formats.yolo import format_yolo_labels
from crowncount.training.dataset.images import is_tiff, read_rgb, write_rgb
from crowncount.training.dataset.samples import Dataset, Sample


class LabelFormat(StrEnum):
    YOLO = "yolo"
    VOC = "voc"
    COCO = "coco"


def check_writable(path: Path) -> None:
    """Raise BadInput if `path` cannot be written, so that the error comes before the work."""
    directory = next((parent for parent in path.absolute().parents if parent.exists()), path)
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise BadInput(f"Cannot write {path}: {directory} is not a writable directory.")


def check_empty_directory(output_directory: Path) -> None:
    check_writable(output_directory)
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise BadInput(f"{output_directory} already exists and is not empty. Remove it, or choose another `out`.")


@contextmanager
def create_directory_atomically(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, which is renamed to `output_directory` if the block raises no error."""
    check_empty_directory(output_directory)
    output_directory = output_directory.resolve()
    try:
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output_directory.parent, prefix=".partial-") as parent_directory:
            temp_directory = Path(parent_directory, output_directory.name)
            temp_directory.mkdir()
            yield temp_directory
            temp_directory.replace(output_directory)
    except OSError as error:
        raise BadInput(f"Cannot write {output_directory}: {error}.") from error


class StemAllocator:
    """Allocates file stems that are unique on a case-insensitive file system."""

    def __init__(self) -> None:
        self._used: set[str] = set()

    def claim_stem(self, stem: str) -> str:
        # The number is a prefix, because a name's suffix identifies an augmented copy or a frame.
        candidates = chain([stem], (f"{number}-{stem}" for number in count(2)))
        name = next(name for name in candidates if name.casefold() not in self._used)
        self._used.add(name.casefold())
        return name


class DatasetWriter:
    """Writes images one at a time. `dataset` lists them at their final paths."""

    def __init__(
        self, temp_directory: Path, output_directory: Path, dataset: Dataset, label_format: LabelFormat | None
    ) -> None:
        self.dataset = dataset
        self._temp_directory, self._output_directory, self._format = temp_directory, output_directory, label_format
        self._stems = StemAllocator()

    def add_all(self, dataset: Dataset) -> None:
        for split, samples in dataset.splits.items():
            for sample in samples:
                self.add_sample(split, sample)

    def add_sample(self, split: str, sample: Sample, rgb: np.ndarray | None = None) -> None:
        """Store `rgb` under the name of the sample's image or, without it, a copy of that image."""
        suffix = sample.image.suffix.lower()
        if rgb is None and is_tiff(sample.image):
            # Training reads with OpenCV, which would scale float and 16-bit rasters differently from serving.
            rgb, suffix = read_rgb(sample.image), ".png"
        directory = "JPEGImages" if self._format is LabelFormat.VOC else f"images/{split}"
        name = Path(directory, self._stems.claim_stem(sample.image.stem) + suffix)
        if rgb is None:
            shutil.copyfile(sample.image, self._prepare_path(name))
        else:
            write_rgb(self._prepare_path(name), rgb)
        self.dataset.splits.setdefault(split, []).append(replace(sample, image=self._output_directory / name))

    def finish_dataset(self) -> None:
        classes, samples = self.dataset.classes, self.dataset.samples
        for split, members in self.dataset.splits.items():
            if self._format is LabelFormat.YOLO:
                for sample in members:
                    self._write_text(f"labels/{split}/{sample.image.stem}.txt", format_yolo_labels(sample))
            elif self._format is LabelFormat.VOC:
                for sample in members:
                    self._write_text(f"Annotations/{sample.image.stem}.xml", format_voc_xml(sample, classes).decode())
                self._write_text(f"ImageSets/Main/{split}.txt", "".join(f"{sample.image.stem}\n" for sample in members))
            elif self._format is LabelFormat.COCO:
                self._write_text(f"annotations/{split}.json", json.dumps(build_coco_document(members, classes)))

        manifest: dict[str, object] = {}
        if self._format is LabelFormat.YOLO:
            manifest |= {split: f"images/{split}" for split in self.dataset.splits}
        if classes:
            manifest["names"] = dict(enumerate(classes))
        known = {sample.image.name: float(f"{sample.gsd_m:.4g}") for sample in samples if sample.gsd_m}
        resolutions = set(known.values())
        if len(resolutions) == 1 and len(known) == len(samples):
            manifest["gsd_m"] = resolutions.pop()
        elif known:
            manifest["gsd_m"] = known
        self._write_text("data.yaml", yaml.safe_dump(manifest, allow_unicode=True, sort_keys=False))
        write_footprints(self._temp_directory, samples)

    def _prepare_path(self, name: str | Path) -> Path:
        path = self._temp_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write_text(self, name: str, text: str) -> None:
        self._prepare_path(name).write_text(text, encoding="utf-8")


@contextmanager
def open_dataset_writer(
    output_directory: Path, classes: Sequence[str], label_format: LabelFormat | None, warnings: Sequence[str] = ()
) -> Iterator[DatasetWriter]:
    """Yield a writer for a new directory. If `label_format` is None, it writes images without labels."""
    with create_directory_atomically(output_directory) as temp_directory:
        writer = DatasetWriter(
            temp_directory, output_directory.absolute(), Dataset(list(classes), {}, list(warnings)), label_format
        )
        yield writer
        writer.finish_dataset()


def write_dataset(dataset: Dataset, output_directory: Path, label_format: LabelFormat = LabelFormat.YOLO) -> Dataset:
    with open_dataset_writer(output_directory, dataset.classes, label_format, dataset.warnings) as writer:
        writer.add_all(dataset)
    return writer.dataset
