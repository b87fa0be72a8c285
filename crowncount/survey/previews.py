"""Reading a saved survey's imagery again, for the formats that show it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from crowncount.errors import BadInput
from crowncount.survey.export.picture import get_picture_size
from crowncount.survey.export.report import shrink_preview
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.survey import Survey
from crowncount.survey.options import SurveySettings
from crowncount.survey.surveyed_image import open_surveyed_image


def attach_previews(survey: Survey, files: Sequence[Path]) -> Survey:
    """Return the survey with previews from `files`: its one image, the files of its site, or the images of its set."""
    if not survey.is_set:
        return survey.map_results(lambda result: _attach_preview(result, files))

    def attach_own_image(result: Result) -> Result:
        original = result.file or Path()
        if not (candidates := [file for file in files if file.name == original.name]):
            raise BadInput(f"`image` has no file named {original.name}, which is one of the survey's images.")
        file = max(candidates, key=lambda candidate: _count_common_parents(candidate, original))
        return replace(result, preview=shrink_preview(_attach_preview(result, [file])))

    return survey.map_results(attach_own_image)


def _attach_preview(result: Result, files: Sequence[Path]) -> Result:
    with closing(open_surveyed_image(result, files, SurveySettings.resolve())) as source:
        return replace(result, preview=source.read_preview(get_picture_size(source.width, source.height)))


def _count_common_parents(first: Path, second: Path) -> int:
    """Count the equal components from the end, which distinguishes day1/DJI_0001.JPG from day2/DJI_0001.JPG."""
    return sum(one == other for one, other in zip(reversed(first.parts), reversed(second.parts), strict=False))
