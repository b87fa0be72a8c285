"""data.yaml: class names, where each split's images are, and their ground resolution."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from crowncount.errors import BadInput
from crowncount.names import normalize_name
from crowncount.training.dataset.formats.annotations import SPLIT_NAMES, list_files, parse_number, read_text
from crowncount.training.dataset.images import is_image
from crowncount.training.dataset.samples import UNSPLIT


@dataclass(frozen=True)
class DatasetManifest:
    names: dict[int, str]
    images: dict[str, list[Path]]
    gsd_m: dict[str, float]  # by file-name pattern; the first match wins
    keypoint_length: int = 0  # how many numbers follow each box in a pose dataset's label files

    def get_gsd_m(self, image: Path) -> float | None:
        if image.name in self.gsd_m:
            return self.gsd_m[image.name]
        return next((gsd_m for pattern, gsd_m in self._patterns if fnmatchcase(image.name.casefold(), pattern)), None)

    @cached_property
    def _patterns(self) -> list[tuple[str, float]]:
        """The entries that have wildcards. Plain file names are excluded, because there may be one per image."""
        return [(pattern.casefold(), gsd_m) for pattern, gsd_m in self.gsd_m.items() if set(pattern) & set("*?[")]


class _TextLoader(yaml.BaseLoader):
    """Loads every value as a string, so that a species called `no` or `007` is preserved; rejects duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_manifest(path: Path, within: Path | None = None) -> DatasetManifest:
    try:
        fields = yaml.load(read_text(path), _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"{path}, line {line}: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise BadInput(f"{path} is not YAML: {error}") from None
    if not isinstance(fields, dict):
        raise BadInput(f"{path} should hold 'names', 'train', 'val' and 'test', each on its own line.")
    fields = {key.strip().lower(): value for key, value in fields.items() if value not in ("", "null", "~")}
    root = path.parent / _normalize_path(fields.get("path", "."))
    images: dict[str, list[Path]] = {}
    for key, entries in fields.items():
        if key in SPLIT_NAMES or key == UNSPLIT:
            for entry in entries if isinstance(entries, list) else [entries]:
                images.setdefault(SPLIT_NAMES.get(key, key), []).extend(
                    _list_images(_normalize_path(entry), root, path, within)
                )
    resolutions = _parse_resolutions(fields.get("gsd_m", {}), path)
    return DatasetManifest(
        _parse_names(fields, path), images, resolutions, _parse_keypoint_shape(fields.get("kpt_shape"), path)
    )


def _normalize_path(entry: object) -> Path:
    return Path(str(entry).strip().replace("\\", "/"))


def _list_images(entry: Path, root: Path, manifest: Path, within: Path | None) -> list[Path]:
    """List the images of one split entry, which is a directory, an image, or a text file of image paths."""

    def find_existing(candidates: Iterable[Path]) -> Path | None:
        allowed = (path for path in candidates if within is None or path.resolve().is_relative_to(within.resolve()))
        return next((path for path in allowed if path.exists()), None)

    # Roboflow writes `../train/images` for a sibling directory, and `path` often refers to another machine.
    sibling = manifest.parent / Path(*(part for part in entry.parts if part != ".."))
    path = find_existing([root / entry, sibling])
    if path is None:
        raise BadInput(f"{manifest} names {entry}, but {root / entry} does not exist.")
    if path.is_dir():
        return [file for file in list_files(path) if is_image(file)]
    if is_image(path):
        return [path]
    images = []
    for line, text in enumerate(read_text(path).splitlines(), 1):
        if not text.strip():
            continue
        # CVAT starts each line with `data/`, and other tools with a directory of the machine that wrote the list.
        parts = _normalize_path(text).parts
        tails = [parts, *(parts[skipped:] for skipped in range(1, len(parts) - 1))]
        image = find_existing(path.parent.joinpath(*tail) for tail in tails)
        if image is None or not image.is_file():
            raise BadInput(f"{path}, line {line}: {path.parent / _normalize_path(text)} does not exist.")
        images.append(image)
    return images


def _parse_keypoint_shape(declared: object, path: Path) -> int:
    if declared is None:
        return 0
    if not isinstance(declared, list) or len(declared) != 2 or not all(str(value).isdecimal() for value in declared):
        raise BadInput(f"{path}: 'kpt_shape' should be two whole numbers, as in 'kpt_shape: [1, 3]'.")
    return int(declared[0]) * int(declared[1])


def _parse_names(fields: dict[str, Any], path: Path) -> dict[int, str]:
    names = fields.get("names", {})
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict):
        raise BadInput(f"{path}: 'names' should be a list, as in 'names: [oak, pine]'.")
    for key, name in names.items():
        if not key.strip().isdecimal() or not isinstance(name, str) or not normalize_name(name):
            raise BadInput(f"{path}: '{key}: {name}' under 'names' should be a class id and a name, as in '0: oak'.")
    if "nc" in fields and parse_number(fields["nc"], f"{path}, 'nc'") != len(names):
        raise BadInput(f"{path}: 'nc' is {fields['nc']}, but there are {len(names)} names.")
    return dict(sorted((int(key), name) for key, name in names.items()))


def _parse_resolutions(declared: object, path: Path) -> dict[str, float]:
    by_pattern = declared if isinstance(declared, dict) else {"*": declared}
    resolutions = {pattern: parse_number(value, f"{path}, 'gsd_m'") for pattern, value in by_pattern.items()}
    if any(gsd_m <= 0 for gsd_m in resolutions.values()):
        raise BadInput(f"{path}: 'gsd_m' is metres per pixel, and must be above 0.")
    return resolutions
