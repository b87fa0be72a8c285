"""Full disks, and what killed processes leave behind."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from crowncount.service.store.tables import ADMIN_KEY_USER, Task
from crowncount.service.store.temp_directories import remove_abandoned_directories
from crowncount.service.tasks.cleanup import clean_up_store
from loadtest.faults.programs import mount_tmpfs
from tests.support.clients import ADMIN_KEY, WITH_ADMIN_KEY, ApiClient
from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice
from tests.support.server import Server, wait_until
from tests.support.stores import require_dependency

TILE = encode_image(draw_markers((640, 640), make_lattice(3)))


@pytest.fixture
def disk(tmp_path_factory):
    require_dependency(os.geteuid() == 0, "root, to mount a small disk")
    with mount_tmpfs(directory := tmp_path_factory.mktemp("d"), 40):
        yield directory


def fill_disk(disk):
    with (disk / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(1 << 20))


def test_full_disk_allows_process_restart_and_job_deletion(tmp_path, disk, markers):
    env = WITH_ADMIN_KEY | {"CROWNCOUNT_DATA_DIR": disk / "data", "TMPDIR": disk, "CROWNCOUNT_WORK": "none"}
    with Server(tmp_path, "--model", markers, "--workers", 1, env=env) as server:
        admin = ApiClient(server, ADMIN_KEY)
        large, small = (admin.request_json("POST", "/v1/jobs", content=TILE + bytes(size)) for size in (9_000_000, 0))
        wait_until((disk / "data/reserve").exists)
        assert admin.request_json("POST", "/v1/detect", content=TILE)["count"] == 3
        fill_disk(disk)
        assert admin.post("/v1/jobs", content=TILE).json()["type"] == "urn:crowncount:problem:disk-full"

        (http_process,) = server.find_children("http")
        http_process.kill()
        wait_until(lambda: not http_process.is_running())
        server.wait_until_ready()
        assert admin.request_json("POST", "/v1/detect", content=TILE)["count"] == 3
        assert server.read_metric("crowncount_requests_total", status="200") == 2

        fill_disk(disk)
        assert admin.request_json("POST", f"/v1/jobs/{small['id']}/cancel")["state"] == "cancelled"
        fill_disk(disk)
        admin.request_json("DELETE", f"/v1/jobs/{large['id']}")
        assert admin.post("/v1/jobs", content=TILE).status_code == 202

        remove_abandoned_directories(disk, "crowncount-run-")  # as each start does
        (directory,) = disk.glob("crowncount-run-*")
        server.kill()
        remove_abandoned_directories(disk, "crowncount-run-")
        assert not directory.exists()


def test_cleanup_removes_only_abandoned_scratch_directories(store):
    script = """if True:
        import os, pathlib, sys
        from crowncount.service.store.temp_directories import open_locked_directory
        with open_locked_directory(pathlib.Path(sys.argv[1])) as directory:
            (directory / "upload").touch()
            os._exit(1)
    """
    with store.files.open_scratch_directory() as live:
        subprocess.run([sys.executable, "-c", script, store.files.scratch_root])
        (live / "upload").touch()
        assert len(list(store.files.scratch_root.rglob("upload"))) == 2
        clean_up_store(store)
        assert list(store.files.scratch_root.rglob("upload")) == [live / "upload"]


def test_cleanup_removes_files_of_interrupted_submission(store):
    for name in "killed", "accepted", "arriving", "unmarked":
        store.files.write_bytes(f"tasks/{name}/image", b"")
    for name, age_s in ("killed", 86400), ("accepted", 86400), ("arriving", 0):
        store.files.write_bytes(f"drafts/{name}/begun", b"")
        os.utime(store.files.get_local_path(f"drafts/{name}/begun"), (time.time() - age_s,) * 2)
    with store.database.open_session() as session:
        session.add(Task(id="accepted", kind="job", name="", user_id=ADMIN_KEY_USER))
    clean_up_store(store)
    assert sorted(key.split("/")[1] for key in store.files.list_sizes("tasks")) == ["accepted", "arriving", "unmarked"]
    assert list(store.files.list_sizes("drafts")) == ["drafts/arriving/begun"]


def test_cleanup_removes_cached_copy_of_deleted_model(store):
    store.files.write_bytes("models/kept/model.onnx", b"")
    for name in "kept", "deleted":
        (store.files.cache_directory / "models" / name).mkdir(parents=True)
    clean_up_store(store)
    assert [directory.name for directory in store.files.cache_directory.glob("models/*")] == ["kept"]
