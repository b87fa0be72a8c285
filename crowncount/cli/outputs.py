"""The input and output files of `detect` and `recount`, which are validated before any image is processed."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from crowncount.cli.terminal import print_error
from crowncount.errors import BadInput
from crowncount.names import format_truncated_list
from crowncount.survey.export.formats import get_format, render_survey
from crowncount.survey.export.report import shrink_preview
from crowncount.survey.export.saving import check_replaceable, infer_format, save
from crowncount.survey.imagery.opening import SUFFIXES, UNSUPPORTED_SUFFIXES
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.survey import Survey


def find_images(paths: list[Path]) -> list[Path]:
    """Return each named file and each image under a named directory once. Hidden files are ignored."""
    images: dict[Path, Path] = {}
    for path in paths:
        files = [path]
        if path.is_dir():
            visible = sorted(
                file
                for file in path.rglob("*")
                if not file.is_dir() and not any(part[0] == "." for part in file.relative_to(path).parts)
            )
            files = [file for file in visible if file.suffix.lower() in SUFFIXES]
            readable_stems = {file.with_suffix("") for file in files}  # a camera may save each photo as a raw file too
            unsupported = [
                file
                for file in visible
                if file.suffix.lower() in UNSUPPORTED_SUFFIXES and file.with_suffix("") not in readable_stems
            ]
            if unsupported:
                names = format_truncated_list(unsupported, 20)
                print_error(f"Warning: images in formats that cannot be read were passed over: {names}.", "yellow")
            if not files:
                raise BadInput(f"{path} holds no images ({', '.join(sorted(SUFFIXES))}).")
        for file in files:
            images.setdefault(file.resolve(), file)
    return list(images.values())


class Outputs:
    """The files to write and the format to print. Each image in `set_of` has a separate picture."""

    def __init__(
        self,
        paths: list[Path],
        printed: str | None,
        inputs: Sequence[Path],
        has_plots: bool,
        set_of: Sequence[Path] = (),
        continuing: Survey | None = None,
    ) -> None:
        self.formats = {infer_format(path) for path in paths}
        if printed:
            get_format(printed)
            self.formats.add(printed)
        if printed == "jpeg" and set_of:
            raise BadInput("Only one picture can be printed. For several images, use -o NAME.jpg.")
        if "plots_csv" in self.formats and not has_plots:
            raise BadInput("A table of plots needs `plots`.")
        self._printed = printed
        self._paths = [path for path in paths if not (set_of and infer_format(path) == "jpeg")]
        self._pictures: dict[Path | None, list[Path]] = {image: [] for image in set_of}
        for path in set(paths) - set(self._paths):
            for image, picture in zip(set_of, _get_picture_paths(path, set_of), strict=True):
                self._pictures[image].append(picture)

        input_paths = {path.resolve() for path in inputs}
        for path in (*self._paths, *(picture for pictures in self._pictures.values() for picture in pictures)):
            if path.resolve() in input_paths:
                raise BadInput(f"{path} is one of the inputs. Choose another name.")
        for path in paths:
            directory = next(parent for parent in path.absolute().parents if parent.exists())
            if not (directory.is_dir() and os.access(directory, os.W_OK)):
                raise BadInput(f"Cannot write {path}: {directory} is not a writable directory.")
            check_replaceable(path, continuing)

    def write_pictures(self, outcome: Result | BadInput) -> Result | BadInput:
        """Write the pictures of one image of a set, and release the preview pixels that are no longer needed."""
        if isinstance(outcome, BadInput):
            return outcome
        for path in self._pictures[outcome.file]:
            save(outcome, path)
            print_error(f"Wrote {path}", "dim")
        return replace(outcome, preview=shrink_preview(outcome) if "html" in self.formats else None)

    def write(self, survey: Survey) -> None:
        for path in self._paths:
            save(survey, path)
            print_error(f"Wrote {path}", "dim")
        if self._printed:
            sys.stdout.buffer.write(render_survey(survey, self._printed))


def _get_picture_paths(path: Path, images: Sequence[Path]) -> list[Path]:
    """Map `boxes.jpg` to `boxes/IMAGE.jpg` for each image, mirroring the images' directory structure."""
    common = Path(os.path.commonpath([image.resolve().parent for image in images]))
    return [path.with_suffix("") / f"{image.resolve().relative_to(common)}{path.suffix}" for image in images]
