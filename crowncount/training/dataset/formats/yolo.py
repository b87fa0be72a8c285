"""YOLO labels: a text file per image, with a class id and a box or polygon on each line, in fractions of the image."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from crowncount.errors import BadInput
from crowncount.training.dataset.formats.annotations import (
    CrownAnnotation,
    SampleCollector,
    compute_bounds,
    normalize_stem,
    parse_number,
    read_text,
)
from crowncount.training.dataset.images import ImageHeader, read_header
from crowncount.training.dataset.samples import Sample

NAME_FILES = ("classes.txt", "obj.names")

# Exporters let outlines extend slightly past the edge; coordinates in pixels are far larger than this.
MAX_COORDINATE = 1.5


def read_names(path: Path) -> dict[int, str]:
    return {index: name for index, name in enumerate(read_text(path).splitlines()) if name.strip()}


def read_yolo(
    images: Mapping[str, list[Path]], names: Mapping[int, str], keypoint_length: int, collector: SampleCollector
) -> None:
    """Read each split's images. In a pose dataset, the `keypoint_length` numbers after each box are ignored."""

    @cache
    def list_label_files(directory: Path) -> dict[str, Path]:
        files = sorted(directory.iterdir()) if directory.is_dir() else []
        return {normalize_stem(file): file for file in files if file.suffix.lower() == ".txt" and file.name[0] != "."}

    collector.classes.add_names(names.values())
    images_by_file: dict[Path, Path] = {}
    directories: set[Path] = set()
    for split, paths in images.items():
        for path in paths:
            directory, key = _find_label_directory(path.parent), normalize_stem(path)
            directories.add(directory)
            file = list_label_files(directory).get(key) or list_label_files(path.parent).get(key)
            image = read_header(path)
            if file is None:
                collector.add_warning("Images with no label file were taken to hold no trees", path.name)
            elif images_by_file.setdefault(file, path) != path:
                raise BadInput(
                    f"{file} could belong to {images_by_file[file].name} or to {path.name}. Rename or remove one."
                )
            collector.add_sample(split, image, _read_crowns(file, image, names, keypoint_length) if file else ())
    if directories and not images_by_file:
        raise BadInput(f"None of the images has a label file: looked in {min(directories)} and beside the images.")
    for file in sorted(file for directory in directories for file in list_label_files(directory).values()):
        if file not in images_by_file and file.name.lower() not in NAME_FILES:
            collector.add_warning("Label files with no image were left out", file.name)


def _find_label_directory(directory: Path) -> Path:
    """Return `directory` with its last `images` component replaced by `labels`."""
    for ancestor in (directory, *directory.parents):
        if ancestor.name.lower() == "images":
            spellings = [ancestor.with_name(name) for name in ("labels", "Labels", "LABELS")]
            return next(filter(Path.is_dir, spellings), spellings[0]) / directory.relative_to(ancestor)
    return directory


def _read_crowns(
    file: Path, image: ImageHeader, names: Mapping[int, str], keypoint_length: int
) -> Iterator[CrownAnnotation]:
    for line, text in enumerate(read_text(file).splitlines(), 1):
        location = f"{file}, line {line}"
        values = [parse_number(word, location) for word in text.partition("#")[0].split()]
        if not values:
            continue
        class_id, *shape = values
        if len(shape) in (4, 4 + keypoint_length):
            x, y, width, height = shape = shape[:4]
            left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        elif keypoint_length:
            raise BadInput(
                f"{location}: expected a class id, a box (4 numbers) and the {keypoint_length} numbers that "
                f"'kpt_shape' requires; found {len(values)} numbers in all."
            )
        elif len(shape) >= 6 and len(shape) % 2 == 0:
            left, top, right, bottom = compute_bounds(shape)
        else:
            raise BadInput(
                f"{location}: expected a class id, then a box (4 numbers) or a polygon (3 or more pairs); "
                f"found {len(values)} numbers in all."
            )
        if class_id not in names:
            known = ", ".join(f"{key} ({name.strip()})" for key, name in names.items())
            raise BadInput(f"{location}: class id {class_id:g} has no name. The named ids are {known}.")
        if max(shape) > MAX_COORDINATE:
            raise BadInput(
                f"{location}: {max(shape):g} looks like pixels. YOLO labels are fractions from 0 to 1: "
                f"divide by the image's width and height ({image.width}x{image.height})."
            )
        box = (left * image.width, top * image.height, right * image.width, bottom * image.height)
        yield CrownAnnotation(names[int(class_id)], box, location)


def format_yolo_labels(sample: Sample) -> str:
    corners = sample.boxes.astype(float) / ([sample.width, sample.height] * 2)
    return "".join(
        f"{label} {(left + right) / 2:.7f} {(top + bottom) / 2:.7f} {right - left:.7f} {bottom - top:.7f}\n"
        for label, (left, top, right, bottom) in zip(sample.labels, corners, strict=True)
    )
