"""A store written by commit 358635c opens without loss. write_store.py created it."""

import csv
import json
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
import shapely

from crowncount.service.settings import Settings
from crowncount.service.store.migration import migrate_database
from tests.support.clients import ApiClient
from tests.support.server import Server

# Otherwise cleanup would delete the log entries as the fixture ages.
KEEP_LOGS = {"CROWNCOUNT_HISTORY_DAYS": 36500, "CROWNCOUNT_AUDIT_DAYS": 36500}
NEW_WARNING = "Some plots were only partly imaged"

with zipfile.ZipFile(STORE := Path(__file__).with_name("store.zip")) as _archive:
    ABOUT, QUEUED_IMAGE = json.loads(_archive.read("about.json")), _archive.read("queued.png")
EDITED_JOB_ID = "e" * 32
JOBS = {name: {"id": id} for name, id in ABOUT["jobs"].items()}


def add_release_2_review(settings):
    """Copy the photo's job, with an edit log in the form that 0.2.0 stored."""
    edits = [{"op": "remove", "id": id, "author": "forester", "at": "2026-10-01T08:00:00Z"} for id in (1, 2)]
    tasks = settings.data_dir / "files/tasks"
    shutil.copytree(tasks / JOBS["photo"]["id"], tasks / EDITED_JOB_ID)
    with closing(sqlite3.connect(settings.data_dir / "crowncount.db", autocommit=True)) as database:
        database.execute("CREATE TEMP TABLE copy AS SELECT * FROM tasks WHERE id = ?", [JOBS["photo"]["id"]])
        database.execute("UPDATE copy SET id = ?, outcome = json_set(outcome, '$.revision', 2)", [EDITED_JOB_ID])
        database.execute("INSERT INTO tasks SELECT * FROM copy")
        database.execute("INSERT INTO reviews VALUES (?, 0, ?)", [EDITED_JOB_ID, json.dumps({"edits": edits})])


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with zipfile.ZipFile(STORE) as archive:
        archive.extractall(directory)
    migrate_database(settings := Settings(data_dir=directory / "data"), target="0003")
    add_release_2_review(settings)
    with Server(directory, "--workers", 1, env=KEEP_LOGS | {"CROWNCOUNT_WORKER_TIMEOUT_S": 2}) as server:
        yield server


@pytest.fixture(scope="module")
def forester(upgraded):
    return ApiClient(upgraded, ABOUT["key"])


def select_released_fields(actual, expected):
    """Remove from `actual` the fields and the warning that were added after `expected` was recorded."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        selected = {
            name: select_released_fields(value, expected[name]) for name, value in actual.items() if name in expected
        }
        if isinstance(expected.get("warnings"), list):
            selected["warnings"] = [warning for warning in actual["warnings"] if not warning.startswith(NEW_WARNING)]
        return selected
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        return list(map(select_released_fields, actual, expected, strict=False))
    return actual


def parse_response(text):
    return json.loads(text) if text.startswith("{") else list(csv.DictReader(text.splitlines()))


def test_finished_jobs_return_the_same_responses(forester):
    assert len(ABOUT["answers"]) == 16
    for path, text in ABOUT["answers"].items():
        actual, expected = (
            parse_response(forester.get(path).raise_for_status().content.decode("utf-8-sig")),
            parse_response(text),
        )
        if path.endswith(f"{JOBS['wood']['id']}/summary"):
            expected["images"][0]["warnings"] += 1  # NEW_WARNING
        if path.endswith("layers"):  # outlines are now cut off a little beyond the image
            for plot in actual["plots"] + expected["plots"]:
                plot["rings"] = shapely.clip_by_rect(shapely.Polygon(*plot["rings"]), -1, -1, 400, 304).normalize()
        assert select_released_fields(actual, expected) == expected, path
    assert forester.get_result(JOBS["wood"], format="jpeg").headers["content-type"] == "image/jpeg"


def test_job_without_stored_images_accepts_edits_but_not_patches(forester):
    path = f"/v1/jobs/{JOBS['photo']['id']}/images/0"
    for response in forester.get(f"{path}/picture?box=0,0,9,9"), forester.post(f"{path}/patches", json={}):
        assert (response.status_code, "did not keep its images" in response.text) == (409, True)
    assert (
        forester.request_json("POST", f"{path}/edits", json={"revision": 0, "edits": [{"op": "remove", "id": 1}]})[
            "count"
        ]
        == 3
    )


def test_queued_and_interrupted_jobs_finish(forester):
    assert forester.wait_for_task("jobs", JOBS["queued"])["count"] == 3
    assert forester.wait_for_task("jobs", JOBS["interrupted"])["count"] == 100
    assert forester.get(f"/v1/jobs/{JOBS['queued']['id']}/images/0/picture?box=0,0,9,9").is_success


def test_idempotency_key_from_before_upgrade_returns_same_job(forester):
    repeat = forester.request_json("POST", "/v1/jobs", content=QUEUED_IMAGE, headers={"idempotency-key": "7"})
    assert repeat["id"] == JOBS["queued"]["id"]
    for different in {"content": QUEUED_IMAGE + b"\0"}, {"content": QUEUED_IMAGE, "params": {"iou": 0.1}}:
        assert forester.post("/v1/jobs", headers={"idempotency-key": "7"}, **different).status_code == 409


def test_accounts_models_and_logs_are_preserved(upgraded):
    chief = ApiClient(upgraded).sign_in("chief")
    users = {user["name"]: user["role"] for user in chief.request_json("GET", "/v1/users")["users"]}
    assert users == {"chief": "admin", "forester": "user"}
    assert chief.request_json("POST", "/v1/detect", content=QUEUED_IMAGE)["model"]["name"] == "small"
    assert "model.promote" in [entry["action"] for entry in chief.read_log("actions")]


def test_edit_log_is_preserved_and_can_be_undone(forester):
    path = f"/v1/jobs/{EDITED_JOB_ID}/images/0"
    assert [edit["id"] for edit in forester.request_json("GET", f"{path}/edits")["edits"]] == [1, 2]
    assert forester.request_json("POST", f"{path}/undo", json={"revision": 2})["count"] == 3


def test_old_jobs_can_be_filtered_by_model(forester):
    assert len(forester.request_json("GET", "/v1/jobs?model=small@1")["jobs"]) == len(JOBS) + 1
