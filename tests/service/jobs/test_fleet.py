"""Several machines that share PostgreSQL and an S3 bucket, and jobs that read and write by URL."""

import io
import json
import os
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from crowncount.service.settings import Settings
from crowncount.service.store.s3_bucket import S3Bucket
from tests.support.clients import (
    ADMIN_KEY,
    TRUE_10_CM,
    WITH_ADMIN_KEY,
    ApiClient,
    list_completed_parts,
    make_plots_geojson,
)
from tests.support.file_server import FileServer
from tests.support.images import encode_image, write_geotiff
from tests.support.models import draw_markers, make_lattice
from tests.support.server import Server, WorkerProcess, wait_until
from tests.support.stores import run_postgres, run_s3_server

TILE = encode_image(draw_markers((160, 160), make_lattice(3)))
GRANTS = {"read": ["s3://forest/imagery/"], "write": ["s3://forest/trees/", "s3://invalid_name/"]}


@pytest.fixture(scope="module")
def shared_store():
    with run_postgres() as database, run_s3_server() as (env, objects):
        env |= {"CROWNCOUNT_DATABASE_URL": database.url, "CROWNCOUNT_WORKER_TIMEOUT_S": 4}
        yield env | WITH_ADMIN_KEY | {"CROWNCOUNT_JOB_CONCURRENCY": 1, "CROWNCOUNT_WEBHOOK_HOSTS": "127.0.0.1"}, objects


@pytest.fixture(scope="module")
def replica(shared_store, tmp_path_factory, small_markers):
    """A client of a replica that runs no jobs itself. It serves `small_markers`, and has `GRANTS`."""
    env = shared_store[0] | {"CROWNCOUNT_WORK": "none"}
    with Server(tmp_path_factory.mktemp("replica"), "--workers", 1, env=env) as server:
        admin = ApiClient(server, ADMIN_KEY)
        admin.request_json("POST", f"/v1/versions/{admin.upload_model(small_markers, 'small')['id']}/promote")
        admin.request_json("PUT", "/v1/users/1/grants", json=GRANTS)
        yield admin


@pytest.fixture(scope="module")
def worker(shared_store, replica, tmp_path_factory):
    with WorkerProcess(tmp_path_factory.mktemp("worker"), "--work", "jobs", env=shared_store[0]) as running:
        yield running


@pytest.fixture(scope="module")
def grove(tmp_path_factory):
    """100 trees, 4 m apart."""
    pixels = draw_markers((400, 400), make_lattice(100, step=40, column_count=10))
    return write_geotiff(tmp_path_factory.mktemp("grove") / "a.tif", pixels, TRUE_10_CM, compress="deflate")


def read_object(objects, url):
    return bytes(objects.get(url.removeprefix("s3://forest/")).bytes())


def test_mosaic_is_shared_between_workers_and_survives_loss_of_one(
    shared_store, replica, worker, tmp_path, mosaic, expected_result
):
    env, objects = shared_store
    objects.put("imagery/flight 7/mosaic.tif", mosaic)
    with WorkerProcess(tmp_path, "--work", "jobs", env=env) as lost:
        uploaded = replica.run_job(mosaic.read_bytes())
        assert replica.get_result(uploaded).json() == expected_result

        job = replica.request_json("POST", "/v1/jobs", params={"object": "imagery/flight 7/mosaic.tif"})
        wait_until(lambda: list_completed_parts(lost, job) and list_completed_parts(worker, job))
        lost.kill()
        assert replica.request_json("GET", f"/v1/jobs/{job['id']}")["state"] == "running"
        assert replica.get_result(replica.wait_for_task("jobs", job)).json() == expected_result
        wait_until(lambda: replica.request_json("GET", "/v1/capacity")["job_workers"] == 1)

    assert replica.get(f"/v1/jobs/{job['id']}/images/0/picture?box=0,0,50,50").is_success
    assert not list(worker.log.parent.glob(f"data/cache/tasks/{job['id']}/images/*")), "the source is not copied"
    replica.request_json("DELETE", f"/v1/jobs/{job['id']}")
    assert not objects.list(f"crowncount/tasks/{job['id']}").collect()
    assert objects.head("imagery/flight 7/mosaic.tif")["size"] == mosaic.stat().st_size


def test_source_that_changes_during_job_fails_it(shared_store, replica, worker, mosaic):
    objects = shared_store[1]
    objects.put("imagery/changing.tif", mosaic)
    job = replica.request_json("POST", "/v1/jobs", params={"source": "s3://forest/imagery/changing.tif"})
    objects.put("imagery/changing.tif", mosaic.read_bytes() + b"\0")
    assert "ETag" in replica.wait_for_task("jobs", job, "failed")["error"]


def test_output_has_trees_plots_and_manifest_and_webhook_names_them(shared_store, replica, worker, grove, receiver):
    objects = shared_store[1]
    objects.put("imagery/grove.tif", grove)
    objects.put("imagery/plots.geojson", make_plots_geojson(west=(0, 0, 20, 40)))
    urls = {"source": "s3://forest/imagery/grove.tif", "plots": "s3://forest/imagery/plots.geojson"}
    job = replica.run_job(**urls, output="s3://forest/trees", metadata='{"flight": "7"}', webhook=receiver.url)

    names = "trees.parquet", "plots.csv", "manifest.json"
    assert job["outputs"] == [f"s3://forest/trees/{job['id']}/{name}" for name in names]
    assert json.loads(wait_until(lambda: receiver.received)[0].body)["data"]["outputs"] == job["outputs"]
    trees, plots, manifest = (read_object(objects, url) for url in job["outputs"])
    assert [(file["url"], file["bytes"]) for file in json.loads(manifest)["files"]] == [
        (job["outputs"][0], len(trees)),
        (job["outputs"][1], len(plots)),
    ]
    rows = pyarrow.parquet.read_table(io.BytesIO(trees)).to_pylist()
    assert (len(rows), sum(row["plot"] == "west" for row in rows)) == (100, 50)
    assert {(row["job_id"], row["model_sha256"], row["metadata"]) for row in rows} == {
        (job["id"], job["model"]["sha256"], '{"flight": "7"}')
    }
    assert replica.get_result(job).content == trees


def test_job_with_unwritable_output_fails_before_detection(replica, worker, grove):
    job = replica.run_job(grove.read_bytes(), state="failed", output="s3://invalid_name/trees/")
    assert "cannot be written" in job["error"] and not list_completed_parts(worker, job)


def test_https_sources_are_counted_as_one_with_heights(replica, worker, grove, tmp_path):
    heights_m = np.full((40, 40, 1), 12, np.float32)
    heights_m[::4] = 0  # the ground between the rows
    heights = write_geotiff(tmp_path / "chm.tif", heights_m, 10 * TRUE_10_CM)
    user = replica.create_user()
    with FileServer() as files:
        replica.request_json("PUT", f"/v1/users/{user.id}/grants", json={"read": [f"{files.url}/public/"]})
        sources = [files.add_file(f"/public/{name}.tif", grove.read_bytes()) for name in "ab"]
        heights_url = files.add_file("/public/chm.tif", heights.read_bytes())
        result = user.get_result(user.run_job(source=sources, heights=heights_url, as_one=True)).json()
        assert (result["count"], {tree["height_m"] for tree in result["trees"]}) == (100, {12})

        files.add_file("/private/a.tif", grove.read_bytes())
        redirect = files.add_file("/public/link.tif", "/private/a.tif")
        assert user.post("/v1/jobs", params={"source": redirect}).status_code == 422
        assert "/private/a.tif" not in files.requested_paths


@pytest.mark.parametrize(
    ("params", "status"),
    [
        ({"object": "hello"}, 403),
        ({"object": "imagery/../hello"}, 403),
        ({"source": "s3://forest/crowncount/models"}, 403),
        ({"source": "s3://forest/imagery/tile.png", "plots": "s3://forest/hello"}, 403),
        ({"source": "s3://forest/imagery/tile.png", "heights": "s3://forest/hello"}, 403),
        ({"source": "s3://forest/imagery/tile.png", "output": "s3://forest/imagery/"}, 403),
        ({"source": "s3://forest/imagery/tile.png", "output": "trees/"}, 422),
        ({"object": "imagery/absent.tif"}, 422),
        ({"object": "imagery/"}, 422),
    ],
)
def test_url_that_is_not_granted_or_not_a_file_is_rejected(shared_store, replica, params, status):
    shared_store[1].put("imagery/tile.png", TILE)
    assert replica.post("/v1/jobs", params=params).status_code == status


def test_new_user_can_read_nothing_in_the_bucket(shared_store, replica):
    shared_store[1].put("inbox/tile.png", TILE)
    assert replica.create_user().post("/v1/jobs", params={"object": "inbox/tile.png"}).status_code == 403


def test_guide_script_surveys_a_bucket_and_can_be_repeated(shared_store, replica, worker, grove):
    env, objects = shared_store
    for name in "a.tif", "b.TIF", "notes.txt":
        objects.put(f"imagery/2026/{name}", grove)
    guide = Path(__file__).parents[3] / "docs/guide/fleet.md"
    script = re.search(r"```python\n(.*?)```", guide.read_text(), re.DOTALL)[1]
    variables = {name.replace("CROWNCOUNT_S3", "AWS"): value for name, value in env.items() if "_S3_" in name}
    variables |= {"AWS_ALLOW_HTTP": "true", "CROWNCOUNT_URL": replica.server.url, "CROWNCOUNT_KEY": ADMIN_KEY}
    command = [sys.executable, "-c", script, "forest", "imagery/2026/", "s3://forest/trees/2026/"]
    first, second = (subprocess.check_output(command, env=os.environ | variables | {"no_proxy": "*"}) for _ in range(2))
    assert first == second and first.count(b" done 100 ") == 2 and script.count("\n") < 30
    assert len(objects.list("trees/2026").collect()) == 4


def test_abandoned_multipart_upload_is_aborted(shared_store, monkeypatch):
    for name, value in shared_store[0].items():
        monkeypatch.setenv(name, str(value))
    bucket = S3Bucket("forest", Settings())
    client = bucket._multipart_client

    def list_keys():
        return sorted(upload["Key"] for upload in client.list_multipart_uploads(Bucket="forest").get("Uploads", ()))

    for key in "crowncount/abandoned", "other/upload":
        client.create_multipart_upload(Bucket="forest", Key=key)
    bucket.abort_multipart_uploads("crowncount/", timedelta(days=1))
    assert list_keys() == ["crowncount/abandoned", "other/upload"]
    bucket.abort_multipart_uploads("crowncount/")
    assert list_keys() == ["other/upload"]


def test_promotion_reaches_running_and_new_replicas(shared_store, replica, tmp_path):
    def get_served_model(client):
        return client.request_json("POST", "/v1/detect", content=TILE)["model"]["name"]

    with Server(tmp_path, "--workers", 1, env=shared_store[0] | {"CROWNCOUNT_WORK": "none"}) as server:
        later = ApiClient(server, ADMIN_KEY)
        assert get_served_model(later) == get_served_model(replica) == "small"
        later.request_json("POST", "/v1/versions/rollback")
        wait_until(lambda: get_served_model(replica) == "crowns")
    version = replica.request_json("GET", "/v1/versions")["versions"][0]
    replica.request_json("POST", f"/v1/versions/{version['id']}/promote")
