"""Runs the backbone: as an FP16 TensorRT engine on a GPU, and otherwise on OpenVINO in FP32."""

import threading
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from onnx import ModelProto

from crowncount.engines.backbone.graph import CROP_PX, build_graph
from crowncount.engines.backbone.weights import load_weights
from crowncount.engines.cpu_network import openvino
from crowncount.engines.gpu.builder import create_missing_library_error
from crowncount.engines.hardware import Gpu, choose_gpus, count_usable_cores
from crowncount.engines.settings import EngineSettings
from crowncount.errors import EngineError

_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 16, 64


class _Runner(Protocol):
    def run(self, batch: np.ndarray) -> np.ndarray: ...

    def close(self) -> None: ...


class Backbone:
    """The loaded network. Threads may share it, and take turns."""

    def __init__(self, settings: EngineSettings) -> None:
        gpus = choose_gpus(settings.device)
        self.batch_size = _GPU_BATCH_SIZE if gpus else _CPU_BATCH_SIZE
        graph = build_graph(load_weights(settings), self.batch_size)
        self._runner = _open_gpu_runner(graph, gpus[0], settings) if gpus else _CpuRunner(graph)
        self._lock = threading.Lock()

    def embed_crops(self, crops: Sequence[np.ndarray]) -> np.ndarray:
        """Return one embedding for each of up to `batch_size` RGB crops of `CROP_PX` pixels a side."""
        batch = np.zeros((self.batch_size, CROP_PX, CROP_PX, 3), np.uint8)
        batch[: len(crops)] = crops
        with self._lock:
            embeddings = self._runner.run(batch)[: len(crops)].copy()
        if not np.isfinite(embeddings).all():
            raise EngineError("The backbone returned embeddings that are not finite. Set `device` to cpu.")
        return embeddings

    def close(self) -> None:
        with self._lock:
            self._runner.close()


def _open_gpu_runner(graph: ModelProto, gpu: Gpu, settings: EngineSettings) -> _Runner:
    try:
        from crowncount.engines.gpu.graph_runner import GraphRunner
    except (ImportError, OSError) as error:
        raise create_missing_library_error("the GPU runtime", error) from error
    return GraphRunner(graph, gpu, settings)


class _CpuRunner:
    def __init__(self, graph: ModelProto) -> None:
        options = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": count_usable_cores(),
            "ENABLE_CPU_PINNING": False,
        }
        core = openvino.Core()
        self._network = core.compile_model(core.read_model(graph.SerializeToString()), "CPU", options)

    def run(self, batch: np.ndarray) -> np.ndarray:
        return self._network(batch)[0]

    def close(self) -> None:
        self._network.release_memory()
