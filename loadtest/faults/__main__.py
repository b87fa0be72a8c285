"""Runs the fault trials, and prints a table of their results."""

import os
import resource
import tempfile
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from loadtest import images
from loadtest.faults.scenarios import SCENARIOS
from loadtest.faults.trial import measure_baseline, run_trial


def main(
    faults: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(SCENARIOS)}. Default: all.")] = None,
    reports: Annotated[Path, typer.Option(help="The servers' logs go under it.")] = Path("reports"),
) -> None:
    """Start the service on the CPU, inject faults under load, and check every response and stored job."""
    if unknown := set(faults or ()) - set(SCENARIOS):
        raise typer.BadParameter(f"There is no fault '{unknown.pop()}'. They are {', '.join(SCENARIOS)}.")
    scenarios = {name: SCENARIOS[name] for name in faults or SCENARIOS}
    if os.geteuid() and any(scenario.postgres or scenario.disk_mb for scenario in scenarios.values()):
        raise typer.BadParameter("Mounting a disk and starting PostgreSQL need root.")
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    with tempfile.TemporaryDirectory() as temp_directory:
        tiles, (frame,) = (
            [
                file.read_bytes()
                for file in sorted(images.generate_images(Path(temp_directory, str(count)), size, count).iterdir())
            ]
            for size, count in ((images.TILE_SIZE, 16), (images.FRAME_SIZE, 1))
        )
    baseline = uvloop.run(measure_baseline(tiles, frame, reports / "faults/baseline"))
    typer.echo(f"One replica uses {baseline.idle_mb:.0f} MB idle, and serves {baseline.capacity:.0f} tiles a second.\n")
    notes, failures = [], []
    for index, (name, scenario) in enumerate(scenarios.items()):
        result = uvloop.run(run_trial(scenario, baseline, reports / "faults" / name))
        if not index:
            typer.echo(f"| Fault | {' | '.join(result.cells)} |\n|{'---|' * (len(result.cells) + 1)}")
        typer.echo(f"| `{name}` | {' | '.join(map(str, result.cells.values()))} |")
        notes += [f"In `{name}`, {note}." for note in result.notes]
        failures += [f"{name}: {failure}." for failure in result.failures]
    for note in notes:
        typer.echo(f"\n{note}")
    if failures:
        raise SystemExit("\n".join(["FAILED", *failures]))
    typer.echo("\nPASSED")


if __name__ == "__main__":
    typer.run(main)
