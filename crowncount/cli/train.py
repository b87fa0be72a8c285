"""`crowncount train`: trains a model on labelled images and exports it for serving."""

from pathlib import Path
from typing import Annotated, Any

import typer

from crowncount.cli import terminal
from crowncount.cli.dataset import GsdOption, RenameOption
from crowncount.errors import BadInput
from crowncount.training.architectures import ARCHITECTURE_NAMES, BUNDLED_ARCHITECTURE, Architecture
from crowncount.training.extra import require_train_extra


def _make_recipe_option(help: str) -> Any:
    return typer.Option(help=help, show_default="the recipe's")


def train(
    data: Annotated[Path, typer.Option(help="A data.yaml or a dataset directory, with train and val splits.")],
    out: Annotated[Path, typer.Option(help="The directory for model.onnx, checkpoints and progress.jsonl.")],
    arch: Annotated[str | None, typer.Option(help=f"{ARCHITECTURE_NAMES}.", show_default=BUNDLED_ARCHITECTURE)] = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            help="cmea-dpsa, oam, finetune, crowns, or a YAML file.", show_default="finetune; with --arch, its paper's"
        ),
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(help="A .pt file or a run's model.onnx to start from.", show_default="the bundled model"),
    ] = None,
    from_scratch: Annotated[bool, typer.Option("--from-scratch", help="Start from random weights.")] = False,
    without: Annotated[
        list[str] | None,
        typer.Option(help="A part to switch off: cmea, dpsa, mdf; odconv, asff, mpdiou, balance. Repeatable."),
    ] = None,
    epochs: Annotated[int | None, _make_recipe_option("Each draws as many crops as there are training images.")] = None,
    imgsz: Annotated[int | None, _make_recipe_option("The side of the model's input, a multiple of 32.")] = None,
    minutes: Annotated[
        float | None, _make_recipe_option("Finish training within this time, if the epochs take longer.")
    ] = None,
    batch: Annotated[int | None, _make_recipe_option("Crops in each step.")] = None,
    lr: Annotated[float | None, _make_recipe_option("The peak learning rate.")] = None,
    seed: Annotated[int | None, _make_recipe_option("For the new weights and the augmentation.")] = None,
    validations: Annotated[int | None, _make_recipe_option("Times to validate. The best epoch is kept.")] = None,
    gsd_m: GsdOption = None,
    rename: RenameOption = None,
    name: Annotated[str | None, typer.Option(help="The model's name.", show_default="that of --out")] = None,
    model_version: Annotated[str, typer.Option(help="The model's version.")] = "1",
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the last epoch saved in --out.")] = False,
) -> None:
    """Train a detector, offline, and write OUT/model.onnx."""
    architecture = Architecture.from_name(arch or BUNDLED_ARCHITECTURE, without or ())
    if weights and from_scratch:
        raise BadInput("Pass either `weights` or `from_scratch`, not both.")
    require_train_extra("Training")
    from crowncount.engines.model import BUNDLED_MODEL
    from crowncount.training.dataset import load
    from crowncount.training.dataset.species import merge_datasets
    from crowncount.training.fitting.run_directory import RunDirectory
    from crowncount.training.plan import TrainingPlan
    from crowncount.training.recipe import load_recipe

    overrides = {"epochs": epochs, "imgsz": imgsz, "batch": batch, "lr": lr, "seed": seed, "validations": validations}
    settings = load_recipe(
        recipe or (architecture.paper_recipe if arch else "finetune"), overrides | {"minutes": minutes}
    )
    dataset = merge_datasets([load(data)], rename or ()).with_default_gsd(gsd_m)
    if not weights and not from_scratch and architecture.fits_bundled_model:
        weights = BUNDLED_MODEL

    # Imported late, so that bad input is rejected before PyTorch loads.
    from crowncount.training.fitting.trainer import Trainer
    from crowncount.training.networks.checkpoints import load_checkpoint

    start = load_checkpoint(weights) if weights else None
    start_classes, start_gsd_m = (start.classes, start.gsd_m) if start else ([], None)
    plan = TrainingPlan.from_dataset(architecture, settings, dataset, start_classes, start_gsd_m)
    if not weights and not from_scratch:
        plan.warnings.append(f"The bundled weights do not fit {architecture.stock}, so it is trained from scratch.")

    trainer = Trainer(plan, RunDirectory(out, _print_event), name or out.resolve().name, model_version, device)
    trainer.run(weights, resume)


def _print_event(event: dict[str, Any]) -> None:
    scores = event.get("val") or {}
    match event["event"]:
        case "started":
            start = f"epoch {event['epoch']}" if event["epoch"] else event["weights"] or "scratch"
            typer.echo(f"Training {event['architecture']} on {event['device']}, from {start}.")
        case "warning":
            terminal.print_error(f"Warning: {event['message']}", style="yellow")
        case "epoch":
            losses = "  ".join(f"{name} {loss:.3f}" for name, loss in event["losses"].items())
            accuracy = f"  val mAP50 {100 * (scores['ap50'] or 0):.1f}" if scores else ""
            typer.echo(f"Epoch {event['epoch']}/{event['epochs']}  {event['seconds']:.0f} s  {losses}{accuracy}")
        case "stopped":
            typer.echo("Stopped. To continue, run the same command with --resume.", err=True)
        case "finished":
            typer.echo(f"Wrote {event['model']}: confidence {event['confidence']}, iou {event['iou']}. On val:")
            for species, species_scores in scores["species"].items():
                counts = f"counted {species_scores['counted']:.0f} of {species_scores['labelled']:.0f}"
                typer.echo(f"  {species}: AP50 {100 * (species_scores['ap50'] or 0):.1f}, {counts}")
            typer.echo("\n".join(event["speed"]))
