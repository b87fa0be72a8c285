"""Adaptation as a task. One test runs the real child process with a time limit; the other stubs it."""

import json
from pathlib import Path

import pytest

from crowncount.service.settings import Settings
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Task, WorkerRow
from crowncount.service.tasks import child_process
from crowncount.service.tasks.jobs import adaptation as adaptation_task
from tests.support.clients import ADMIN_KEY, TRUE_10_CM, WITH_ADMIN_KEY, ApiClient, make_plots_geojson
from tests.support.images import write_geotiff
from tests.support.models import draw_markers, make_lattice, write_marker_model
from tests.support.server import Server


@pytest.fixture(scope="module")
def jobs_only_service(tmp_path_factory, markers):
    """A service whose worker takes no training, and its store."""
    directory = tmp_path_factory.mktemp("adapting")
    env = WITH_ADMIN_KEY | {"CROWNCOUNT_WORK": "jobs", "CROWNCOUNT_WORKER_TIMEOUT_S": 600}
    with Server(directory, "--model", markers, "--workers", 1, env=env) as server:
        yield ApiClient(server, ADMIN_KEY), Store(Settings(data_dir=directory / "data"))


def run_with_stub(store, adaptation, improved, monkeypatch):
    def run_module(store, task, arguments, report_progress):
        flags = dict(argument.removeprefix("--").split("=", 1) for argument in arguments if "=" in argument)
        assert Path(flags["image"]).is_file() and Path(flags["model"]).is_file() and report_progress()
        write_marker_model(Path(flags["output"]), names=("oak", "ash"), gsd_m=0.1, crown_px=16)
        event = {"event": "finished", "improved": improved, "cut_short": False, "message": "Done.", "options": {}}
        event["held_out"] = {"patches": 2, "trees": 30, "before": 9, "after": 1}
        Path(flags["progress"]).write_text(json.dumps(event) + "\n")

    monkeypatch.setattr(child_process, "run_module", run_module)
    with store.database.open_session() as session:
        task = session.get_one(Task, adaptation["id"])
    adaptation_task.run_adaptation(store, task)


def test_adapted_model_is_private_and_corrections_are_transferred(jobs_only_service, tmp_path, monkeypatch):
    admin, store = jobs_only_service
    user, image = (
        admin.create_user(),
        write_geotiff(tmp_path / "a.tif", draw_markers((640, 640), make_lattice(361)), TRUE_10_CM),
    )
    job = user.run_job(
        files={"file": image.read_bytes(), "plots": make_plots_geojson(all=(0, 0, 63, 63))}, name="grove"
    )
    path = f"/v1/jobs/{job['id']}"
    assert "train extra" in user.request_json("GET", f"{path}/adaptable")["reason"]
    with store.database.open_session() as session:
        session.add(WorkerRow(host="elsewhere", jobs=False, training=True))
    assert "at least 5 checked patches" in user.post("/v1/adaptations", json={"job": job["id"]}).text

    user.request_json("POST", f"{path}/images/0/patches", json={"count": 6})
    for patch in range(1, 7):
        user.request_json("PUT", f"{path}/images/0/patches/{patch}", json={"revision": patch, "state": "checked"})
    assert user.request_json("GET", f"{path}/adaptable") == {"possible": True, "reason": None}
    assert admin.create_user().post("/v1/adaptations", json={"job": job["id"]}).status_code == 404

    no_better = user.request_json("POST", "/v1/adaptations", json={"job": job["id"]})
    assert user.delete(path).status_code == 409
    run_with_stub(store, no_better, False, monkeypatch)
    assert user.wait_for_task("adaptations", no_better)["job"] is None

    better = user.request_json("POST", "/v1/adaptations", json={"job": job["id"]})
    user.request_json("POST", f"{path}/images/0/edits", json={"revision": 7, "edits": [{"op": "remove", "id": 1}]})
    run_with_stub(store, better, True, monkeypatch)
    new = user.wait_for_task("jobs", {"id": user.wait_for_task("adaptations", better)["job"]})
    assert (new["name"], new["adapted_from"], new["count"]) == ("grove (adapted)", job["id"], 360)
    user.request_json("DELETE", path)

    path = f"/v1/jobs/{new['id']}"
    result, review = user.get_result(new).json(), user.request_json("GET", f"{path}/images/0/review")
    assert [patch["trained"] for patch in review["patches"]] == [True] * 6
    assert result["counts"]["oak"] > result["counts"]["red"] > 30, "the checked trees keep the names that they had"
    assert result["plots"][0]["count"] == 360
    assert user.get(f"{path}/images/0/picture?box=0,0,50,50").is_success and user.get(f"{path}/model").is_success
    assert user.get_result(user.run_job(image.read_bytes(), model_of=new["id"])).json()["counts"] == {
        "oak": 361,
        "ash": 0,
    }
    assert [version["reference"] for version in admin.request_json("GET", "/v1/versions")["versions"]] == ["markers@1"]
    assert user.run_job(image.read_bytes())["model"]["name"] == "markers"


def test_the_child_process_reports_its_time_limit_and_its_held_out_test(markers, tmp_path):
    pytest.importorskip("ultralytics")
    image = write_geotiff(tmp_path / "a.tif", draw_markers((640, 640), make_lattice(361)), TRUE_10_CM)
    env = WITH_ADMIN_KEY | {"CROWNCOUNT_ADAPT_MINUTES": 1e-9}
    with Server(tmp_path, "--model", markers, "--workers", 1, env=env) as server:
        client = ApiClient(server, ADMIN_KEY)
        job = client.run_job(image.read_bytes())
        patches = f"/v1/jobs/{job['id']}/images/0/patches"
        client.request_json("POST", patches, json={"count": 5})
        for patch in range(1, 6):
            client.request_json("PUT", f"{patches}/{patch}", json={"revision": patch, "state": "checked"})
        started = client.request_json("POST", "/v1/adaptations", json={"job": job["id"]})
        adaptation = client.wait_for_task("adaptations", started)
    held_out = adaptation["held_out"]
    assert (adaptation["cut_short"], adaptation["improved"], adaptation["job"]) == (True, False, None)
    assert "cut short at its limit" in adaptation["message"] and "started from the bundled" in adaptation["message"]
    assert held_out["counts"]["checked"] == held_out["counts"]["before"] == {"red": held_out["trees"]}
