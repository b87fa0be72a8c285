"""`crowncount classify`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from crowncount.cli.terminal import Device, Format, Output, create_progress_bar, print_error
from crowncount.errors import BadInput


def classify(
    survey: Annotated[
        Path, typer.Argument(metavar="SURVEY.gpkg", help="A survey in which you changed the species of a few trees.")
    ],
    image: Annotated[
        list[Path] | None,
        typer.Option(help="The image that was surveyed, or the files or directories that were surveyed as one."),
    ] = None,
    output: Output = None,
    classifier: Annotated[
        str | None, typer.Option(metavar="FILE|bundled", help="Use this classifier instead of fitting one.")
    ] = None,
    save_classifier: Annotated[
        Path | None, typer.Option(help="Write the classifier to this .json file, for use on other images.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Remove the classifier's names. Your own names stay.")] = False,
    format: Format = None,
    device: Device = None,
) -> None:
    """Name the species of every tree, from the trees whose species you changed."""
    from crowncount import api
    from crowncount.cli import tables
    from crowncount.cli.outputs import Outputs, find_images
    from crowncount.survey.export.formats import FORMATS
    from crowncount.survey.previews import attach_previews

    if undo and (classifier or save_classifier):
        raise BadInput("`undo` cannot be combined with `classifier` or `save_classifier`.")
    if not (image or undo):
        raise BadInput("Set `image` to the image that was surveyed.")
    files = find_images(image or [])
    if save_classifier:
        _check_classifier_path(save_classifier, [survey, *files, *(output or ())])
    opened = api.open_survey(survey)
    outputs = Outputs(output or [], format, files, opened.plots is not None, continuing=opened)
    if "jpeg" in outputs.formats and not files:
        raise BadInput("A picture needs `image`.")

    if undo:
        opened = opened.map_results(lambda result: result.with_predictions(None))
    else:
        with create_progress_bar() as bar:
            task = bar.add_task("Naming species", total=None)
            result = api.classify(
                opened.result,
                files,
                classifier=classifier,
                device=device,
                progress=lambda done, total: bar.update(task, completed=done, total=total),
            )
        opened = replace(opened, results=[result])
    if files and any(FORMATS[name].shows_image for name in outputs.formats):
        opened = attach_previews(opened, files)

    if not format:
        tables.print_survey(opened)
    tables.print_warnings(opened)
    outputs.write(opened)
    if save_classifier:
        api.Classifier.from_result(opened.result).save(save_classifier)
        print_error(f"Wrote {save_classifier}", "dim")
    if not (output or format):
        print_error(f"The survey's file is unchanged. To keep these names, add -o {survey}", "yellow")


def _check_classifier_path(path: Path, other_paths: list[Path]) -> None:
    if path.suffix.lower() != ".json" or path.is_dir():
        raise BadInput("`save_classifier` must name a .json file.")
    if path.resolve() in map(Path.resolve, other_paths):
        raise BadInput(f"{path} is also an input or an output. Choose another name for `save_classifier`.")
