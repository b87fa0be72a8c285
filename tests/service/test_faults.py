"""Load and faults, on real server processes that run the GPU runtime on a simulated device."""

import errno
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from tests.support.images import encode_image
from tests.support.models import draw_markers, get_marker_boxes, make_lattice, write_marker_model
from tests.support.server import Server, wait_until

TILES = [encode_image(draw_markers((640, 640), make_lattice(count)), "JPEG") for count in range(24)]


@pytest.fixture(scope="module")
def gpu(simulate_gpu):
    return simulate_gpu()


@pytest.fixture(scope="module")
def server(tmp_path_factory, markers, gpu):
    env = gpu.env | {"CROWNCOUNT_DEADLINE_S": 100}
    with Server(tmp_path_factory.mktemp("server"), "--model", markers, "--workers", 3, env=env) as running:
        yield running


@pytest.fixture
def pool():
    with ThreadPoolExecutor(64) as threads:
        yield threads


@contextmanager
def inject_fault(gpu, name):
    (gpu.faults / name).touch()
    try:
        yield
    finally:
        (gpu.faults / name).unlink(missing_ok=True)


def enqueue_requests(server, pool, bodies):
    """Send these while the device is held, and wait until the engine has them all."""
    before = server.read_metric("crowncount_queue_depth")
    futures = [pool.submit(server.detect, body) for body in bodies]
    wait_until(lambda: server.read_metric("crowncount_queue_depth") == before + len(bodies))
    return futures


def list_boxes(response):
    return sorted(tree["box"] for tree in response.json()["trees"])


def test_images_in_one_batch_get_the_results_that_they_get_alone(server, gpu, pool):
    batches = server.read_metric("crowncount_batch_size_count")
    with inject_fault(gpu, "hold"):
        futures = enqueue_requests(server, pool, TILES)
    responses = [future.result() for future in futures]
    assert server.read_metric("crowncount_batch_size_count") - batches <= len(TILES) / 2
    assert [list_boxes(response) for response in responses] == [
        get_marker_boxes(make_lattice(count)) for count in range(len(TILES))
    ]
    assert [response.json() for response in responses] == [server.detect(tile).json() for tile in TILES]
    assert responses[0].json()["model"]["backend"] == "tensorrt"
    assert not any("without CUDA graphs" in entry["message"] for entry in server.read_log_entries())


def test_a_truncated_jpeg_among_good_ones_fails_alone(server, gpu, pool):
    with inject_fault(gpu, "hold"):
        before = enqueue_requests(server, pool, TILES[1:4])
        bad = [pool.submit(server.detect, TILES[9][:-3000] + ending) for ending in (b"", b"\xff\xd9")]
        assert [future.result().status_code for future in bad] == [400, 400]
        after = enqueue_requests(server, pool, TILES[4:7])
    assert [future.result().json()["count"] for future in before + after] == [1, 2, 3, 4, 5, 6]


def test_a_frame_that_exhausts_gpu_memory_fails_alone(server, gpu):
    starts = server.read_metric("crowncount_engine_starts_total")
    frame = encode_image(draw_markers((2000, 1600), make_lattice(2)), "JPEG")
    with inject_fault(gpu, "low-memory"):
        response = server.detect(frame, scale=1)
        assert (response.status_code, "too little free memory" in response.text) == (503, True)
        assert server.detect(TILES[3]).json()["count"] == 3
    assert server.detect(frame, scale=1).json()["count"] == 2
    assert server.read_metric("crowncount_engine_starts_total") == starts


def test_a_jpeg_that_the_decoder_skips_does_not_show_the_previous_image(server, gpu):
    assert server.detect(TILES[7]).json()["count"] == 7
    with inject_fault(gpu, "skip-decoding"):
        assert server.detect(TILES[2]).json()["count"] == 2


def test_cuda_graphs_that_fail_the_self_check_are_not_used(tmp_path, markers, simulate_gpu):
    gpu = simulate_gpu()
    with inject_fault(gpu, "empty-graphs"), Server(tmp_path, "--model", markers, "--workers", 1, env=gpu.env) as server:
        assert [server.detect(tile).json()["count"] for tile in TILES[:3]] == [0, 1, 2]
        assert any("without CUDA graphs" in entry["message"] for entry in server.read_log_entries())


def test_the_requests_of_clients_that_disconnect_are_dropped(server, gpu, pool):
    tile_count, head = (
        server.read_metric("crowncount_batch_size_sum"),
        b"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\n",
    )
    with inject_fault(gpu, "hold"):
        remaining = [
            future for tile in TILES[1:3] for future in enqueue_requests(server, pool, [tile])
        ]  # one on each stream
        wait_until(lambda: server.read_metric("crowncount_queue_depth") == 2)
        connections = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(10)]
        for connection in connections:
            connection.sendall(head + b"Content-Length: %d\r\n\r\n%s" % (len(TILES[5]), TILES[5]))
        wait_until(lambda: server.read_metric("crowncount_queue_depth") == 12)
        for connection in connections:
            connection.close()
        wait_until(lambda: server.read_metric("crowncount_abandoned_total") == 10)
    assert [future.result().json()["count"] for future in remaining] == [1, 2]
    assert server.detect(TILES[3]).json()["count"] == 3
    assert server.read_metric("crowncount_batch_size_sum") - tile_count == 3
    assert server.read_metric("crowncount_requests_total", status="499") == 10


def test_tiles_do_not_wait_for_all_of_a_frame(server, gpu, pool):
    tile_count, corners = server.read_metric("crowncount_batch_size_sum"), make_lattice(200, step=256)
    with inject_fault(gpu, "slow"):
        with inject_fault(gpu, "hold"):
            frame = pool.submit(server.detect, encode_image(draw_markers((5280, 3956), corners), "JPEG"), scale=1)
            wait_until(lambda: server.read_metric("crowncount_queue_depth") == 88)
            (tile,) = enqueue_requests(server, pool, [TILES[2]])
        assert tile.result().json()["count"] == 2
        with inject_fault(gpu, "hold"):
            assert server.read_metric("crowncount_batch_size_sum") - tile_count < 88
    assert list_boxes(frame.result()) == get_marker_boxes(corners)


def test_a_scrape_adds_up_every_process(server, pool):
    def read_totals():
        return server.read_metric("crowncount_requests_total", status="200"), server.read_metric(
            "crowncount_trees_total", species="red"
        )

    requests, trees = read_totals()
    list(pool.map(lambda _: server.detect(TILES[2], {"x-request-id": "spread"}), range(40)))
    assert {read_totals() for _ in range(6)} == {(requests + 40, trees + 80)}
    assert len({entry["pid"] for entry in server.read_log_entries() if entry.get("request_id") == "spread"}) == 3
    for stage in ("receive", "decode", "inference", "survey", "render"):
        assert server.read_metric("crowncount_stage_duration_seconds_sum", stage=stage) > 0
    assert server.read_metric("crowncount_queue_wait_seconds_count") >= 40


@pytest.mark.parametrize("cause", ["CUDA error", "killed"])
def test_a_lost_engine_gives_503_fails_the_probes_and_comes_back(server, gpu, pool, cause):
    starts = server.read_metric("crowncount_engine_starts_total")
    with inject_fault(gpu, "hold"):
        futures = enqueue_requests(server, pool, TILES[:1])
        if cause == "killed":
            futures += enqueue_requests(server, pool, TILES[:9])
            server.find_children("engine")[0].kill()
        else:
            (gpu.faults / "crash").touch()
    futures[0].result()
    with inject_fault(gpu, "hold"):  # the new engine cannot pass its probe meanwhile
        responses = [future.result() for future in futures]
        assert {(response.status_code, "retry-after" in response.headers) for response in responses} == {(503, True)}
        wait_until(lambda: (server.get_status("/readyz"), server.get_status("/healthz")) == (503, 503))
    server.wait_until_ready()
    assert server.detect(TILES[4]).json()["count"] == 4
    assert server.read_metric("crowncount_engine_starts_total") == starts + 1
    assert server.read_metric("crowncount_queue_depth") == 0


def test_a_killed_http_process_is_replaced_and_its_counts_are_retained(server):
    requests, victim = server.read_metric("crowncount_requests_total"), server.find_children("http")[0]
    victim.kill()
    wait_until(lambda: not victim.is_running() and len(server.find_children("http")) == 3)
    server.wait_until_ready()
    assert server.read_metric("crowncount_requests_total") == requests


def test_overload_gets_503_with_retry_after(tmp_path, markers, simulate_gpu, pool):
    gpu = simulate_gpu()
    env = gpu.env | {"CROWNCOUNT_MAX_BATCH": 1, "CROWNCOUNT_MAX_QUEUE": 2, "CROWNCOUNT_DEADLINE_S": 3}
    with Server(tmp_path, "--model", markers, env=env) as server:
        with inject_fault(gpu, "hold"):
            futures = [future for _ in range(6) for future in enqueue_requests(server, pool, [TILES[1]])]
            full, late = server.detect(TILES[1]), futures[-1].result()
            assert server.get_status("/readyz") == 200
        assert (full.status_code, late.status_code) == (503, 503)
        assert "queue is full" in full.text and "deadline" in late.text
        assert int(full.headers["retry-after"]) >= 1
        assert [future.result().status_code for future in futures[:4]] == [200] * 4


def test_a_stuck_engine_is_restarted(tmp_path, markers, simulate_gpu):
    gpu = simulate_gpu()
    with Server(tmp_path, "--model", markers, env=gpu.env | {"CROWNCOUNT_ENGINE_TIMEOUT_S": 3}) as server:
        with inject_fault(gpu, "hold"):
            assert server.detect(TILES[1]).status_code == 503
        server.wait_until_ready()
        assert server.detect(TILES[1]).json()["count"] == 1


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_every_accepted_request_completes_at_shutdown(tmp_path, markers, simulate_gpu, pool, stop):
    gpu = simulate_gpu()
    with Server(tmp_path, "--model", markers, env=gpu.env | {"CROWNCOUNT_DEADLINE_S": 100}) as server:
        children = psutil.Process(server.process.pid).children()
        with inject_fault(gpu, "hold"):
            futures = enqueue_requests(server, pool, TILES * 2)
            os.killpg(server.process.pid, stop)
            wait_until(lambda: server.get_status("/readyz") is None)
        assert [future.result().json()["count"] for future in futures] == [*range(len(TILES))] * 2
        assert server.process.wait(60) == 0
        wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))


def test_no_process_outlives_a_killed_supervisor(tmp_path, markers):
    def is_port_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", httpx.URL(server.url).port)) == errno.ECONNREFUSED

    with Server(tmp_path, "--model", markers) as server:
        server.process.kill()
        wait_until(lambda: server.get_status("/healthz") is None)
        wait_until(lambda: all(child.status() == "zombie" for child in server.find_children("process")))
        wait_until(is_port_closed)  # a dying process can still reset a connection
        with pytest.raises(httpx.ConnectError):
            server.detect(TILES[0])


def test_every_gpu_is_used_and_reported(tmp_path, markers, simulate_gpu):
    gpu = simulate_gpu(count=2)
    with Server(tmp_path, "--model", markers, env=gpu.env) as server:
        assert [server.detect(tile).json()["count"] for tile in TILES] == [*range(len(TILES))]
        assert all(server.read_metric("crowncount_batch_size_count", device=device) for device in ("gpu0", "gpu1"))
        readings = ("utilization_ratio", "memory_used_bytes", "temperature_celsius", "power_watts")
        assert [server.read_metric(f"crowncount_gpu_{name}", device="gpu0") for name in readings] == [
            0.42,
            2**30,
            55,
            70.5,
        ]
        assert [server.read_metric(f"crowncount_gpu_{name}", device="gpu1") for name in readings] == [
            0,
            2**30,
            55,
            70.5,
        ]
    assert gpu.builds() == 1


def test_build_engine_leaves_what_serve_needs(tmp_path, markers, simulate_gpu):
    gpu = simulate_gpu(count=2)
    env = os.environ | gpu.env | {"CROWNCOUNT_DATA_DIR": str(tmp_path / "data")}
    built = subprocess.run([sys.executable, "-m", "crowncount", "build-engine", markers], env=env, capture_output=True)
    assert built.stdout.count(b"agrees with the FP32 reference") == 2
    with Server(tmp_path, "--model", markers, "--workers", 1, env=gpu.env):
        assert gpu.builds() == 1


def test_an_engine_that_is_foreign_or_cut_short_is_rebuilt(tmp_path, markers, simulate_gpu):
    gpu = simulate_gpu()

    def serve_and_count_builds(**env):
        with Server(tmp_path, "--model", markers, "--workers", 1, env=gpu.env | env) as server:
            assert server.detect(TILES[3]).json()["count"] == 3
        return gpu.builds()

    assert [serve_and_count_builds(), serve_and_count_builds()] == [1, 1]
    (engine,) = tmp_path.glob("data/engines/*.engine")
    assert serve_and_count_builds(SIMULATED_GPU_NAME="Simulated B") == 2
    (foreign,) = set(tmp_path.glob("data/engines/*.engine")) - {engine}
    assert serve_and_count_builds(SIMULATED_TENSORRT="11.4.0") == 3
    engine.write_bytes(engine.read_bytes()[:-100])
    assert serve_and_count_builds() == 4
    engine.write_bytes(foreign.read_bytes())
    assert serve_and_count_builds() == 5
    assert max(path.read_bytes().count(b"timings;") for path in tmp_path.glob("data/engines/*.timings")) == 3


@pytest.mark.parametrize(
    ("name", "message"), [("broken", "GPU is present, but TensorRT cannot load"), ("wrong", "disagrees with the FP32")]
)
def test_a_gpu_that_cannot_be_trusted_stops_the_start(tmp_path, markers, simulate_gpu, name, message):
    gpu = simulate_gpu()
    with inject_fault(gpu, name):
        output = Server(tmp_path, "--model", markers, env=gpu.env).read_startup_error()
    assert message in output and "Ready" not in output and "Traceback" not in output


@pytest.mark.parametrize(("name", "task"), [("a.engine", "detect"), ("a.onnx", "classify"), ("a.onnx", "segment")])
def test_other_kinds_of_model_are_refused_with_what_to_supply(tmp_path, name, task):
    model = write_marker_model(tmp_path / "made.onnx", task=task).rename(tmp_path / name)
    assert "Supply an Ultralytics detection model" in Server(tmp_path, "--model", model).read_startup_error()
