"""Following jobs: waiting for their end, and filtering their list."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice

TILE = encode_image(draw_markers((640, 640), make_lattice(3)))


def test_concurrent_requests_wait_for_job_to_end(admin, stored_markers):
    user = admin.create_user()
    job = user.request_json("POST", "/v1/jobs", content=TILE, params={"model": stored_markers})
    with ThreadPoolExecutor(12) as pool:
        responses = list(pool.map(lambda _: user.request_json("GET", f"/v1/jobs/{job['id']}?wait=100"), range(12)))
    assert {(response["state"], response["count"]) for response in responses} == {("done", 3)}
    assert admin.create_user().get(f"/v1/jobs/{job['id']}?wait=100").status_code == 404


def test_jobs_are_listed_by_state(admin, stored_markers):
    user = admin.create_user()
    done = user.run_job(TILE, model=stored_markers)
    failed = user.run_job(files=[("file", b"text"), ("file", b"more")], state="failed", model=stored_markers)

    def list_job_ids(*states):
        return [job["id"] for job in user.request_json("GET", "/v1/jobs", params={"state": states})["jobs"]]

    assert (list_job_ids("failed"), list_job_ids("done"), list_job_ids("queued")) == ([failed["id"]], [done["id"]], [])
    assert list_job_ids("done", "failed") == list_job_ids() == [failed["id"], done["id"]]
    assert user.get("/v1/jobs?state=deleted").status_code == 422


def test_jobs_are_filtered_by_time_model_and_metadata(admin, stored_markers):
    user = admin.create_user()

    def submit_job(**metadata):
        params = {"model": stored_markers, "metadata": json.dumps(metadata)}
        return user.request_json("POST", "/v1/jobs", content=TILE, params=params)

    def list_jobs(**filters):
        return [job["id"] for job in user.request_json("GET", "/v1/jobs", params=filters)["jobs"]]

    first, second = submit_job(flight="7", **{'a."é': "x"}), submit_job(flight="8")
    assert list_jobs(created_after=second["created_at"]) == list_jobs(metadata='{"flight": "8"}') == [second["id"]]
    assert list_jobs(created_before=second["created_at"]) == list_jobs(metadata=r'{"a.\"é": "x"}') == [first["id"]]
    assert list_jobs(model="markers") == list_jobs(model=stored_markers) == [second["id"], first["id"]]
    assert list_jobs(model="markers@9") == list_jobs(metadata='{"flight": "8", "site": "a"}') == []
    assert list_jobs(created_before="2001-01-01") == []
    assert user.get("/v1/jobs", params={"created_after": "0001-01-01T00:00+09:00"}).status_code == 422
