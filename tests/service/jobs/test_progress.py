"""Parts that report their progress, and stop when their job has ended or its disk is full."""

import pytest

from crowncount.errors import CrowncountError
from crowncount.service.errors import DiskFull
from crowncount.service.settings import Settings
from crowncount.service.store.migration import migrate_database
from crowncount.service.store.state import Store
from crowncount.service.store.tables import ADMIN_KEY_USER, Task
from crowncount.service.tasks import attempts, lifecycle, progress
from crowncount.service.telemetry.audit import Actor


def test_fractions_add_up_and_deleted_job_stops_without_leaving_files(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_FLUSH_INTERVAL_S", -1)
    migrate_database(settings := Settings(data_dir=tmp_path))
    store, owner = Store(settings), Actor(ADMIN_KEY_USER, "admin-key", admin=True)
    with store.database.open_session() as session:
        job = lifecycle.add_task(session, owner, Task(kind="job", name="mosaic"))
    first, second = progress.TaskProgress(store, job.id), progress.TaskProgress(store, job.id)
    stored_progress = []
    for part in first, second, first:
        part.add_fraction(0.4)
        part.check_cancelled()
        with store.database.open_session() as session:
            stored_progress.append(session.get_one(Task, job.id).progress)
    assert stored_progress == pytest.approx([0.396, 0.792, 0.99])

    lifecycle.delete_task(store, owner, "job", job.id)
    store.files.write_bytes(key := f"{lifecycle.get_task_prefix(job.id)}/pictures/0.jpg", b"written late")
    with pytest.raises(CrowncountError, match="has ended"):
        second.check_cancelled()
    lifecycle.delete_files_if_aborted(store, job.id)
    assert not store.files.has_file(key)


def test_step_retries_on_full_disk_and_then_fails(monkeypatch):
    monkeypatch.setattr(attempts, "_DISK_RETRY_INTERVAL_S", 0)

    def raise_next_error(errors):
        if errors:
            raise errors.pop()
        return "done"

    assert attempts._retry_while_disk_full(raise_next_error, [DiskFull()] * 2) == "done"
    with pytest.raises(CrowncountError, match="disk is full") as raised:
        attempts._retry_while_disk_full(raise_next_error, [DiskFull()] * 100)
    assert not isinstance(raised.value, DiskFull), "the queue would retry DiskFull indefinitely"
