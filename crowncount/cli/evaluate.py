"""`crowncount evaluate`: measures how well a model detects, classifies and counts labelled crowns."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from crowncount.cli import terminal
from crowncount.cli.dataset import GsdOption, RenameOption, check_report_path, print_tables


def evaluate(
    model: Annotated[list[Path], typer.Option(help="An .onnx or .pt model. Repeat it for a set of seeds.")],
    data: Annotated[
        list[Path], typer.Option(help="A data.yaml, a COCO file, or a directory of labels. Repeat it for sites.")
    ],
    site: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN=SITE", help="Score these images as a site, as in 'B03_*=north'. Repeatable."),
    ] = None,
    split: Annotated[str | None, typer.Option(help="train, val or test.", show_default="test, or unsplit data")] = None,
    against: Annotated[
        list[Path] | None, typer.Option(help="A model to compare with. Repeat it for a set of seeds.")
    ] = None,
    out: Annotated[
        list[Path] | None, typer.Option("--out", "-o", help="Write a report: .html or .json. Repeat it for both.")
    ] = None,
    resize: Annotated[
        Literal["auto", "letterbox", "ground"],
        typer.Option(help="Scale each image as the service would, to fit the model's input, or by ground resolution."),
    ] = "auto",
    gsd_m: GsdOption = None,
    confidence: Annotated[
        float | None, typer.Option(help="The minimum confidence.", show_default="the model's")
    ] = None,
    iou: Annotated[float | None, typer.Option(help="Overlap for suppression.", show_default="the model's")] = None,
    rename: RenameOption = None,
    any_species: Annotated[
        bool, typer.Option("--any-species", help="Score crowns alone, whatever their name.")
    ] = False,
    dense_from: Annotated[
        int | None, typer.Option(min=1, help="Crowns that make an image dense.", show_default="above the median")
    ] = None,
    draws: Annotated[int, typer.Option(min=0, max=100_000, help="Bootstrap draws.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="The bootstrap's seed.")] = 0,
) -> None:
    """Score a model on labelled images, through the code that serves it."""
    from crowncount.files import write_atomically
    from crowncount.training import evaluation
    from crowncount.training.dataset import load
    from crowncount.training.evaluation.evaluating import get_shortest_names
    from crowncount.training.evaluation.tables import build_tables

    for path in out or ():
        check_report_path(path, ".html", ".json")
    names = get_shortest_names([path.absolute() for path in data])
    datasets = {name: load(path).with_default_gsd(gsd_m) for name, path in zip(names, data, strict=True)}
    title = ", ".join(f"{name} (split {split or dataset.held_out})" for name, dataset in datasets.items())
    with terminal.stderr_console.status("Detecting and scoring"):
        result = evaluation.evaluate(
            model,
            datasets if len(datasets) > 1 else datasets[names[0]],
            split,
            against=against or (),
            site=site or (),
            rename=rename or (),
            resize=resize,
            confidence=confidence,
            iou=iou,
            any_species=any_species,
            dense_from=dense_from,
            draws=draws,
            seed=seed,
        )
    print_tables(build_tables(result), result.warnings)
    for path in out or ():
        if path.suffix.lower() == ".html":
            write_atomically(path, evaluation.html_report(result, f"Evaluation on {title}"))
        else:
            write_atomically(path, evaluation.json_report(result))
    if not out:
        typer.echo("Add -o report.html for the confusion matrix and the curves.", err=True)
