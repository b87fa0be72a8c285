"""The host's processor time for one tile, in child kind of process, on a GPU that does nothing."""

import json

import numpy as np
import onnx
import psutil

from crowncount.engines.cpu_network import openvino
from crowncount.engines.graph import canonical
from crowncount.engines.model import Model
from crowncount.engines.runtime import select_candidates
from loadtest import servers
from loadtest.benchmark.context import BenchmarkContext, create_client
from loadtest.benchmark.load import apply_load


def benchmark_host(bench: BenchmarkContext) -> None:
    scratch, log = bench.workload.temp_directory, bench.reports / "server.log"
    proto = onnx.load(bench.model)
    proto.metadata_props.add(key="wide", value="False")
    onnx.save(proto, model := scratch / "narrow.onnx")
    np.save(rows := scratch / "candidates.npy", _compute_typical_candidates(bench))
    env = {"IDLE_CANDIDATES": str(rows), "IDLE_BATCH_S": "0.04", "CROWNCOUNT_DATA_DIR": str(scratch / "idle")}
    env |= {"CROWNCOUNT_DEVICE": "gpu", "CROWNCOUNT_WORKERS": "2"}
    with (
        servers.run_crowncount(log, [model], env, "loadtest.benchmark.idle_device") as server,
        create_client(server.url) as http,
    ):
        children = [json.loads(line) for line in log.read_text().splitlines() if '"child"' in line]

        def read_totals() -> np.ndarray:
            """Return the CPU seconds of the engine and of the HTTP processes, then the tile and batch counts."""
            seconds = [
                sum(sum(psutil.Process(child["child"]).cpu_times()[:2]) for child in children if role in child["role"])
                for role in ("engine", "http")
            ]
            text = http.get("/metrics").text
            counts = [
                sum(servers.parse_metric_values(text, f"crowncount_batch_size_{part}")) for part in ("sum", "count")
            ]
            return np.array(seconds + counts)

        url, tiles = f"{server.url}/v1/detect", bench.workload.tiles
        apply_load(url, tiles, 100, 1)
        before = read_totals()
        load = apply_load(url, tiles, 100, bench.seconds)
        engine_s, http_s, count, batches = read_totals() - before
        trees = http.post("/v1/detect", content=tiles[0].read_bytes()).json()["count"]
    if load.failure_count:
        raise SystemExit("Requests failed: these figures do not count.")
    header = "Engine process (us)", "HTTP processes (us)", "Tiles", "Mean batch", "Trees a tile"
    row = engine_s / count * 1e6, http_s / count * 1e6, count, count / batches, trees
    bench.write_table("Processor time a tile, on a GPU that does nothing", header, [row])


def _compute_typical_candidates(bench: BenchmarkContext) -> np.ndarray:
    """Return the candidates of the tile that has the median number of them, among a sample of the workload."""
    model, core = Model.load(bench.model), openvino.Core()
    network = core.compile_model(core.read_model(canonical.canonicalize_model(model).SerializeToString()), "CPU")
    outputs = [network(pixels[None, ..., ::-1].copy())[0] for pixels in bench.workload.pixels[::7]]
    candidates = sorted((select_candidates(output, [model.confidence])[0] for output in outputs), key=len)
    return candidates[len(candidates) // 2]
