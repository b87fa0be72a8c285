"""Periodically deletes expired log entries and sessions, and files that are no longer needed."""

import shutil
import time
from contextlib import suppress
from datetime import timedelta

from sqlalchemy import ColumnElement, delete, func, select, update

from crowncount.service.store import temp_directories
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Credential, EventRow, Inference, LoginAttempt, Task, utc_now
from crowncount.service.tasks import uploads
from crowncount.service.tasks.lifecycle import get_task_prefix, get_temp_prefix, list_unfinished_tasks

CLEANUP_INTERVAL_S = 60
_DELETE_BATCH_SIZE = 10_000  # so that no writer waits long
_GRACE_PERIOD = timedelta(minutes=1)  # long enough for workers to notice that a task has ended
_MAX_DRAFT_AGE = timedelta(hours=6)  # long enough to store the largest upload
_CACHE_TTL_S = 3600  # how long a finished job's images stay on a machine after their last use


def clean_up_store(store: Store) -> None:
    """Run every cleanup. Those that need no database write run first, since they may free a full disk."""
    _clean_up_scratch(store)
    _clean_up_cache(store)
    _clean_up_drafts(store)
    _clean_up_tasks(store)
    uploads.clean_up_uploads(store)
    _clean_up_logs(store)
    store.disk.refill_reserve()


def _clean_up_logs(store: Store) -> None:
    settings = store.settings
    with store.database.open_session() as session:
        session.execute(delete(Credential).where(Credential.kind != "key", Credential.expires_at < utc_now()))
        newest_id = session.scalar(select(func.max(Inference.id))) or 0
    _delete_rows(store, LoginAttempt, LoginAttempt.time < utc_now() - timedelta(days=1))
    _delete_rows(store, EventRow, EventRow.time < utc_now() - timedelta(days=settings.audit_days))
    _delete_rows(store, Inference, Inference.time < utc_now() - timedelta(days=settings.history_days))
    _delete_rows(store, Inference, Inference.id <= newest_id - settings.history_rows)


def _delete_rows(store: Store, table: type[LoginAttempt | EventRow | Inference], expired: ColumnElement[bool]) -> None:
    while True:
        with store.database.open_session() as session:
            if not (ids := session.scalars(select(table.id).where(expired).limit(_DELETE_BATCH_SIZE)).all()):
                return
            session.execute(delete(table).where(table.id.in_(ids)), execution_options={"synchronize_session": False})


def _clean_up_tasks(store: Store) -> None:
    with store.database.open_session() as session:
        ended = session.execute(
            select(Task.id, Task.state).where(~Task.cleaned_up, Task.ended_at < utc_now() - _GRACE_PERIOD)
        ).all()
    for task_id, state in ended:
        store.files.delete_prefix(get_temp_prefix(task_id) if state == "done" else get_task_prefix(task_id))
        is_unchanged = Task.id == task_id, Task.state == state
        with store.database.open_session() as session:
            session.execute(
                delete(Task).where(*is_unchanged)
                if state == "deleted"
                else update(Task).where(*is_unchanged).values(cleaned_up=True)
            )


def _clean_up_drafts(store: Store) -> None:
    """Delete the files of a task whose process was killed during submission, which left a marker but no row."""
    for marker in store.files.list_older_than("drafts", _MAX_DRAFT_AGE):
        task_id = marker.split("/")[1]
        with store.database.open_session() as session:
            accepted = session.scalar(select(Task.id).where(Task.id == task_id))
        if not accepted:
            store.files.delete_prefix(get_task_prefix(task_id))
        store.files.delete_prefix(f"drafts/{task_id}")


def _clean_up_cache(store: Store) -> None:
    cached = list(store.files.cache_directory.glob(get_task_prefix("*")))
    recent = []
    for directory in cached:
        with suppress(FileNotFoundError):  # another worker on this machine has just deleted it
            if time.time() - directory.stat().st_mtime < _CACHE_TTL_S:
                recent.append(directory.name)
    with store.database.open_session() as session:
        # A finished dataset stays cached for as long as an unfinished run or evaluation uses it.
        needed: set[str | None] = set()
        for task in list_unfinished_tasks(session):
            needed |= {task.id, task.spec.get("dataset"), task.spec.get("adapted_from")}
        needed.update(session.scalars(select(Task.id).filter_by(kind="job", state="done").where(Task.id.in_(recent))))
    for directory in cached:
        if directory.name not in needed:
            shutil.rmtree(directory, ignore_errors=True)
    for directory in store.files.cache_directory.glob("models/*"):
        if not store.files.list_sizes(f"models/{directory.name}"):
            shutil.rmtree(directory, ignore_errors=True)


def _clean_up_scratch(store: Store) -> None:
    temp_directories.remove_abandoned_directories(store.files.scratch_root)
    temp_directories.remove_unlocked_directories(store.files.scratch_root)
