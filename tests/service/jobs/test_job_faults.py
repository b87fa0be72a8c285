"""Jobs that wait, are cancelled, or lose their worker."""

import pytest

from loadtest.servers import find_free_port
from tests.support.clients import ADMIN_KEY, WITH_ADMIN_KEY, ApiClient, list_completed_parts
from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice
from tests.support.server import Server, WorkerProcess, wait_until

PARTS = list(range(13))
ONE_AT_A_TIME = WITH_ADMIN_KEY | {"CROWNCOUNT_JOB_CONCURRENCY": 1}
TILE = encode_image(draw_markers((160, 160), make_lattice(3)))


def test_job_resumes_from_finished_parts_after_sigkill(tmp_path, mosaic, small_markers, expected_result):
    with Server(tmp_path, "--model", small_markers, "--workers", 1, env=ONE_AT_A_TIME) as first:
        job = ApiClient(first, ADMIN_KEY).request_json("POST", "/v1/jobs", content=mosaic.read_bytes())
        wait_until(lambda: len(list_completed_parts(first, job)) >= 3)
        assert 0.15 < ApiClient(first, ADMIN_KEY).request_json("GET", f"/v1/jobs/{job['id']}")["progress"] < 1
        first.kill()
    before = list_completed_parts(first, job)
    assert len(before) < len(PARTS)
    with Server(tmp_path, "--workers", 1, env=ONE_AT_A_TIME) as second:  # which was not given the job's model
        admin = ApiClient(second, ADMIN_KEY)
        assert admin.get_result(admin.wait_for_task("jobs", job)).json() == expected_result
        assert not set(before) & set(list_completed_parts(second, job))


def test_queued_jobs_count_against_quota_and_run_when_worker_starts(tmp_path, mosaic, small_markers):
    quota = {"CROWNCOUNT_QUOTA_JOBS": 2, "CROWNCOUNT_QUOTA_BYTES": mosaic.stat().st_size * 3 // 2}
    env = ONE_AT_A_TIME | quota | {"CROWNCOUNT_WORK": "none"}
    with Server(tmp_path, "--model", small_markers, "--workers", 1, env=env) as server:
        admin = ApiClient(server, ADMIN_KEY)
        large = admin.request_json("POST", "/v1/jobs", content=mosaic.read_bytes())
        assert "over the quota" in admin.post("/v1/jobs", content=mosaic.read_bytes()).text
        small, deleted = (admin.request_json("POST", "/v1/jobs", content=TILE) for _ in range(2))
        assert server.read_metric("crowncount_jobs", state="queued") == 3, "the quota limits running jobs only"
        assert server.read_metric("crowncount_job_backlog_megapixels") == pytest.approx((3200**2 + 2 * 160**2) / 1e6)
        assert server.read_metric("crowncount_job_oldest_age_seconds") > 0
        early = admin.get_result(small)
        assert (early.status_code, early.headers["retry-after"]) == (409, "2")
        assert admin.request_json("GET", f"/v1/jobs/{small['id']}?wait=0.1")["state"] == "queued"
        assert admin.request_json("GET", "/v1/capacity")["job_workers"] == 0
        admin.request_json("DELETE", f"/v1/jobs/{deleted['id']}")

        with WorkerProcess(tmp_path, "--work", "jobs", "--port", str(port := find_free_port()), env=env) as worker:
            wait_until(lambda: list_completed_parts(worker, small))
            assert admin.request_json("POST", f"/v1/jobs/{large['id']}/cancel")["state"] == "cancelled"
            assert admin.wait_for_task("jobs", small)["count"] == admin.run_job(TILE)["count"] == 3
            assert len(list_completed_parts(worker, large)) < len(PARTS), (
                "the photo did not wait for the mosaic, which stopped"
            )
            assert not list_completed_parts(worker, deleted)
            scrape = server.http.get(f"http://127.0.0.1:{port}/metrics").text
            assert 'crowncount_job_duration_seconds_count{state="done"} 2.0' in scrape
            assert server.read_metric("crowncount_job_backlog_megapixels") == 0
            files = tmp_path / "data/files/tasks" / large["id"]
            wait_until(lambda: not files.exists(), 30)  # before the periodic cleanup
        assert admin.wait_for_task("jobs", large, "cancelled")["bytes"] == 0
        assert not (tmp_path / "data/files/tasks" / deleted["id"]).exists()
