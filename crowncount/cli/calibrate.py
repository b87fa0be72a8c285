"""`crowncount calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from crowncount.cli.terminal import escape_control_characters, stderr_console, stdout_console
from crowncount.errors import BadInput


def calibrate(
    model: Annotated[Path, typer.Argument(help="An .onnx or .pt file.")],
    images: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A directory of representative images.")],
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The .onnx file to write.")],
    gsd_m: Annotated[float | None, typer.Option(help="Metres of ground per pixel, if the images lack it.")] = None,
    scale: Annotated[float | None, typer.Option(help="Model pixels per image pixel, instead of the default.")] = None,
) -> None:
    """Enable INT8 on the CPU and wide tiles for a model, if they preserve its detections on your images."""
    from crowncount.conversion import ensure_onnx
    from crowncount.survey import calibration
    from crowncount.survey.imagery.opening import SUFFIXES
    from crowncount.survey.options import Options

    if output.suffix.lower() != ".onnx":
        raise BadInput(f"The output must be an .onnx file, not {output.name}.")
    options = Options.parse({"gsd_m": gsd_m, "scale": scale})
    files = [file for file in images.rglob("[!.]*") if file.suffix.lower() in SUFFIXES and file.is_file()]
    if not files:
        raise BadInput(f"{images} contains no images.")
    source = ensure_onnx(model)
    try:
        with stderr_console.status("Calibrating"):
            report = calibration.calibrate_model(source, files, output, options)
    except OSError as error:
        raise BadInput(f"Cannot write {output}: {error.strerror}.") from error
    for line in (*report.format_lines(), f"Wrote {output}."):
        stdout_console.print(escape_control_characters(line), soft_wrap=True)
