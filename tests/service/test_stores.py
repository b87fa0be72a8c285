"""The same service on each database, and through an outage of it."""

import subprocess
import sys
from concurrent.futures import wait
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from crowncount.errors import BadInput, CrowncountError
from crowncount.service.settings import Settings
from crowncount.service.store.database import Database, get_queue_url
from crowncount.service.store.migration import migrate_database
from crowncount.service.store.state import Store
from crowncount.service.store.tables import ADMIN_KEY_USER, BaseRow, ResumableUploadRow, Task, utc_now
from crowncount.service.tasks import uploads, webhooks
from crowncount.service.telemetry.audit import Actor
from tests.support.clients import ADMIN_KEY, WITH_ADMIN_KEY, ApiClient, list_completed_parts
from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice
from tests.support.server import Server, wait_until
from tests.support.stores import run_mariadb, run_postgres

TILE = encode_image(draw_markers((160, 160), make_lattice(3)))
DATABASES = {"mariadb": run_mariadb, "postgres": run_postgres, "sqlite": lambda: nullcontext(SimpleNamespace(url=""))}


@pytest.fixture(scope="module", params=DATABASES)
def database(request):
    with DATABASES[request.param]() as running:
        yield running


def test_concurrent_migrations_create_expected_tables(database, tmp_path, monkeypatch):
    monkeypatch.setenv("CROWNCOUNT_DATABASE_URL", database.url)
    monkeypatch.setenv("CROWNCOUNT_DATA_DIR", str(tmp_path))
    processes = [subprocess.Popen([sys.executable, "-m", "crowncount", "migrate"]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    with Database(Settings()).engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), BaseRow.metadata) == []


@pytest.mark.parametrize("database", ["mariadb", "postgres"], indirect=True)
def test_accounts_jobs_models_and_logs_survive_outage(database, tmp_path, small_markers, mosaic):
    env = WITH_ADMIN_KEY | {"CROWNCOUNT_DATABASE_URL": database.url, "CROWNCOUNT_JOB_CONCURRENCY": 1}
    with Server(tmp_path, "--workers", 1, env=env | {"CROWNCOUNT_OUTAGE_GRACE_S": 6}) as server:
        admin = ApiClient(server, ADMIN_KEY)
        user, _ = admin.create_user("José 林"), admin.create_user("Jose 林")
        key = user.request_json("POST", "/v1/keys", json={"name": "🌲\0"})
        admin.request_json("POST", f"/v1/versions/{admin.upload_model(small_markers, '松')['id']}/promote")
        script = ApiClient(server, key["key"])
        job = script.request_json("POST", "/v1/jobs", content=mosaic.read_bytes(), params={"name": "🌲" * 200})
        wait_until(lambda: list_completed_parts(server, job))

        database.stop()
        try:
            response = script.post("/v1/detect", content=TILE, headers={"x-request-id": "in-the-outage"})
            assert (response.json()["model"]["name"], response.json()["count"]) == ("松", 3)
            refused = script.get("/v1/jobs")
            assert (refused.status_code, "retry-after" in refused.headers, server.get_status("/readyz")) == (
                503,
                True,
                200,
            )
            wait_until(lambda: script.get("/v1/models").status_code == 503, interval_s=0.2)  # it may have been revoked
            assert admin.request_json("POST", "/v1/detect", content=TILE)["count"] == 3
        finally:
            database.start()

        wait_until(lambda: script.get("/v1/jobs").status_code == 200, interval_s=0.2)
        assert [script.wait_for_task("jobs", job)[name] for name in ("count", "name")] == [3000, "🌲" * 200]
        (entry,) = wait_until(lambda: admin.read_log("inferences", text="in-the-outage"), interval_s=0.2)
        assert (entry["user"], entry["model"], entry["trees"]) == ("josé 林", "松@1", 3)
        assert len(admin.read_log("actions", user="JOSÉ 林", text="🌲?")) == 1
        assert admin.read_log("actions", user="\0", action="\0", text="\0") == []
        assert [item["id"] for item in user.request_json("GET", "/v1/jobs")["jobs"]] == [job["id"]]
        user.request_json("DELETE", f"/v1/keys/{key['id']}")
        wait_until(lambda: script.get("/v1/models").status_code == 401)


@pytest.mark.parametrize("database", ["mariadb", "postgres"], indirect=True)
def test_uploads_and_webhooks_work_on_database_servers(database, tmp_path, receiver):
    migrate_database(settings := Settings(data_dir=tmp_path, database_url=database.url, webhook_hosts="127.0.0.1"))
    store, actor, piece = Store(settings), Actor(ADMIN_KEY_USER, "owner", False), tmp_path / "piece"
    piece.write_bytes(b"trees")
    with store.database.open_session() as session:
        uploads.add_upload(session, settings, actor, ResumableUploadRow(id="a", name="🌲", tus_metadata="", bytes=10))
    assert [uploads.append_piece(store, "a", offset, piece).received_bytes for offset in (0, 5, 0)] == [5, 10, 10]
    with store.database.open_session() as session:
        assert (
            uploads.sum_reserved_bytes(session, actor.id)
            == uploads.get_completed_uploads(session, actor, ["a"])[0].bytes
            == 10
        )
        session.add(Task(id="ended", kind="job", name="", user_id=actor.id, state="cancelled", ended_at=utc_now()))
        uploads.claim_uploads(session, ["a"], "ended")
        webhooks.add_webhook(session, "ended", receiver.url)
    uploads.clean_up_uploads(store)
    assert not store.files.list_sizes("uploads")
    sender = webhooks.WebhookSender(store)
    sender.send_due_webhooks()
    wait(sender._sending)
    assert b"job.cancelled" in receiver.received[0].body
    store.database.engine.dispose()


def test_database_of_another_release_is_rejected(tmp_path):
    settings = Settings(data_dir=tmp_path)
    with pytest.raises(CrowncountError, match="Run `crowncount migrate`"):
        migrate_database(settings, allowed=False)
    migrate_database(settings)
    with Database(settings).engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'later'")
    with pytest.raises(CrowncountError, match="a later release"):
        migrate_database(settings)


@pytest.mark.parametrize(
    "settings",
    [{"database_url": url} for url in ("hunter2", "oracle://a:hunter2@b/c", "sqlite://", "mysql://a:hunter2@b:port/c")]
    + [{"queue_url": "mysql://a:hunter2@b/c"}],
)
def test_invalid_url_error_omits_password(settings):
    with pytest.raises(BadInput, match=r"CROWNCOUNT_\w+_URL") as raised:
        get_queue_url(Settings(**settings))
    assert "hunter2" not in str(raised.value)
