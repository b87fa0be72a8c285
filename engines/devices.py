"""Opens the runtime for a device."""

from collections.abc import Sequence

from crowncount.engines.cpu import CpuRuntime
from crowncount.engines.gpu.builder import ProgressCallback, create_missing_library_error
from crowncount.engines.hardware import Gpu
from crowncount.engines.model import Model
from crowncount.engines.runtime import Runtime
from crowncount.engines.settings import EngineSettings


def open_runtime(
    gpu: Gpu | None, models: Sequence[Model], settings: EngineSettings, progress: ProgressCallback | None = None
) -> Runtime:
    """Open a runtime on `gpu`, or on the CPU if it is None, with `models` built and checked."""
    runtime: Runtime
    if gpu is None:
        runtime = CpuRuntime(settings.max_batch, settings.cpu_precision, settings.data_dir / "engines")
    else:
        from crowncount.engines.gpu.cache import EngineCache

        cache = EngineCache(settings, gpu, progress)
        try:
            from crowncount.engines.gpu.runtime import GpuRuntime

            runtime = GpuRuntime(gpu, cache, settings.gpu_lanes)
        except (ImportError, OSError) as error:
            raise create_missing_library_error("the GPU runtime", error) from error
    for model in models:
        runtime.load_model(model)
    return runtime
