"""Run both Locust scenarios headless: `python -m loadtest.run --help`."""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from loadtest import images as synthetic
from loadtest import servers

SCENARIOS = ("Pausing", "Continuous")


def main(
    url: Annotated[str | None, typer.Option(help="A running service. Default: start one here.")] = None,
    images: Annotated[Path | None, typer.Option(exists=True, help="A directory of images. Default: synthetic.")] = None,
    frames: Annotated[bool, typer.Option(help="Draw 20 MP frames in place of 640 px tiles.")] = False,
    model: Annotated[Path | None, typer.Option(help="The model for the service that is started here.")] = None,
    query: Annotated[str, typer.Option(help="Options for /v1/detect, such as scale=1.")] = "",
    users: int = 100,
    seconds: Annotated[int, typer.Option(help="For each scenario.")] = 60,
    reports: Path = Path("reports"),
) -> None:
    reports.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if images is None:
            query = query or "scale=1"  # synthetic images have no ground resolution
            temp_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            images = (
                synthetic.generate_images(temp_directory, synthetic.FRAME_SIZE, 4)
                if frames
                else synthetic.generate_images(temp_directory, synthetic.TILE_SIZE, 32)
            )
        url = url or stack.enter_context(servers.run_crowncount(reports / "server.log", [model] if model else [])).url
        failed = []
        for scenario in SCENARIOS:
            report = reports / f"{scenario.lower()}.html"
            typer.echo(f"{scenario}: {users} users for {seconds} s. The report goes to {report}.")
            options = {
                "locustfile": Path(__file__).with_name("locustfile.py"),
                "host": url.rstrip("/"),
                "images": images,
                "query": query,
                "users": users,
                "spawn-rate": users,
                "run-time": seconds,
                "stop-timeout": 70,  # exceeds the client's timeout, so that a hung request counts as failed
                "html": report,
            }
            command = [sys.executable, "-m", "locust", "--headless", "--only-summary", scenario]
            if subprocess.run(command + [f"--{name}={value}" for name, value in options.items()]).returncode:
                failed.append(scenario)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    typer.run(main)
