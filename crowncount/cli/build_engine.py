"""`crowncount build-engine`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from crowncount.cli.terminal import (
    MaxBatch,
    create_progress_bar,
    escape_control_characters,
    print_error,
    stderr_console,
    stdout_console,
)
from crowncount.errors import BadInput
from crowncount.files import write_atomically

if TYPE_CHECKING:
    from crowncount.engines.hardware import Gpu
    from crowncount.engines.model import Model
    from crowncount.engines.settings import EngineSettings


def build_engine(
    model: Annotated[Path | None, typer.Argument(help="An .onnx or .pt file. Default: the bundled model.")] = None,
    max_batch: MaxBatch = None,
    best_batch: Annotated[int | None, typer.Option(help="The batch to tune for. Default: the largest.")] = None,
    optimization_level: Annotated[
        int | None, typer.Option(help="0 builds fastest, 5 runs fastest. Default: 3.")
    ] = None,
    timing_cache: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A timing cache from the same GPU model; saves minutes."),
    ] = None,
    save_timing_cache: Annotated[Path | None, typer.Option(dir_okay=False, help="The timing cache to write.")] = None,
) -> None:
    """Compile a model into FP16 TensorRT engines for each GPU, check them, and cache them for `serve`."""
    from crowncount.conversion import ensure_onnx
    from crowncount.engines.gpu.cache import EngineCache
    from crowncount.engines.hardware import choose_gpus, list_devices
    from crowncount.engines.model import BUNDLED_MODEL, Model
    from crowncount.engines.settings import EngineSettings

    settings = EngineSettings.resolve(max_batch=max_batch, best_batch=best_batch, optimization_level=optimization_level)
    loaded = Model.load(ensure_onnx(model or BUNDLED_MODEL))
    for gpu in list_devices(choose_gpus(settings.device)):
        cache = EngineCache(settings, gpu)
        if timing_cache:
            cache.write_timing_cache(timing_cache.read_bytes())
        _build_for_gpu(loaded, gpu, settings)
    if save_timing_cache:
        if not cache.read_timing_cache():
            raise BadInput("There are no timings to save: a timing cache needs TensorRT on a GPU.")
        try:
            write_atomically(save_timing_cache, cache.read_timing_cache())
        except OSError as error:
            raise BadInput(f"Cannot write {save_timing_cache}: {error.strerror}.") from error


def _build_for_gpu(model: Model, gpu: Gpu | None, settings: EngineSettings) -> None:
    from crowncount.engines.devices import open_runtime
    from crowncount.engines.gpu.cache import EngineCache

    stderr_console.print(
        escape_control_characters(
            f"Building {model.name} for {gpu.name if gpu else 'RTX-class cards'}. It can take minutes."
        )
    )
    with create_progress_bar() as bar:
        task = bar.add_task("Preparing")

        def show_progress(phase: str, done: int, steps: int) -> None:
            bar.update(task, description=phase, completed=done, total=steps)

        progress = show_progress if stderr_console.is_terminal else None
        cache = EngineCache(settings, gpu, progress)
        was_cached = {wide: cache.has_engine(model, wide) for wide in {False, model.wide}}
        if gpu:  # the runtime builds with its own GPU current, and checks the result
            runtime = open_runtime(gpu, [model], settings, progress)
            runtime.close()
        engines = {wide: cache.get_engine(model, wide) for wide in sorted(was_cached)}
    for wide, engine in engines.items():
        details = [f"{len(engine.content) / 1e6:.1f} MB", "agrees with the FP32 reference" if gpu else "not run"]
        if wide:
            details.insert(0, "for wide tiles")
        stdout_console.print(
            escape_control_characters(
                f"{'Already built' if was_cached[wide] else 'Built'}: {engine.path} ({', '.join(details)})"
            ),
            soft_wrap=True,
        )
    if gpu:
        stdout_console.print(f"JPEGs are decoded by {runtime.jpeg_decoder}.")
    else:
        print_error("There is no GPU here, so it was compiled with TensorRT-RTX but not checked.", "yellow")
