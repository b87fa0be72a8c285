"""Opens the image of a saved survey again."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from crowncount.errors import BadInput
from crowncount.survey.imagery.opening import open_image
from crowncount.survey.imagery.source import ImageSource
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.records.record import SurveyRecord
from crowncount.survey.site.opening import fit_site, open_site

_MAX_CORNER_SHIFT_PX = 2


def open_surveyed_image(record: SurveyRecord, files: Sequence[Path], settings: SurveySettings) -> ImageSource:
    """Open one image, or the files of a site. Raise BadInput if its size or position differs from the survey's."""
    options = Options.parse({name: value for name, value in record.options.items() if name in Options.model_fields})
    if len(files) == 1:
        source = open_image(files[0], options, settings)
    else:
        source = open_site(fit_site(files, options, settings), files, options, settings)
    try:
        _check_same_image(record, source)
    except BadInput:
        source.close()
        raise
    return source


def _check_same_image(record: SurveyRecord, source: ImageSource) -> None:
    if (source.width, source.height) != (record.width, record.height):
        raise BadInput(
            f"The survey is of an image of {record.width} x {record.height} pixels, "
            f"and `image` has {source.width} x {source.height}."
        )
    if source.ground.to_lonlat and record.ground.to_pixels:
        corners = np.array([[0.0, 0.0], [source.width, source.height]])
        if not np.allclose(
            record.ground.to_pixels(source.ground.to_lonlat(corners)), corners, atol=_MAX_CORNER_SHIFT_PX
        ):
            raise BadInput("`image` shows other ground than the survey.")
