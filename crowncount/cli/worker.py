"""`crowncount worker`."""

from typing import Annotated, Literal

import typer

from crowncount.cli.serve import DataDir
from crowncount.cli.terminal import Device


def worker(
    work: Annotated[
        Literal["all", "jobs", "training"] | None, typer.Option(help="What to take from the queue. Default: all.")
    ] = None,
    port: Annotated[int | None, typer.Option(help="Serve /metrics on this port. Default: no port.")] = None,
    device: Device = None,
    data_dir: DataDir = None,
) -> None:
    """Run survey jobs and training for a service that shares this database and these files."""
    from crowncount.errors import BadInput
    from crowncount.service.processes import supervisor
    from crowncount.service.settings import Settings
    from crowncount.training.extra import require_train_extra

    settings = Settings.resolve(work=work, worker_metrics_port=port, device=device, data_dir=data_dir)
    if settings.work == "none":
        raise BadInput("CROWNCOUNT_WORK=none leaves a worker nothing to do. Pass --work jobs, training or all.")
    if settings.work == "training":
        require_train_extra("A training worker")
    # Nothing is served here, so training may use the same device.
    default_device = {"auto": "auto", "gpu": "cuda", "cpu": "cpu"}[settings.device]
    supervisor.run_worker(settings.model_copy(update={"train_device": settings.train_device or default_device}))
