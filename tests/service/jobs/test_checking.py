"""Checking patches, correcting trees and changing plots, over HTTP."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from sqlalchemy import select

from crowncount import Change
from crowncount.service.settings import Settings
from crowncount.service.store.state import Store
from crowncount.service.store.tables import EditRow, ReviewRow, Task
from crowncount.service.tasks.jobs import results
from tests.support.clients import TRUE_10_CM, make_plots_geojson
from tests.support.images import write_geotiff
from tests.support.models import RED, draw_markers, make_lattice

TREES = make_lattice(900, step=40, column_count=30)
MISSED = TREES[::9]  # these have no marker, so the model cannot detect them


@pytest.fixture(scope="module")
def grove(tmp_path_factory):
    pixels = draw_markers((1200, 1200), [tree for tree in TREES if tree not in MISSED])
    return write_geotiff(
        tmp_path_factory.mktemp("grove") / "a.tif", pixels, TRUE_10_CM, compress="deflate"
    ).read_bytes()


class Checker:
    """A client that reviews one image of a job, and remembers the last revision that it saw."""

    def __init__(self, client, job):
        self.client, self.job, self.path, self.revision = client, job, f"/v1/jobs/{job['id']}/images/0", 0

    def get_resource(self, part):
        response = self.client.request_json("GET", f"{self.path}/{part}")
        self.revision = response["revision"]
        return response

    def send_change(self, method, part, **body):
        response = self.client.request(method, f"{self.path}/{part}", json=body | {"revision": self.revision})
        self.revision = response.json().get("revision", self.revision)
        return response

    def edit_tree(self, op, **fields):
        return self.send_change("POST", "edits", edits=[{"op": op, **fields}])

    def draw_patches(self, count):
        return self.client.request_json("POST", f"{self.path}/patches", json={"count": count})


@pytest.fixture
def checker(user, grove, stored_markers):
    return Checker(user, user.run_job(grove, model=stored_markers))


def test_patches_are_drawn_in_chosen_plots_and_by_plan(user, checker):
    plots = make_plots_geojson(west=(0, 0, 60, 120), east=(60, 0, 120, 120))
    user.request_json("PUT", f"/v1/jobs/{checker.job['id']}/plots", content=plots, params={"revision": 0})
    review = user.request_json("POST", f"{checker.path}/patches", json={"count": 3, "plots": ["east"]})
    assert review["pending_patches"] == [1, 2, 3] and all(patch["box"][2] > 600 for patch in review["patches"])
    plan = user.request_json("GET", f"{checker.path}/plan", params={"plots": ["east"]})
    assert (plan["patch_count"], plan["undrawn_count"], plan["by_plot"]) == (20, 17, {"east": 20})
    assert len(user.request_json("POST", f"{checker.path}/plan", json={"plots": ["east"]})["pending_patches"]) == 20
    assert "The plots are: west, east" in user.get(f"{checker.path}/plan?plots=north").json()["detail"]
    report = user.post(f"/v1/jobs/{checker.job['id']}/report", params={"title": "Census", "survey_date": "2026-04-08"})
    assert "<h1>Census</h1>" in report.text and "8 April 2026" in report.text


def test_checked_patches_give_same_estimate_in_every_response(user, checker):
    assert (checker.job["count"], checker.job["estimate"]) == (800, None)
    added = 0
    for drawn in checker.draw_patches(20)["patches"]:
        patch = checker.get_resource(f"patches/{drawn['id']}")
        left, top, right, bottom = patch["box"]
        inside = [(x + 4, y + 4) for x, y in TREES if left <= x + 4 < right and top <= y + 4 < bottom]
        missed = [{"op": "add", "x": x, "y": y, "species": "red"} for x, y in inside if (x - 4, y - 4) in MISSED]
        assert sum(tree["inside"] for tree in patch["trees"]) == len(inside) - len(missed) < len(patch["trees"])
        if missed:
            added += len(checker.send_change("POST", "edits", edits=missed).json()["ids"])
        review = checker.send_change("PUT", f"patches/{patch['id']}", state="checked").json()

    estimate = review["estimate"]
    assert (review["count"], review["model_count"]) == (800 + added, 800)
    assert review["count"] < estimate["count"] and estimate["low"] < len(TREES) < estimate["high"]
    listed, result = user.request_json("GET", f"/v1/jobs/{checker.job['id']}"), user.get_result(checker.job).json()
    assert (listed["count"], listed["estimate"]) == (result["count"], result["estimate"]) == (800 + added, estimate)
    uncorrected = user.get_result(checker.job, corrected=False).json()
    assert (uncorrected["count"], uncorrected["estimate"]) == (800, None)


def test_patch_picture_shows_trees_at_full_resolution(user, checker):
    checker.draw_patches(1)
    patch = checker.get_resource("patches/1")
    left, top, right, bottom = patch["view"]
    response = user.get(f"{checker.path}/picture", params={"box": f"{left},{top},{right},{bottom}"})
    picture = Image.open(io.BytesIO(response.content))
    assert picture.size == (right - left, bottom - top)
    corners = [tree["box"][:2] for tree in patch["trees"] if tree["inside"]]
    assert np.allclose([picture.getpixel((x + 8 - left, y + 8 - top)) for x, y in corners], RED, atol=60)
    assert user.get(f"{checker.path}/picture", params={"box": "5000,0,5100,100"}).status_code == 422
    assert user.get(f"{checker.path}/patches/2").status_code == 404


def test_stale_edit_is_rejected_and_undo_is_per_author(admin, user, checker):
    other, tag = Checker(admin, checker.job), user.get_result(checker.job).headers["etag"]
    assert checker.edit_tree("rename", id=1, species="Oak").json()["counts"] == {"red": 799, "blue": 0, "Oak": 1}
    refused = other.edit_tree("remove", id=1)
    assert (refused.status_code, "stale" in refused.json()["type"]) == (409, True)
    assert user.get_result(checker.job).headers["etag"] != tag

    other.get_resource("review")
    assert other.edit_tree("remove", id=2).json()["count"] == 799
    log = checker.get_resource("edits")["edits"]
    assert [(edit["op"], edit["author"]) for edit in log] == [("rename", user.name), ("remove", "admin-key")]
    undone = checker.send_change("POST", "undo").json()
    assert (undone["counts"], undone["can_undo"]) == ({"red": 799, "blue": 0}, False)
    assert checker.edit_tree("move", id=3, x=-5, y=0).status_code == 422

    request_body = {"revision": checker.revision, "edits": [{"op": "add", "x": 5, "y": 5, "species": "red"}]}
    with ThreadPoolExecutor() as pool:
        responses = pool.map(lambda _: user.post(f"{checker.path}/edits", json=request_body).status_code, range(6))
    assert sorted(responses) == [200] + [409] * 5
    layers = checker.get_resource("layers")
    assert (len(layers["ids"]), layers["ids"][-1], layers["confidences"][-1]) == (800, 801, None)


def test_replacing_plots_preserves_corrections(user, checker):
    path = f"/v1/jobs/{checker.job['id']}/plots"
    checker.edit_tree("add", x=5, y=5, species="red")
    corner = make_plots_geojson(corner=(0, 0, 12, 12))
    assert user.put(path, content=corner, params={"revision": 0}).status_code == 409
    assert user.put(path, content=b"{}", params={"revision": 1}).status_code == 422
    assert user.request_json("PUT", path, content=corner, params={"revision": 1}) == {"revision": 2}
    for _ in range(4):  # so that more than one HTTP process responds
        (plot,) = user.get_result(checker.job).json()["plots"]
        assert (plot["name"], plot["count"]) == ("corner", 9)  # of nine trees one was missed, and one is added
    user.request_json("DELETE", path, params={"revision": 2})
    result = user.get_result(checker.job).json()
    assert ("plots" in result, result["count"]) == (False, 801)


def test_concurrent_requests_for_patches_all_succeed(checker):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(checker.draw_patches, [2] * 6))
    assert [patch["id"] for patch in checker.get_resource("review")["patches"]] == list(range(1, 13))


def test_long_edit_log_accepts_edits_and_undo_and_only_appends_rows(service, checker):
    store, job_id = Store(Settings(data_dir=service.log.parent / "data")), checker.job["id"]
    with store.database.open_session() as session:
        job = session.get_one(Task, job_id)
    moves = [Change(op="move", id=index % 800 + 1, x=5, y=5) for index in range(50_000)]
    results.update_review(store, job, 0, 0, lambda result: result.corrected(moves, "colleague"))

    assert checker.get_resource("review")["edits"] == 50_000
    assert checker.edit_tree("remove", id=1).json()["count"] == 799
    assert checker.send_change("POST", "undo").json()["count"] == 800
    with store.database.open_session() as session:
        query = select(EditRow.log_index).where(EditRow.task_id == job_id, EditRow.revision > 1)
        assert sorted(session.scalars(query)) == [50_000, 50_001]
        assert session.get_one(ReviewRow, (job_id, 0)).review == {}
