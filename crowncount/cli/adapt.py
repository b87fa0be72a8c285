"""`crowncount adapt`: fine-tunes a model on a checked survey."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from crowncount.cli import terminal
from crowncount.errors import BadInput, CrowncountError

if TYPE_CHECKING:
    from crowncount.cli.outputs import Outputs
    from crowncount.survey.inventory.result import Result
    from crowncount.training.adapting import Adaptation


def adapt(
    survey: Annotated[
        Path, typer.Argument(metavar="SURVEY.gpkg", help="With its trees corrected and patches checked.")
    ],
    image: Annotated[
        list[Path],
        typer.Option(help="The image that was surveyed, or the files or directories that were surveyed as one."),
    ],
    output: Annotated[
        list[Path],
        typer.Option("--output", "-o", help="The .onnx model to write. Repeat it for the new survey, as in detect."),
    ],
    model: Annotated[
        Path | None, typer.Option(help="The model that made the survey.", show_default="the bundled one")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The new model's name.", show_default="its file's")] = None,
    checks: Annotated[int | None, typer.Option(min=1, help="Draw this many fresh patches in the new survey.")] = None,
    heights: Annotated[Path | None, typer.Option(help="The canopy height model, if the survey had one.")] = None,
    again: Annotated[bool, typer.Option("--survey/--no-survey", help="Survey the image with the new model.")] = True,
    device: Annotated[str, typer.Option(help="Where to train: auto, cpu, cuda or cuda:N.")] = "auto",
    minutes: Annotated[float, typer.Option(help="The time limit for training.")] = 10,
    progress: Annotated[Path | None, typer.Option(help="A file to append progress to, as JSON lines.")] = None,
) -> None:
    """Tune the survey's model on the patches that you checked, and survey again with your corrections kept."""
    from crowncount.cli.dataset import check_report_path
    from crowncount.cli.outputs import Outputs, find_images
    from crowncount.survey.export.reopening import open_survey
    from crowncount.training import adapting
    from crowncount.training.extra import require_train_extra

    require_train_extra("Adapting")
    model_paths = [path for path in output if path.suffix.lower() == ".onnx"]
    survey_paths = [path for path in output if path not in model_paths]
    if len(model_paths) != 1:
        raise BadInput("Name one .onnx file in `output`, for the adapted model.")
    check_report_path(model_paths[0], ".onnx")
    if model and model.resolve() == model_paths[0].resolve():
        raise BadInput(f"{model} is the model to start from. Choose another name.")
    if not again and (survey_paths or checks):
        raise BadInput("With `no_survey` there is no new survey to write, or to draw patches in.")
    if checks and not any(path.suffix.lower() == ".gpkg" for path in survey_paths):
        raise BadInput("`checks` needs -o NAME.gpkg, to hold the patches.")
    loaded = open_survey(survey)
    if loaded.is_set:
        raise BadInput(f"{survey.name} is of a set of images. Adapting needs the checked survey of one image or site.")
    if again and loaded.result.options.get("heights") and not heights:
        raise BadInput("The survey used a canopy height model. Set `heights`, to survey again with it.")
    files = find_images(image)
    outputs = Outputs(survey_paths, None, [survey, *files], loaded.plots is not None)

    def write_event(event: str, **fields: Any) -> None:
        if progress:
            with progress.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"event": event, **fields}) + "\n")

    with terminal.create_progress_bar() as bar:
        task = bar.add_task("Reading the patches", total=100)

        def update_progress(stage: str, fraction: float) -> None:
            if int(100 * fraction) != bar.tasks[0].completed or stage != bar.tasks[0].description:
                write_event("progress", stage=stage, done=round(fraction, 2))
                bar.update(task, description=stage, completed=int(100 * fraction))

        source = files if len(files) > 1 else files[0]
        options: dict[str, Any] = {"model": model, "name": name, "device": device, "minutes": minutes}
        outcome = adapting.adapt(loaded.result, source, model_paths[0], **options, progress=update_progress)
    summary = {name: getattr(outcome, name) for name in ("improved", "cut_short", "message", "options")}
    write_event("finished", **summary, held_out=_summarise_held_out(outcome))
    if outcome.model is None and again:
        raise CrowncountError(outcome.message)
    typer.echo(outcome.message)
    if outcome.model is None:
        return
    if not outcome.improved:
        terminal.print_error(f"{outcome.model} is a copy of the survey's model, and no new survey was made.", "yellow")
        return
    terminal.print_error(f"Wrote {outcome.model}", "dim")
    if (scale := outcome.options.get("scale", 1)) != 1:
        terminal.print_error(f"The image has no resolution: use the model with --scale {scale}.", "yellow")
    if again:
        _repeat_survey(loaded.result, outcome, files, heights, checks, outputs)


def _summarise_held_out(outcome: Adaptation) -> dict[str, Any]:
    return {
        "patches": outcome.patches,
        "trees": outcome.trees,
        "before": outcome.before.corrections,
        "after": outcome.after.corrections,
        "crown_width_ratio": outcome.after.width_ratio,
        "counts": {"checked": outcome.species_counts, "before": outcome.before.counts, "after": outcome.after.counts},
    }


def _repeat_survey(
    previous: Result, outcome: Adaptation, files: list[Path], heights: Path | None, checks: int | None, outputs: Outputs
) -> None:
    from crowncount.api import Detector
    from crowncount.cli import tables
    from crowncount.survey.inventory.survey import Survey
    from crowncount.survey.inventory.transfer import transfer_review

    with terminal.stderr_console.status("Surveying again"), Detector(outcome.model) as detector:
        # The plots are transferred with the review.
        options: dict[str, Any] = outcome.options | {"heights": heights, "formats": outputs.formats - {"plots_csv"}}
        result = detector.detect_as_one(files, **options) if len(files) > 1 else detector.detect(files[0], **options)
    new = transfer_review(previous, result)
    survey = Survey.from_results(new.with_patches(checks) if checks else new)
    tables.print_survey(survey)
    tables.print_warnings(survey)
    outputs.write(survey)
