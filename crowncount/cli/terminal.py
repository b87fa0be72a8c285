"""Options shared by the commands, and console output that never interprets a user's text as markup."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

stdout_console = Console(markup=False, emoji=False, highlight=False)
stderr_console = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)
command_flags: set[str] = set()  # the flags of the running command

Device = Annotated[
    Literal["auto", "gpu", "cpu"] | None, typer.Option(help="Where to run. Default: every visible GPU, else the CPU.")
]
MaxBatch = Annotated[int | None, typer.Option(help="The most tiles in a batch. Default: 32 on a GPU, 4 on the CPU.")]
Output = Annotated[
    list[Path] | None,
    typer.Option(
        "--output",
        "-o",
        help="A .gpkg, .html, .kmz, .kml, .geojson, .parquet, .fgb, .json, .csv, .plots.csv or .jpg. May repeat.",
    ),
]
Format = Annotated[
    str | None, typer.Option(help="Print this format, such as json or plots_csv, in place of the table.")
]
PlotsFile = Annotated[Path | None, typer.Option(help="Stands or blocks: GeoJSON, GeoPackage, Shapefile or KML.")]
_REPORT_PANEL = "Report (a .gpkg remembers these)"
Title = Annotated[str | None, typer.Option(help="Default: the image's name.", rich_help_panel=_REPORT_PANEL)]
Client = Annotated[str | None, typer.Option(help="Who the report is for.", rich_help_panel=_REPORT_PANEL)]
Author = Annotated[str | None, typer.Option(help="Who prepared it.", rich_help_panel=_REPORT_PANEL)]
SurveyDate = Annotated[
    str | None, typer.Option(metavar="YYYY-MM-DD", help="The day of the flight.", rich_help_panel=_REPORT_PANEL)
]
Logo = Annotated[Path | None, typer.Option(help="A PNG, JPEG, WebP, GIF or SVG file.", rich_help_panel=_REPORT_PANEL)]


def escape_control_characters(text: object) -> str:
    """Replace control characters, so that a file name cannot inject terminal escape sequences."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", str(text))


def substitute_flags(message: str) -> str:
    """Replace each option name in backticks, such as `gsd_m`, with its flag if the running command has one."""

    def to_flag(name: re.Match[str]) -> str:
        flag = "--" + name[1].replace("_", "-")
        return flag if flag in command_flags else name[0]

    return re.sub(r"`(\w+)`", to_flag, message)


def print_error(message: str, style: str = "red") -> None:
    stderr_console.print(escape_control_characters(substitute_flags(message)), style=style)


def create_progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    return Progress(*columns, console=stderr_console, transient=True, disable=not stderr_console.is_terminal)
