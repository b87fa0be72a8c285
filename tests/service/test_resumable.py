"""Resumable uploads, tested with the official Python client of tus."""

import io
import socket
from contextlib import nullcontext
from datetime import timedelta

import pytest
from sqlalchemy import select, update
from tusclient.client import TusClient

from crowncount.errors import NotFound
from crowncount.service.settings import Settings
from crowncount.service.store.storage import MissingFile, Storage
from crowncount.service.store.tables import ADMIN_KEY_USER, ResumableUploadRow, Task, utc_now
from crowncount.service.tasks import uploads
from crowncount.service.tasks.cleanup import clean_up_store
from crowncount.service.telemetry.audit import Actor
from tests.support.clients import TRUE_10_CM, ApiClient
from tests.support.images import write_geotiff
from tests.support.models import draw_markers, make_lattice
from tests.support.server import Server, wait_until
from tests.support.stores import run_s3_server

PATCH = {"content-type": "application/offset+octet-stream"}


@pytest.fixture(scope="module")
def raster(tmp_path_factory):
    return write_geotiff(
        tmp_path_factory.mktemp("raster") / "a.tif", draw_markers((640, 640), make_lattice(7)), TRUE_10_CM
    ).read_bytes()


@pytest.fixture
def user(service, admin, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    client = ApiClient(service, admin.create_user().request_json("POST", "/v1/keys", json={"name": "tus"})["key"])
    client.headers["tus-resumable"] = "1.0.0"
    return client


def create_uploader(server, user, content, **options):
    client = TusClient(f"{server.url}/v1/uploads", {"Authorization": user.headers["authorization"]})
    return client.uploader(file_stream=io.BytesIO(content), chunk_size=300_000, **options)


def create_upload(user, size):
    return user.post("/v1/uploads", headers={"upload-length": str(size)})


def start_patch(server, user, path, content_length, content):
    """Begin a PATCH, and leave its connection open."""
    head = PATCH | {"upload-offset": 0, "content-length": content_length, "expect": "100-continue"}
    head |= {name: user.headers[name] for name in ("authorization", "tus-resumable")}
    lines = [f"PATCH {path} HTTP/1.1", "host: localhost", *(f"{name}: {value}" for name, value in head.items())]
    connection = socket.create_connection(("127.0.0.1", server.port), 60)
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + content)
    assert connection.recv(100).startswith(b"HTTP/1.1 100")  # the route has begun to read
    return connection


def test_upload_resumes_on_another_replica_after_kill(service, user, raster, stored_markers):
    with Server(service.log.parent, "--workers", 1, env={"CROWNCOUNT_WORK": "none"}) as killed_replica:
        first = create_uploader(killed_replica, user, raster, metadata={"filename": "杉林.tif"})
        first.upload(stop_at=600_000)
        long = (
            "/v1/"
            + user.post(f"{killed_replica.url}/v1/uploads", headers={"upload-length": "40000000"}).headers["location"]
        )
        with start_patch(killed_replica, user, long, 40_000_000, bytes(35_000_000)):
            wait_until(
                lambda: int(user.head(long).headers["upload-offset"]) >= 32 << 20
            )  # stored before the request ends
            killed_replica.kill()
    user.request_json("DELETE", long)
    upload_id = first.url.rpartition("/")[2]
    early = user.post("/v1/jobs", params={"upload": upload_id})
    assert (early.status_code, "600,000" in early.text) == (409, True)

    second = create_uploader(service, user, raster, url=f"{service.url}/v1/uploads/{upload_id}")
    assert second.offset == 600_000
    second.upload()
    query = {"upload": upload_id, "model": stored_markers}
    assert user.post("/v1/jobs", params=query | {"format": "plots_csv"}).status_code == 422  # and it is still there
    job, repeat = (
        user.request_json("POST", "/v1/jobs", params=query, headers={"idempotency-key": "a"}) for _ in range(2)
    )
    assert [user.wait_for_task("jobs", job)[name] for name in ("id", "name", "count")] == [repeat["id"], "杉林.tif", 7]
    assert user.post("/v1/jobs", params=query).status_code == 409
    assert user.request_json("GET", "/v1/uploads") == {"uploads": []}


def test_failed_job_releases_its_uploads(service, user, raster, stored_markers):
    sent = [create_uploader(service, user, content) for content in (raster, raster, b"no image")]
    for item in sent:
        item.upload()
    ids = [item.url.rpartition("/")[2] for item in sent]
    query = {"as_one": True, "model": stored_markers}
    assert user.wait_for_task("jobs", user.request_json("POST", "/v1/jobs", params=query | {"upload": ids}), "failed")[
        "error"
    ]
    assert len(user.request_json("GET", "/v1/uploads")["uploads"]) == 3
    assert (
        user.wait_for_task("jobs", user.request_json("POST", "/v1/jobs", params=query | {"upload": ids[:2]}))["count"]
        == 7
    )


def test_bytes_received_before_disconnect_are_stored(service, user):
    path = "/v1/" + create_upload(user, 1000).headers["location"]
    start_patch(service, user, path, 1000, bytes(400)).close()
    wait_until(lambda: user.head(path).headers["upload-offset"] == "400")

    def send_chunk(offset, size):
        override = {"upload-offset": str(offset), "x-http-method-override": "PATCH"}
        return user.post(path, content=bytes(size), headers=PATCH | override)

    assert [send_chunk(0, 10).status_code, send_chunk(400, 601).status_code] == [409, 413]
    assert send_chunk(400, 600).headers["upload-offset"] == "1000"


def test_uploads_count_against_the_quota_until_they_are_deleted(user):
    path = "/v1/" + create_upload(user, 15_000_000).headers["location"]
    assert user.request_json("GET", "/v1/capacity")["bytes"] == 15_000_000
    for refused in create_upload(user, 6_000_000), user.post("/v1/jobs", content=bytes(6_000_000)):
        assert (refused.status_code, refused.json()["type"]) == (413, "urn:crowncount:problem:over-quota")
    user.request_json("DELETE", path)
    assert (user.head(path).status_code, create_upload(user, 6_000_000).status_code) == (404, 201)


def test_upload_is_visible_only_to_its_owner(admin, user):
    path = "/v1/" + create_upload(user, 0).headers["location"]
    headers = PATCH | {"tus-resumable": "1.0.0", "upload-offset": "0"}
    assert {admin.request(method, path, headers=headers).status_code for method in ("HEAD", "PATCH", "DELETE")} == {404}
    assert admin.post("/v1/jobs", params={"upload": path.rpartition("/")[2]}).status_code == 404


def test_tus_version_is_advertised_and_enforced(service, user):
    assert ApiClient(service).options("/v1/uploads").headers["tus-extension"] == "creation,expiration,termination"
    refused = user.post("/v1/uploads", headers={"upload-length": "1", "tus-resumable": "0.2.2"})
    assert (refused.status_code, refused.headers["tus-version"], refused.headers["tus-resumable"]) == (
        412,
        "1.0.0",
        "1.0.0",
    )


def test_cleanup_removes_expired_uploads_unless_claimed_by_queued_job(store, tmp_path):
    actor, chunk = Actor(ADMIN_KEY_USER, "owner", False), tmp_path / "piece"
    chunk.write_bytes(b"trees")
    for name in "fresh", "expired", "queued", "cancelled":
        with store.database.open_session() as session:
            uploads.add_upload(
                session, store.settings, actor, ResumableUploadRow(id=name, name=name, tus_metadata="", bytes=5)
            )
        uploads.append_piece(store, name, 0, chunk)
    with store.database.open_session() as session:
        for state, ended_at in ("queued", None), ("cancelled", utc_now()):
            session.add(Task(id=state, kind="job", name="", user_id=actor.id, state=state, ended_at=ended_at))
            uploads.claim_uploads(session, [state], state)
        session.execute(
            update(ResumableUploadRow)
            .where(ResumableUploadRow.id != "fresh")
            .values(expires_at=utc_now() - timedelta(hours=1))
        )
    with pytest.raises(NotFound):
        uploads.get_upload(store, actor, "expired")
    clean_up_store(store)
    with store.database.open_session() as session:
        assert sorted(session.scalars(select(ResumableUploadRow.id))) == ["fresh", "queued"]
        assert uploads.sum_reserved_bytes(session, actor.id) == 5
    assert sorted(key.split("/")[1] for key in store.files.list_sizes("uploads")) == ["fresh", "queued"]
    for _ in range(2):  # as after a crash
        uploads.join_upload(store, "queued", "image")
    assert store.files.read_bytes("image") == b"trees"


@pytest.mark.parametrize("storage", ["local", "bucket"])
def test_overlapping_chunks_are_joined_and_gaps_are_rejected(tmp_path, monkeypatch, storage):
    content, chunk = bytes(range(100)), tmp_path / "piece"

    def upload_chunks(prefix, spans):
        for start, end in spans:
            chunk.write_bytes(content[start:end])
            files.put_piece(prefix, start, chunk)
        files.join_pieces(prefix, len(content), f"{prefix}.joined")
        return files.read_bytes(f"{prefix}.joined")

    with run_s3_server() if storage == "bucket" else nullcontext(({}, None)) as (env, _):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        files = Storage.from_settings(Settings(data_dir=tmp_path))
        assert upload_chunks("whole", [(0, 60), (0, 7), (7, 20), (20, 70), (60, 100)]) == content
        for spans in [(0, 40), (50, 100)], [(0, 99)]:
            with pytest.raises(MissingFile):
                upload_chunks(f"lacking-{len(spans)}", spans)


def test_endpoint_with_trailing_slash_completes_an_upload(service, user, raster):
    client = TusClient(f"{service.url}/v1/uploads/", {"Authorization": user.headers["authorization"]})
    (uploader := client.uploader(file_stream=io.BytesIO(raster))).upload()
    assert user.head(uploader.url).headers["upload-offset"] == str(len(raster))
