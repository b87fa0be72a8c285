"""`crowncount compare`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from crowncount.cli.terminal import Author, Client, Logo, SurveyDate, Title, print_error
from crowncount.errors import BadInput

_IMAGE_HELP = "image, or its files or their directory. Default: the file that was surveyed, if it is still there."


def compare(
    before: Annotated[Path, typer.Argument(metavar="BEFORE.gpkg", help="The earlier survey, with your edits.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER.gpkg", help="The later survey of the same site.")],
    before_image: Annotated[list[Path] | None, typer.Option(help=f"The earlier {_IMAGE_HELP}")] = None,
    after_image: Annotated[list[Path] | None, typer.Option(help=f"The later {_IMAGE_HELP}")] = None,
    output: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", help="A .gpkg, .html, .geojson, .json, .csv or .plots.csv. May repeat."),
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="Print json, geojson, csv or plots_csv in place of the table.")
    ] = None,
    title: Title = None,
    client: Client = None,
    author: Author = None,
    survey_date: SurveyDate = None,
    logo: Logo = None,
) -> None:
    """Follow each tree from one survey to the next, and find those that are lost or new."""
    from crowncount import api
    from crowncount.cli import tables
    from crowncount.cli.outputs import find_images
    from crowncount.files import replace_atomically
    from crowncount.survey.export import comparisons
    from crowncount.survey.export.saving import infer_format
    from crowncount.survey.previews import attach_previews

    formats = {path: infer_format(path) for path in output or ()}
    if format not in (None, *comparisons.COMPARISON_FORMATS):
        raise BadInput(f"A comparison can be printed as {', '.join(comparisons.COMPARISON_FORMATS)}, not as {format}.")
    for path, name in formats.items():
        if name not in ("gpkg", "html", *comparisons.COMPARISON_FORMATS):
            raise BadInput(f"A comparison cannot be written as {path.name}. Use .gpkg, .html, .geojson, .json or .csv.")
        if name == "gpkg" and path.exists():
            raise BadInput(f"{path} exists, and may hold your own data. Delete it, or choose another name.")
    earlier, later = api.open_survey(before), api.open_survey(after)
    report = later.report.with_options(logo, title=title, client=client, author=author, survey_date=survey_date)

    def find_files(given: list[Path] | None, survey: api.Survey, location: Path) -> list[Path]:
        """Without `given`, use the surveyed file if it is found as it was named, or beside the survey."""
        if given:
            return find_images(given)
        file = survey.result.file
        return [path for path in (file, location.parent / file.name) if path.is_file()][:1] if file else []

    before_files, after_files = find_files(before_image, earlier, before), find_files(after_image, later, after)
    if before_files == after_files and not (before_image and after_image):  # one path cannot hold both flights
        before_files = []
    comparison = api.compare(earlier.result, later.result, before_image=before_files, after_image=after_files)
    if not format:
        tables.print_comparison(comparison)
    for warning in comparison.warnings:
        print_error(f"Warning: {warning}", "yellow")
    for path, name in formats.items():
        if name == "html":
            survey = attach_previews(later, after_files) if after_files else later
            api.save(replace(survey, report=report, comparison=comparison.to_dict()), path)
        else:
            try:
                with replace_atomically(path) as temporary_path:
                    if name == "gpkg":
                        comparisons.write_comparison_geopackage(comparison, temporary_path)
                    else:
                        temporary_path.write_bytes(comparisons.render_comparison(comparison, name))
            except OSError as error:
                raise BadInput(f"Cannot write {path}: {error.strerror}.") from error
        print_error(f"Wrote {path}", "dim")
    if format:
        sys.stdout.buffer.write(comparisons.render_comparison(comparison, format))
