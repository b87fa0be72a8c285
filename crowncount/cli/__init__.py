"""The `crowncount` command. Each subcommand imports what it needs only when it runs."""

import sys
from collections.abc import Sequence

import typer

from crowncount.cli import dataset
from crowncount.cli.adapt import adapt
from crowncount.cli.administrator import administrator
from crowncount.cli.build_engine import build_engine
from crowncount.cli.calibrate import calibrate
from crowncount.cli.classify import classify
from crowncount.cli.compare import compare
from crowncount.cli.detect import detect
from crowncount.cli.evaluate import evaluate
from crowncount.cli.migrate import migrate
from crowncount.cli.recount import recount
from crowncount.cli.serve import serve
from crowncount.cli.terminal import command_flags, print_error
from crowncount.cli.train import train
from crowncount.cli.worker import worker
from crowncount.errors import BadInput, CrowncountError

app = typer.Typer(
    help="Finds, names and counts tree crowns in drone imagery.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    serve,
    detect,
    recount,
    compare,
    classify,
    adapt,
    build_engine,
    calibrate,
    train,
    evaluate,
    worker,
    migrate,
    administrator,
):
    app.command()(command)
app.add_typer(dataset.app, name="dataset")


def main(arguments: Sequence[str] | None = None) -> None:
    root = command = typer.main.get_command(app)
    for word in (sys.argv[1:] if arguments is None else arguments)[:2]:
        command = getattr(command, "commands", {}).get(word, command)
    command_flags.clear()
    command_flags.update(flag for parameter in command.params for flag in parameter.opts)
    try:
        root(arguments, prog_name="crowncount")
    except CrowncountError as error:
        print_error(f"Error: {error}")
        sys.exit(2 if isinstance(error, BadInput) else 1)
