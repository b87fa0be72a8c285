"""The configurations of competing servers (peers) to benchmark on this machine."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import onnx
import yaml

from crowncount.engines.cpu_network import openvino
from crowncount.engines.graph.calibration import Calibration
from crowncount.engines.hardware import count_usable_cores
from loadtest import servers
from loadtest.benchmark.context import BenchmarkContext, run_timed


class Peer(NamedTuple):
    name: str
    weights: Path
    workers: int
    batch: int | None = None  # if set, the server is LitServe, which takes multipart; otherwise FastAPI
    quantised: bool = False

    @property
    def label(self) -> str:
        label = f"{self.name}, 1 worker" if self.workers == 1 else f"{self.name}, {self.workers} workers"
        return f"{label}, batch {self.batch}" if self.batch else label

    @property
    def tile_path(self) -> str:
        return "/predict" if self.batch else "/tile"

    def run_server(self, context: BenchmarkContext) -> AbstractContextManager[servers.RunningServer]:
        if self.quantised:  # calibrated on the benchmark's own tiles, which favours the peer
            files = [self.weights / "weights.xml", *context.workload.tiles]
            command = [str(context.peer_python), "-m", "loadtest.peers.quantise", *map(str, files)]
            run_timed(command, build_environment(context, self.weights, count_usable_cores()))
        port = servers.find_free_port()
        if self.batch:
            arguments, readiness_path = f"loadtest.peers.batched {port} {self.workers} {self.batch}", "/health"
        else:
            arguments = f"uvicorn loadtest.peers.plain:app --port {port} --workers {self.workers} --no-access-log"
            arguments, readiness_path = f"{arguments} --timeout-worker-healthcheck 120", "/openapi.json"
        command = [str(context.peer_python), "-m", *arguments.split()]
        threads = max(count_usable_cores() // self.workers, 1)
        return servers.run_server(
            command,
            port,
            readiness_path,
            build_environment(context, self.weights, threads),
            context.reports / "peer.log",
        )


def build_environment(context: BenchmarkContext, weights: Path, threads: int) -> dict[str, str]:
    return {
        "WEIGHTS": str(weights),
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "OMP_NUM_THREADS": str(1 if context.on_gpu else threads),
        "OPENCV_IO_MAX_IMAGE_PIXELS": str(1 << 40),
        "YOLO_OFFLINE": "1",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(context.workload.temp_directory),
    }


def list_peers(context: BenchmarkContext) -> list[Peer]:
    """List the peers. Those on PyTorch need a .pt file, and INT8 is included only for a calibrated model."""
    cores, peers = count_usable_cores(), []
    plain, batched = "FastAPI + Ultralytics", "LitServe + Ultralytics"
    if context.weights.suffix == ".pt" and context.on_gpu:
        peers += [Peer(plain, context.weights, workers) for workers in sorted({max(cores // 2, 1), max(cores - 2, 1)})]
        peers += [Peer(batched, context.weights, max(cores * 5 // 8, 1), batch) for batch in (10, 16)]
    elif context.weights.suffix == ".pt":
        peers += [Peer(plain, context.weights, cores), Peer(batched, context.weights, cores, 2)]
    if not context.on_gpu:
        peers.append(Peer(f"{plain} on OpenVINO", _export_openvino(context, "float"), cores))
        if Calibration.read(onnx.load(context.model)).ranges:
            peers.append(Peer(f"{plain} on OpenVINO in INT8", _export_openvino(context, "int8"), cores, quantised=True))
    return [peer for peer in peers if context.peer_filter.lower() in peer.name.lower()]


def _export_openvino(context: BenchmarkContext, name: str) -> Path:
    """Write the model in the directory layout of Ultralytics' OpenVINO export."""
    directory = context.workload.temp_directory / f"{name}_openvino_model"
    network = openvino.Core().read_model(context.model)
    network.reshape([1, 3, 640, 640])
    openvino.save_model(network, directory / "weights.xml")
    entries = {entry.key: entry.value for entry in onnx.load(context.model).metadata_props}
    (directory / "metadata.yaml").write_text(
        yaml.safe_dump({key: entries[key] for key in ("names", "imgsz", "task", "stride")})
    )
    return directory
