"""Fairness, cancellation and crashes, on a simulated GPU that the tests can hold and crash."""

import numpy as np
import pytest
import rasterio

from tests.support.clients import ADMIN_KEY, WITH_ADMIN_KEY, ApiClient, list_completed_parts
from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice
from tests.support.server import Server, wait_until

TILE = encode_image(draw_markers((160, 160), make_lattice(3)))
CRASHING_TILE = encode_image(np.full((160, 160, 3), (255, 0, 255), np.uint8))  # see the simulated tensorrt
LIMITS = {"CROWNCOUNT_JOB_CONCURRENCY": 1, "CROWNCOUNT_QUOTA_JOBS": 2}


@pytest.fixture(scope="module")
def gpu(simulate_gpu):
    return simulate_gpu()


@pytest.fixture(scope="module")
def create_server(gpu, small_markers):
    env = gpu.env | WITH_ADMIN_KEY | LIMITS
    return lambda directory: Server(directory, "--model", small_markers, "--workers", 1, env=env)


@pytest.fixture(scope="module")
def server(create_server, tmp_path_factory):
    with create_server(tmp_path_factory.mktemp("scheduling")) as running:
        yield running


@pytest.fixture(scope="module")
def users(server):
    return [ApiClient(server, ADMIN_KEY).create_user() for _ in range(2)]


@pytest.fixture
def hold(gpu):
    """The device runs no batch while this file exists."""
    yield gpu.faults / "hold"
    (gpu.faults / "hold").unlink(missing_ok=True)


def submit_job(user, content=TILE):
    return user.request_json("POST", "/v1/jobs", content=content)


def wait_for_queue_depth(server, tile_count):
    wait_until(lambda: server.read_metric("crowncount_queue_depth") == tile_count, interval_s=0.1)


def count_crashed_steps(server):
    return server.log.read_text().count("A step crashed")


def test_backlog_does_not_block_another_user_and_cancelling_empties_the_engine(server, users, mosaic, hold):
    busy_user, other_user = users
    hold.touch()
    large = submit_job(busy_user, mosaic.read_bytes())
    wait_until(lambda: server.read_metric("crowncount_queue_depth"), interval_s=0.1)
    backlog = [submit_job(busy_user) for _ in range(4)]
    small = submit_job(other_user)
    wait_until(lambda: other_user.request_json("GET", "/v1/jobs?state=running")["jobs"], interval_s=0.1)
    running = busy_user.request_json("GET", "/v1/jobs?state=running")["jobs"]
    assert len(running) <= 2 and {job["progress"] for job in running} == {0}, "blocks were read, but none has run"

    for job in [*backlog, large]:
        busy_user.request_json("POST", f"/v1/jobs/{job['id']}/cancel")
    wait_for_queue_depth(server, 1)
    hold.unlink()
    assert other_user.wait_for_task("jobs", small)["count"] == 3
    assert not list_completed_parts(server, large)


def test_damaged_block_fails_job_without_running_its_other_parts(server, users, mosaic):
    content = bytearray(mosaic.read_bytes())
    with rasterio.open(mosaic) as raster:
        offset = int(raster.get_tag_item("BLOCK_OFFSET_1_0", "TIFF", 1))
    content[offset : offset + 50] = bytes(50)
    job = users[0].run_job(bytes(content), state="failed")
    assert "damaged" in job["error"] and not list_completed_parts(server, job)


def test_job_that_crashes_engine_fails_after_three_attempts_and_others_finish(server, users, hold):
    start_count = server.read_metric("crowncount_engine_starts_total")
    hold.touch()
    crashing, innocent = submit_job(users[0], CRASHING_TILE), submit_job(users[1])
    wait_for_queue_depth(server, 2)
    hold.unlink()
    assert "each of 3 attempts" in users[0].wait_for_task("jobs", crashing, "failed")["error"]
    assert users[1].wait_for_task("jobs", innocent)["count"] == 3
    server.wait_until_ready()
    assert server.read_metric("crowncount_engine_starts_total") == start_count + 3


def test_attempts_are_counted_across_restarts(create_server, tmp_path):
    with create_server(tmp_path) as first:
        job = submit_job(ApiClient(first, ADMIN_KEY), CRASHING_TILE)
        wait_until(lambda: count_crashed_steps(first) == 2)
        first.kill()
    with create_server(tmp_path) as second:
        ApiClient(second, ADMIN_KEY).wait_for_task("jobs", job, "failed")
        assert count_crashed_steps(second) <= 1
