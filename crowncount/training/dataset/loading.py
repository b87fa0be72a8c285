"""Detects a dataset's label format and reads it, without writing to its directory."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from crowncount.errors import BadInput
from crowncount.names import format_truncated_list
from crowncount.training.dataset.formats.annotations import (
    ImageIndex,
    SampleCollector,
    infer_split,
    list_files,
    read_text,
)
from crowncount.training.dataset.formats.coco import read_coco
from crowncount.training.dataset.formats.footprints import read_footprints
from crowncount.training.dataset.formats.labelme import read_labelme
from crowncount.training.dataset.formats.manifest import DatasetManifest, read_manifest
from crowncount.training.dataset.formats.voc import is_voc, read_voc
from crowncount.training.dataset.formats.yolo import NAME_FILES, read_names, read_yolo
from crowncount.training.dataset.images import is_image
from crowncount.training.dataset.samples import SPLITS, UNSPLIT, Dataset, Sample

YAML_SUFFIXES = (".yaml", ".yml")
# Exporters write previews and masks with the images' names to directories such as AnnotationsVisualization.
_PREVIEW_DIRECTORY = re.compile(r"\w*Visualization|Segmentation(Class|Object)\w*", re.IGNORECASE)


def load(path: str | os.PathLike[str], within: Path | None = None) -> Dataset:
    """Read the labels of a data.yaml, a COCO file or a directory. No file outside `within` is read."""
    path = Path(path).absolute()
    if not path.exists():
        raise BadInput(f"{path} does not exist.")
    if path.is_file() and path.suffix.lower() not in (*YAML_SUFFIXES, ".json"):
        raise BadInput(f"{path} is not a dataset: give a data.yaml, a COCO .json file or a directory.")
    root = path if path.is_dir() else path.parent
    manifest = _load_manifest(path, within)
    collector = SampleCollector()
    if manifest.images:
        if not manifest.names:
            raise BadInput(f"{path}: the YAML file has no 'names'. Add them, as in 'names: [oak, pine]'.")
        read_yolo(manifest.images, manifest.names, manifest.keypoint_length, collector)
    else:
        _read_directory(path, root, manifest, collector)
    if not collector.splits:
        raise BadInput(f"{path} holds no labelled images in the YOLO, Pascal VOC, COCO or labelme format.")

    footprints = read_footprints(root)

    def add_georeference(sample: Sample) -> Sample:
        gsd_m = manifest.get_gsd_m(sample.image) or sample.gsd_m
        return replace(sample, gsd_m=gsd_m, footprint=footprints.get(sample.image.stem, sample.footprint))

    split_names = [name for name in (*SPLITS, UNSPLIT) if name in collector.splits]
    splits = {name: list(map(add_georeference, collector.splits[name])) for name in split_names}
    split_by_image: dict[Path, str] = {}
    for name, samples in splits.items():
        for sample in samples:
            if split_by_image.setdefault(sample.image, name) != name:
                collector.add_warning("Images in more than one split inflate the scores", sample.image.name)
    return Dataset(collector.classes.names, splits, collector.warnings)


def _load_manifest(path: Path, within: Path | None) -> DatasetManifest:
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    files = [file for file in files if file.suffix.lower() in YAML_SUFFIXES and not file.name.startswith("._")]
    files = [file for file in files if file.stem.lower() == "data"] or files
    if len(files) > 1:
        names = format_truncated_list(file.name for file in files)
        raise BadInput(f"{path} contains several YAML files ({names}): give the one to use.")
    return read_manifest(files[0], within) if files else DatasetManifest({}, {}, {})


def _read_directory(path: Path, root: Path, manifest: DatasetManifest, collector: SampleCollector) -> None:
    is_json_file = path.is_file() and path.suffix.lower() == ".json"
    if is_json_file and root.name.lower() == "annotations":
        root = root.parent
    files = [file for file in list_files(root) if not _is_preview(file.relative_to(root))]
    images = [file for file in files if is_image(file)]
    index = ImageIndex(images)
    if is_json_file:
        _read_json(root, [path], index, collector)
        return

    collector.classes.add_names(manifest.names.values())
    if any(map(is_voc, files)):
        read_voc(root, files, index, collector)
    if not collector.splits:
        _read_json(root, [file for file in files if file.suffix.lower() == ".json"], index, collector)
    if collector.splits:
        for image in index.unclaimed:
            collector.add_warning("Images with no labels were left out", image.name)
    elif any(file.suffix.lower() == ".txt" and file in index for file in files):
        name_file = next((file for file in files if file.name.lower() in NAME_FILES), None)
        names = manifest.names or (read_names(name_file) if name_file else {})
        if not names:
            raise BadInput(f"{root} has YOLO labels but no class names: add a classes.txt with one name on each line.")
        by_split: dict[str, list[Path]] = {}
        for image in images:
            by_split.setdefault(infer_split(image.relative_to(root).parent.parts), []).append(image)
        read_yolo(by_split, names, manifest.keypoint_length, collector)


def _is_preview(file: Path) -> bool:
    return any(_PREVIEW_DIRECTORY.fullmatch(directory) for directory in file.parent.parts)


def _read_json(root: Path, files: Sequence[Path], images: ImageIndex, collector: SampleCollector) -> None:
    other_files = []
    for file in files:
        try:
            document = json.loads(read_text(file))
        except json.JSONDecodeError as error:
            raise BadInput(f"{file}, line {error.lineno}: broken JSON ({error.msg}).") from None
        except RecursionError, ValueError:
            raise BadInput(f"{file}: broken JSON (it is nested too deeply, or a number is too long).") from None
        if isinstance(document, dict) and "annotations" in document:
            kind, reader = "COCO", read_coco
        elif isinstance(document, dict) and "shapes" in document:
            kind, reader = "labelme", read_labelme
        else:
            other_files.append(file)
            continue
        try:
            reader(document, file, root, images, collector)
        except KeyError as error:
            raise BadInput(f"{file}: an entry lacks {error}, which {kind} labels need.") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise BadInput(f"{file} is not laid out as {kind} labels are: {error}.") from None
    if collector.splits:  # otherwise the labels are in another format, and these files are exporter metadata
        for file in other_files:
            collector.add_warning("JSON files that are not COCO or labelme labels were left out", file.name)
