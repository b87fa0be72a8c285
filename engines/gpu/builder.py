"""Compiles a graph into an FP16 engine with a dynamic batch, with TensorRT 8.6, 10 and 11, and TensorRT-RTX."""

import importlib
import importlib.util
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

from onnx import ModelProto

from crowncount.engines.graph import precision
from crowncount.engines.hardware import CPU_HINT
from crowncount.errors import EngineError

ProgressCallback = Callable[[str, int, int], None]  # a phase, its finished steps, and its total steps
Shape = tuple[int, int, int, int]  # of a batch of tiles: their number, height, width and channels
log = logging.getLogger("crowncount.engine")


@dataclass(frozen=True)
class BuildOptions:
    min_shape: Shape
    optimal_shape: Shape  # that the engine is tuned for
    max_shape: Shape
    optimization_level: int


def load_tensorrt(has_gpu: bool = True) -> ModuleType:
    """Import TensorRT, or else TensorRT-RTX. Only the latter can compile without a GPU."""
    names = ("tensorrt", "tensorrt_rtx") if has_gpu else ("tensorrt_rtx",)
    name = next((name for name in names if importlib.util.find_spec(name)), names[0])
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        if not has_gpu:
            raise EngineError(f"There is no GPU, and only tensorrt-rtx-cu13 builds without one: {error}.") from error
        raise create_missing_library_error("TensorRT", error) from error


def is_legacy_tensorrt(trt: ModuleType) -> bool:
    """Return whether `trt` is older than TensorRT 10, whose API TensorRT-RTX shares."""
    return trt.__name__ == "tensorrt" and int(trt.__version__.split(".")[0]) < 10


def create_missing_library_error(name: str, error: Exception) -> EngineError:
    remedy = "Install the gpu extra: pip install '.[gpu]'."
    return EngineError(f"An NVIDIA GPU is present, but {name} cannot load: {error}. {remedy} {CPU_HINT}")


@cache
def get_logger(trt: ModuleType) -> Any:
    """Return the one logger: TensorRT keeps the first that it receives for the life of the process."""
    return trt.Logger(trt.Logger.ERROR)


def build_engine(
    trt: ModuleType,
    prepared: ModelProto,
    half_tensors: set[str],
    options: BuildOptions,
    timing_cache_content: bytes,
    progress: ProgressCallback,
) -> tuple[bytes, bytes]:
    """Return the serialised engine and the updated timing cache. The tensors in `half_tensors` become FP16."""
    strongly_typed = not is_legacy_tensorrt(trt)
    flags = trt.NetworkDefinitionCreationFlag
    builder = trt.Builder(get_logger(trt))
    network = builder.create_network(1 << int(flags.STRONGLY_TYPED if strongly_typed else flags.EXPLICIT_BATCH))
    parser = trt.OnnxParser(network, get_logger(trt))
    typed_graph = precision.convert_to_mixed_precision(prepared, half_tensors) if strongly_typed else prepared
    if not parser.parse(typed_graph.SerializeToString()):
        raise EngineError(f"TensorRT {trt.__version__} cannot read the model: {parser.get_error(0)}")

    config = builder.create_builder_config()
    config.builder_optimization_level = options.optimization_level
    if strongly_typed:
        config.progress_monitor = monitor = _create_progress_monitor(trt, progress)  # noqa: F841 (TensorRT holds no reference)
    else:
        _pin_layers(trt, network, config, half_tensors)
        config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)  # several contexts for one engine

    profile = builder.create_optimization_profile()
    profile.set_shape(prepared.graph.input[0].name, options.min_shape, options.optimal_shape, options.max_shape)
    config.add_optimization_profile(profile)

    timing_cache = None
    if trt.__name__ == "tensorrt":  # TensorRT-RTX times nothing as it builds
        timing_cache = config.create_timing_cache(timing_cache_content)
        if timing_cache is None or not config.set_timing_cache(timing_cache, False):
            log.warning("The timing cache is damaged, or from another GPU or TensorRT version. Building without it.")
            timing_cache = config.create_timing_cache(b"")
            config.set_timing_cache(timing_cache, False)
    progress("Building", 0, 1)
    serialized_engine = builder.build_serialized_network(network, config)
    if serialized_engine is None:
        raise EngineError(f"TensorRT {trt.__version__} could not build the engine; its own messages above say why.")
    return bytes(serialized_engine), b"" if timing_cache is None else bytes(timing_cache.serialize())


def _pin_layers(trt: ModuleType, network: Any, config: Any, half_tensors: set[str]) -> None:
    """TensorRT 8 ignores a graph's types, so give each layer the type that it has in the mixed-precision graph."""
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    layer_types = ("CONVOLUTION", "ACTIVATION", "ELEMENTWISE", "POOLING", "SOFTMAX", "REDUCE", "MATRIX_MULTIPLY")
    arithmetic = {getattr(trt.LayerType, layer_type) for layer_type in layer_types}
    for layer in network:  # a prepared node is named after its output
        if layer.type in arithmetic and layer.get_output(0).dtype == trt.float32:
            layer.precision = trt.float16 if layer.name in half_tensors else trt.float32
            layer.set_output_type(0, layer.precision)


def _create_progress_monitor(trt: ModuleType, progress: ProgressCallback) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.steps[phase_name] = num_steps
            progress(phase_name, 0, num_steps)

        def step_complete(self, phase_name: str, step: int) -> bool:
            progress(phase_name, step + 1, self.steps.get(phase_name, step + 1))
            return True

        def phase_finish(self, phase_name: str) -> None:
            self.steps.pop(phase_name, None)

    return Monitor()
