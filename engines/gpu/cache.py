"""Built engines and timing caches on disk, under the data directory."""

import hashlib
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from onnx import ModelProto

from crowncount.engines.gpu import builder
from crowncount.engines.graph import canonical, precision, widening
from crowncount.engines.hardware import Gpu
from crowncount.engines.model import Model
from crowncount.engines.runtime import STANDARD_TILE_PIXELS
from crowncount.engines.settings import EngineSettings
from crowncount.errors import BadInput, EngineError
from crowncount.files import write_atomically

log = logging.getLogger("crowncount.engine")
_DEFAULT_MAX_BATCH = 32
_TYPICAL_WIDE_TILE_PX = 1472  # the side of the tiles of a 20 MP frame
_LOG_INTERVAL_S = 10


@dataclass(frozen=True)
class BuiltEngine:
    content: bytes
    path: Path
    options: builder.BuildOptions
    cached: bool


class EngineCache:
    """A model has an engine for tiles of its own size, and another for wide tiles if it takes them."""

    def __init__(
        self, settings: EngineSettings, gpu: Gpu | None, progress: builder.ProgressCallback | None = None
    ) -> None:
        self.trt = builder.load_tensorrt(has_gpu=gpu is not None)
        self.max_batch_size = settings.max_batch or _DEFAULT_MAX_BATCH
        self._optimal_batch_size = settings.best_batch or self.max_batch_size
        if self._optimal_batch_size > self.max_batch_size:
            raise BadInput(f"`best_batch` cannot be over `max_batch`, which is {self.max_batch_size}.")
        self._level = settings.optimization_level
        self._directory = settings.data_dir / "engines"
        self._platform = f"{self.trt.__name__} {self.trt.__version__} on {(gpu.name, gpu.capability) if gpu else 'RTX'}"
        self._timing_cache_path = self._directory / f"{_compute_digest(self._platform.encode()).hex()[:20]}.timings"
        self._progress = progress or self._log_progress
        self._logged_at = 0.0

    def get_engine(self, model: Model, wide: bool = False, rebuild: bool = False) -> BuiltEngine:
        """Return the engine for `model`, building it unless an intact one is cached."""
        graph, options = self._prepare_graph(model, wide)
        return self.get_graph_engine(model.name, graph, precision.find_network_tensors(graph.graph), options, rebuild)

    def get_graph_engine(
        self, name: str, graph: ModelProto, half_tensors: set[str], options: builder.BuildOptions, rebuild: bool = False
    ) -> BuiltEngine:
        """Return the engine for any graph. The cache key covers the GPU, TensorRT's version, `graph` and `options`."""
        path = self._get_engine_path(graph, options)
        with self._open_directory(), FileLock(path.with_suffix(".lock")):  # identical GPUs wait for one build
            if not rebuild and (content := _read_checked(path)):
                return BuiltEngine(content, path, options, cached=True)
            log.info("Building an engine for %s with %s. This can take minutes, once.", name, self._platform)
            timings = b"" if rebuild else self.read_timing_cache()
            content, timings = builder.build_engine(self.trt, graph, half_tensors, options, timings, self._progress)
            _write_checked(path, content)
            if timings:
                self.write_timing_cache(timings)
        return BuiltEngine(content, path, options, cached=False)

    def has_engine(self, model: Model, wide: bool = False) -> bool:
        return bool(_read_checked(self._get_engine_path(*self._prepare_graph(model, wide))))

    def read_timing_cache(self) -> bytes:
        """Return the timing cache of this kind of GPU, as TensorRT writes it. It is empty before the first build."""
        return _read_checked(self._timing_cache_path)

    def write_timing_cache(self, timing_cache: bytes) -> None:
        """Store the timing cache that later builds start from."""
        with self._open_directory():
            _write_checked(self._timing_cache_path, timing_cache)

    def _prepare_graph(self, model: Model, wide: bool) -> tuple[ModelProto, builder.BuildOptions]:
        graph, tile_shape = canonical.canonicalize_model(model), (model.height, model.width, 3)
        options = builder.BuildOptions(
            (1, *tile_shape), (self._optimal_batch_size, *tile_shape), (self.max_batch_size, *tile_shape), self._level
        )
        if wide:
            graph = widening.make_size_dynamic(graph, *model.size)
            load = math.ceil(_TYPICAL_WIDE_TILE_PX**2 / STANDARD_TILE_PIXELS)
            options = builder.BuildOptions(
                min_shape=(1, widening.STRIDE, widening.STRIDE, 3),
                optimal_shape=(
                    max(self._optimal_batch_size // load, 1),
                    _TYPICAL_WIDE_TILE_PX,
                    _TYPICAL_WIDE_TILE_PX,
                    3,
                ),
                max_shape=(max(self.max_batch_size // load, 1), widening.MAX_TILE_PX, widening.MAX_TILE_PX, 3),
                optimization_level=max(self._level - 2, 0),  # it runs many sizes, and fine tuning would fit only one
            )
        return graph, options

    def _get_engine_path(self, graph: ModelProto, options: builder.BuildOptions) -> Path:
        key = _compute_digest(f"{self._platform} {options}".encode(), graph.SerializeToString()).hex()
        return self._directory / f"{key[:32]}.engine"

    @contextmanager
    def _open_directory(self) -> Iterator[None]:
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise EngineError(
                f"Cannot store engines in {self._directory}: {error}. Set CROWNCOUNT_DATA_DIR."
            ) from error

    def _log_progress(self, phase: str, done: int, steps: int) -> None:
        if time.monotonic() - self._logged_at > _LOG_INTERVAL_S:
            self._logged_at = time.monotonic()
            log.info("%s: step %d of %d", phase, done, steps)


def _compute_digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


def _write_checked(path: Path, content: bytes) -> None:
    """Write `content` with a checksum that covers the file name too, to detect an engine copied over another."""
    write_atomically(path, _compute_digest(path.name.encode(), content) + content)


def _read_checked(path: Path) -> bytes:
    stored = path.read_bytes() if path.exists() else b""
    checksum, content = stored[:32], stored[32:]
    if stored and checksum != _compute_digest(path.name.encode(), content):
        log.warning("%s is damaged, or was written under another name. It will be rebuilt.", path)
        return b""
    return content
