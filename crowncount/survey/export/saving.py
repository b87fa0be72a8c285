"""Writing a survey to a file without losing a user's work."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from crowncount.errors import BadInput
from crowncount.files import replace_atomically
from crowncount.survey.export.formats import FORMATS, prepare_survey, render_survey
from crowncount.survey.export.geopackage import write_geopackage
from crowncount.survey.export.reopening import NotASurvey, are_plots_equal, open_survey, read_stored_survey
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.survey import Survey


def infer_format(path: Path) -> str:
    """Return the format that the suffix of `path` selects."""
    format = next((name for name, candidate in FORMATS.items() if path.name.lower().endswith(candidate.suffixes)), None)
    if format is None:
        suffixes = ", ".join(candidate.suffixes[0] for candidate in FORMATS.values())
        raise BadInput(f"The name {path.name} gives no format. End it with one of {suffixes}.")
    if path.is_dir():
        raise BadInput(f"{path} is a directory.")
    return format


def check_replaceable(path: Path, survey: Survey | None = None) -> Survey | None:
    """Raise if writing `survey` to `path` would lose a user's work. Return the survey that `path` stores, if any."""
    if infer_format(path) != "gpkg" or not (path.exists() and path.stat().st_size):
        return None
    _check_closed(path)
    try:
        previous = read_stored_survey(path)
    except NotASurvey:
        raise BadInput(
            f"{path} is not a survey, and may hold layers of your own, which would be lost. Choose another name."
        ) from None
    edited = open_survey(path)
    plots_preserved = any(are_plots_equal(edited.plots, other.plots) for other in (previous, survey) if other)
    if _collect_user_changes(edited) - _collect_user_changes(survey) or not plots_preserved:
        raise BadInput(f"{path} holds corrections or checked patches, which would be lost. Choose another name.")
    return previous


def save(results: Result | Survey, path: str | Path, **report_options: Any) -> None:
    """Write a result or a survey atomically, in the format that the suffix of `path` selects.

    An existing GeoPackage is updated: whatever else the user keeps in it is preserved. `report_options` are a
    report's `title`, `client`, `author`, `survey_date` and `logo` (a file's path). A GeoPackage stores them.
    """
    path = Path(path)
    survey = prepare_survey(results, format := infer_format(path))
    survey = replace(survey, report=survey.report.with_options(**report_options))
    if any(result.file and result.file.resolve() == path.resolve() for result in survey.results):
        raise BadInput(f"{path} is the image itself. Choose another name.")
    previous = check_replaceable(path, survey)
    try:
        with replace_atomically(path.resolve()) as temporary_path:
            if previous:
                from crowncount.survey.export.updating import update_geopackage  # SciPy is slow to import

                shutil.copyfile(path, temporary_path)
                update_geopackage(temporary_path, previous, survey)
                shutil.copymode(path, temporary_path)
            elif format == "gpkg":
                write_geopackage(survey, temporary_path)
            else:
                temporary_path.write_bytes(render_survey(survey, format))
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from error
    except sqlite3.Error as error:  # such as a constraint or a trigger of the user's
        raise BadInput(f"Cannot update {path}, and it is unchanged: {error}. Choose another name.") from error


def _check_closed(path: Path) -> None:
    """Raise if another program has the database open for editing. A journal left by a crash is recovered."""
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK")
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY or Path(f"{path.resolve()}-wal").exists():
            raise BadInput(
                f"{path} is open in another program, such as QGIS. Close it there, or choose another name."
            ) from None


def _collect_user_changes(survey: Survey | None) -> set[object]:
    """Return the edits and checked patches of a survey, without their authors and times."""
    changes: set[object] = set()
    for result in survey.results if survey else ():
        changes |= {
            (result.image_index, edit.op, edit.id, edit.x, edit.y, edit.species) for edit in result.review.edits
        }
        changes |= {(result.image_index, result.review.grid, patch.cell) for patch in result.review.checked}
    return changes
