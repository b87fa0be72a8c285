"""`crowncount serve`."""

from pathlib import Path
from typing import Annotated

import typer

from crowncount.cli.terminal import Device, MaxBatch

DataDir = Annotated[Path | None, typer.Option(help="The directory that holds all state.")]


def serve(
    host: Annotated[str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8000.")] = None,
    model: Annotated[
        list[Path] | None,
        typer.Option(
            envvar="CROWNCOUNT_MODEL", help="An .onnx or .pt file. Repeat it for more; the first is the default."
        ),
    ] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Let anyone who can connect detect, with no key.")] = False,
    device: Device = None,
    workers: Annotated[int | None, typer.Option(help="HTTP processes. Default: based on the core count.")] = None,
    max_batch: MaxBatch = None,
    data_dir: DataDir = None,
) -> None:
    """Serve detection and the console over HTTP. Every setting is also a CROWNCOUNT_* variable."""
    from crowncount.conversion import ensure_onnx
    from crowncount.engines.model import Model
    from crowncount.service.processes import supervisor
    from crowncount.service.settings import Settings

    settings = Settings.resolve(
        host=host,
        port=port,
        no_auth=no_auth or None,
        device=device,
        workers=workers,
        max_batch=max_batch,
        data_dir=data_dir,
    )
    supervisor.run_service(settings, [Model.load(ensure_onnx(path, settings.data_dir)) for path in model or ()])
