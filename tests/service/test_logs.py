"""The three logs: recording, filtering, export and retention."""

import csv
import io
from datetime import timedelta

from sqlalchemy import select

from crowncount.service.settings import Settings
from crowncount.service.store.migration import migrate_database
from crowncount.service.store.state import Store
from crowncount.service.store.tables import ADMIN_KEY_USER, EventRow, Inference, Task, utc_now
from crowncount.service.tasks.cleanup import clean_up_store
from tests.support.clients import ApiClient
from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice
from tests.support.server import wait_until


def test_detections_are_logged_with_user_and_outcome(service, admin, stored_markers):
    user = admin.create_user()
    ApiClient(service).post("/v1/detect", content=b"", headers={"x-request-id": "a-stranger"})
    for content in (*(encode_image(draw_markers((640, 640), make_lattice(count))) for count in (1, 2, 3)), b"text"):
        user.post("/v1/detect", content=content, params={"model": stored_markers})
    wait_until(lambda: len(admin.read_log("inferences", user=user.name)) == 4)
    good = admin.read_log("inferences", user=user.name, status=200, text="MARKERS")
    assert sorted((entry["model"], entry["trees"]) for entry in good) == [(stored_markers, n) for n in (1, 2, 3)]
    assert "not an image" in admin.read_log("inferences", user=user.name, status=415)[0]["detail"]
    assert admin.read_log("inferences", text="a-stranger") == []


def test_actions_are_filtered_paged_and_exported_with_formulas_escaped(admin):
    user, start_time = admin.create_user(), utc_now()
    for name in ("=1+1", "100% 松", "a_b", "axb"):
        user.request_json("POST", "/v1/keys", json={"name": name})

    def list_subjects(**filters):
        return [entry["subject"].partition(" (")[0] for entry in admin.read_log("actions", user=user.name, **filters)]

    assert (
        list_subjects(action="key") == list_subjects(since=start_time.isoformat()) == ["axb", "a_b", "100% 松", "=1+1"]
    )
    assert (
        list_subjects(text="%"),
        list_subjects(text="' OR 1=1 --"),
        list_subjects(until=start_time.isoformat()),
    ) == (
        ["100% 松"],
        [],
        [""],
    )
    assert (
        list_subjects(text="KEY.CR") == list_subjects(action="key")
        and list_subjects(text="127.0.0.1") == list_subjects()
    )
    first = admin.request_json("GET", "/v1/logs/actions", params={"user": user.name, "limit": 3})
    assert {"key.create", "user.create"} <= set(first["actions"])
    assert list_subjects(before=first["next"]) == ["=1+1", ""]

    export = admin.get("/v1/logs/actions", params={"user": user.name, "action": "key", "format": "csv", "limit": 1})
    rows = list(csv.DictReader(io.StringIO(export.content.decode("utf-8-sig"))))
    assert [row["subject"].partition(" (")[0] for row in rows] == ["axb", "a_b", "100% 松", "'=1+1"]
    assert user.name in admin.read_log("actions", action="log.export")[0]["detail"]


def test_cleanup_removes_only_expired_data(tmp_path):
    migrate_database(settings := Settings(data_dir=tmp_path, history_days=2, history_rows=3, audit_days=10))
    store, ago = Store(settings), lambda days: utc_now() - timedelta(days=days)
    with store.database.open_session() as session:
        text_fields = dict.fromkeys(("user", "detail", "address"), "")
        session.add_all(
            EventRow(time=ago(days), log="actions", action="", subject=str(days), **text_fields) for days in (11, 9)
        )
        for number, days in enumerate((1, 1, 3, 0)):
            session.add(Inference(time=ago(days), model="", status=200, request_id=str(number), **text_fields))
        for state in ("running", "done", "cancelled", "deleted"):
            ended_at = None if state == "running" else ago(1)
            session.add(Task(id=state, kind="job", user_id=ADMIN_KEY_USER, name="", state=state, ended_at=ended_at))
            for key in ("work/image", "result"):
                store.files.write_bytes(f"tasks/{state}/{key}", b"")
    clean_up_store(store)
    with store.database.open_session() as session:
        assert session.scalars(select(EventRow.subject)).all() == ["9"]
        assert session.scalars(select(Inference.request_id).order_by(Inference.id)).all() == ["1", "3"]
        assert set(session.scalars(select(Task.id))) == {"running", "done", "cancelled"}
    assert set(store.files.list_sizes("tasks")) == {
        "tasks/running/work/image",
        "tasks/running/result",
        "tasks/done/result",
    }
