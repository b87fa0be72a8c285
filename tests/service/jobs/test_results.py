"""Fetching a job's result: pagination, ETags, compression and large exports."""

import gzip
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyogrio
import pytest

from crowncount.service.http.routes.jobs import schemas
from crowncount.service.store.disk import DiskSpace
from crowncount.service.tasks.jobs.export_process import export_survey
from crowncount.survey.inventory import stored
from crowncount.survey.inventory.survey import Survey
from crowncount.survey.records.trees import Trees
from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice


def fetch_all_pages(user, job, **params):
    trees, after = [], {}
    while True:
        page = user.request_json("GET", f"/v1/jobs/{job['id']}/trees", params=params | after)
        schemas.TreePage(**page)
        trees += page["trees"]
        if page["next"] is None:
            return trees
        assert len(page["trees"]) == params["limit"]
        after = {"after": page["next"]}


def get_centre(tree):
    return np.reshape(tree["box"], (2, 2)).mean(axis=0)


def test_pages_match_result_and_can_be_filtered(user, woodland):
    _, job = woodland
    result = user.get_result(job).json()
    trees, lon = result["trees"], np.median([tree["lon"] for tree in result["trees"]]) + 1e-6
    assert fetch_all_pages(user, job, limit=100) == fetch_all_pages(user, job, limit=len(trees)) == trees
    assert fetch_all_pages(user, job, limit=200, confidence=0.2) == user.get_result(job, confidence=0.2).json()["trees"]
    assert fetch_all_pages(user, job, limit=30, species="blue") == [tree for tree in trees if tree["species"] == "blue"]
    assert fetch_all_pages(user, job, bbox=f"-180,-90,{lon},90") == [tree for tree in trees if tree["lon"] < lon]
    assert fetch_all_pages(user, job, box="0,0,300,200") == [
        tree for tree in trees if (get_centre(tree) < (300, 200)).all()
    ]
    # The plots overlap, so a tree's own `plot` names only the first.
    assert len(fetch_all_pages(user, job, plot="east")) == result["plots"][1]["count"]


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ("plot=north", "are: west, east"),
        ("species=oak", "are: red, blue"),
        ("box=9,0,1,5", "order"),
        ("after=x", "after"),
    ],
)
def test_filter_that_cannot_match_is_rejected(user, woodland, params, cause):
    response = user.get(f"/v1/jobs/{woodland[1]['id']}/trees?{params}")
    assert (response.status_code, cause in response.text) == (422, True), response.text


def test_pages_span_images_of_a_set(user, stored_markers):
    files = [
        ("file", (f"{count}.png", encode_image(draw_markers((640, 640), make_lattice(count))))) for count in (2, 0, 3)
    ]
    job = user.run_job(files=files, model=stored_markers)
    expected = [("2.png", 1), ("2.png", 2), ("3.png", 1), ("3.png", 2), ("3.png", 3)]
    for limit in (1, 2, 5):
        assert [(tree["file"], tree["id"]) for tree in fetch_all_pages(user, job, limit=limit)] == expected
    assert len(fetch_all_pages(user, job, image=2, limit=2)) == 3
    schemas.SetResult(**user.get_result(job).json())
    assert "3.png" in user.get_result(job, format="html").text


def test_responses_match_their_schemas(user, woodland):
    path = f"/v1/jobs/{woodland[1]['id']}"
    schemas.Summary(**user.request_json("GET", f"{path}/summary"))
    west = schemas.Layers(**user.request_json("GET", f"{path}/images/0/layers")).plots[0]
    assert west.label[0] == pytest.approx(200, abs=10) and west.label_radius == pytest.approx(200, abs=10)


@pytest.mark.parametrize("part", ["result?format=csv", "trees", "summary", "images/0/layers"])
def test_response_is_compressed_and_supports_etags(user, woodland, part):
    path = f"/v1/jobs/{woodland[1]['id']}/{part}"
    compressed, plain = (
        user.get(path, headers={"accept-encoding": item}) for item in ("br, gzip", "gzip;q=0, identity")
    )
    assert (compressed.headers["content-encoding"], plain.headers.get("content-encoding")) == ("gzip", None)
    assert compressed.content == plain.content
    again = user.get(path, headers={"if-none-match": compressed.headers["etag"]})
    assert (again.status_code, again.content, again.headers["etag"]) == (304, b"", compressed.headers["etag"])


def test_download_is_logged(admin, user, woodland):
    user.get_result(woodland[1], format="kmz").raise_for_status()
    entry = admin.read_log("actions", user=user.name)[0]
    assert (entry["action"], entry["detail"], woodland[1]["id"] in entry["subject"]) == ("job.export", "kmz", True)


def test_large_result_is_rendered_in_child_process(service, user, stored_markers):
    job = user.run_job(encode_image(draw_markers((640, 640))), model=stored_markers)
    file = service.log.parent / "data/files/tasks" / job["id"] / "result.npz"
    boxes = np.tile(np.random.default_rng(0).uniform(0, 600, (25_000, 2)), 2) + np.array([0, 0, 16, 16])
    trees = Trees.from_detections(boxes, np.full(len(boxes), 0.9), np.zeros(len(boxes), np.intp))
    file.write_bytes(stored.to_bytes(Survey([replace(stored.from_bytes(file.read_bytes()).result, detections=trees)])))

    with user.stream("GET", f"/v1/jobs/{job['id']}/result?format=csv") as response:
        content = b"".join(response.iter_raw())
    assert int(response.headers["content-length"]) == len(content)
    assert gzip.decompress(content).count(b"\n") == 25_001
    assert user.get_result(job, format="gpkg").status_code == 422


def test_if_none_match_star_matches_any_result(user, woodland):
    assert user.get(f"/v1/jobs/{woodland[1]['id']}/result", headers={"if-none-match": "*"}).status_code == 304


def test_export_process_works_on_a_full_disk(service, woodland, tmp_path, monkeypatch):
    survey = stored.from_bytes(
        (service.log.parent / "data/files/tasks" / woodland[1]["id"] / "result.npz").read_bytes()
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=0))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with export_survey(DiskSpace(tmp_path / "absent"), survey, "gpkg", False, lambda: None) as file:
        (tmp_path / "trees.gpkg").write_bytes(file.read())
    assert pyogrio.read_info(tmp_path / "trees.gpkg", "trees")["features"] == woodland[1]["count"]
