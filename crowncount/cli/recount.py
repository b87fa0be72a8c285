"""`crowncount recount`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from crowncount.cli import terminal
from crowncount.cli.terminal import Author, Client, Format, Logo, Output, PlotsFile, SurveyDate, Title
from crowncount.errors import BadInput


def _parse_percent(text: str) -> float:
    return float(text.removesuffix("%"))


def recount(
    survey: Annotated[Path, typer.Argument(metavar="SURVEY.gpkg", help="As detect wrote it, with your edits.")],
    output: Output = None,
    plots: PlotsFile = None,
    checks: Annotated[
        int | None, typer.Option(help="Draw more patches. They go to -o NAME.gpkg, or else into the survey.")
    ] = None,
    check_plot: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Draw or plan the patches for this plot, not for the site. May repeat."),
    ] = None,
    precision_percent: Annotated[
        float | None,
        typer.Option(
            "--precision-percent",
            "--precision",
            parser=_parse_percent,
            metavar="PERCENT",
            help="Say how many more patches, and where, a count within this percentage needs.",
        ),
    ] = None,
    draw: Annotated[
        bool, typer.Option("--draw", help="Draw the patches that an interval, or --precision, still needs.")
    ] = False,
    image: Annotated[
        list[Path] | None,
        typer.Option(help="The survey's image, or its files or their directory, to show in a report or a picture."),
    ] = None,
    format: Format = None,
    title: Title = None,
    client: Client = None,
    author: Author = None,
    survey_date: SurveyDate = None,
    logo: Logo = None,
) -> None:
    """Count a survey again, with the trees that you corrected and the patches that you checked."""
    from crowncount.cli import tables
    from crowncount.cli.outputs import Outputs, find_images
    from crowncount.survey.export.formats import FORMATS
    from crowncount.survey.export.reopening import open_survey
    from crowncount.survey.export.saving import infer_format
    from crowncount.survey.geo.plots import Plots
    from crowncount.survey.previews import attach_previews

    if draw and checks is not None:
        raise BadInput("Give either `checks`, for a number of patches, or `draw`, for as many as are needed.")
    opened, plot_names = open_survey(survey), check_plot or []
    report = opened.report.with_options(logo, title=title, client=client, author=author, survey_date=survey_date)
    opened = replace(opened, report=report)
    if plots:
        areas = Plots.read(plots)
        opened = opened.map_results(lambda result: result.with_plots(areas) if result.ground.placement else result)
    if checks is not None:
        opened = replace(opened, results=[opened.result.with_patches(checks, plots=plot_names)])
    if draw:
        opened = replace(opened, results=[opened.result.with_planned_patches(precision_percent, plots=plot_names)])
    if (draw or checks is not None) and not any(infer_format(path) == "gpkg" for path in output or ()):
        output = [*(output or ()), survey]
    is_planning = draw or plot_names or precision_percent is not None
    plan = opened.result.plan_checks(precision_percent, plots=plot_names) if is_planning else None
    images = find_images(image or [])
    inputs = [path for path in (*images, plots) if path]
    outputs = Outputs(output or [], format, inputs, opened.plots is not None, continuing=opened)
    if "jpeg" in outputs.formats and (opened.is_set or not image):
        raise BadInput("A picture needs `image`, and a survey of one image or site.")
    if image and any(FORMATS[name].shows_image for name in outputs.formats):
        opened = attach_previews(opened, images)

    if not format:
        tables.print_survey(opened)
    if plan:
        console = terminal.stderr_console if format else terminal.stdout_console
        advice = " Add --draw to draw them." if plan.undrawn_count else ""
        console.print(terminal.escape_control_characters(plan.message + advice), soft_wrap=True)
    tables.print_warnings(opened)
    outputs.write(opened)
