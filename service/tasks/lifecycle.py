"""Creates, ends and deletes task records. A task that is done, failed or cancelled never runs again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from uuid import uuid4

from sqlalchemy import exists, select, update
from sqlalchemy.orm import Session

from crowncount.errors import Conflict, NotFound, Unavailable
from crowncount.service.errors import DiskFull, NotDone
from crowncount.service.settings import Settings
from crowncount.service.store.state import Store
from crowncount.service.store.tables import UNFINISHED_STATES, State, Task, WorkerRow, utc_now
from crowncount.service.tasks import uploads
from crowncount.service.tasks.kinds import TASK_KINDS
from crowncount.service.telemetry.audit import Actor, record_training_event
from crowncount.service.telemetry.store_metrics import JOB_DURATION, TASKS_ENDED

_RETRY_AFTER_S = 2


def get_task_prefix(task_id: str) -> str:
    return f"tasks/{task_id}"


def get_temp_prefix(task_id: str) -> str:
    """Return the prefix of the files that are needed only until the task ends."""
    return f"{get_task_prefix(task_id)}/work"


def format_task_label(task: Task) -> str:
    return f"{task.name} ({task.id})"


@contextmanager
def reserve_task_id(store: Store) -> Iterator[str]:
    """Yield an id under which to store a new task's files, and delete those files if the block raises.

    If the process is killed meanwhile, a marker under drafts/ lets the periodic cleanup find the files.
    """
    task_id = uuid4().hex
    store.files.write_bytes(f"drafts/{task_id}/begun", b"")
    try:
        yield task_id
    except Exception as error:
        # In an outage a commit may succeed although its reply is lost, so the files are left for cleanup to judge.
        if isinstance(error, DiskFull) or not isinstance(error, Unavailable):
            store.files.delete_prefix(get_task_prefix(task_id))
            store.files.delete_prefix(f"drafts/{task_id}")
        raise
    with suppress(Unavailable):
        store.files.delete_prefix(f"drafts/{task_id}")


def add_task(session: Session, actor: Actor, task: Task) -> Task:
    task.user_id = actor.id
    session.add(task)
    session.flush()
    session.refresh(task)
    actor.record_action(session, f"{task.kind}.create", format_task_label(task))
    return task


def get_task(session: Session, actor: Actor, kind: str, task_id: str) -> Task:
    """Return the task, or raise NotFound if it is missing, deleted or another user's."""
    task = session.get(Task, task_id)
    if task is None or task.kind != kind or task.state == "deleted" or not (actor.admin or task.user_id == actor.id):
        raise NotFound(f"There is no such {kind}. It may have been deleted.")
    return task


def check_done(task: Task) -> None:
    """Raise unless the task has a result."""
    reason = f"The {task.kind} has no result: its state is {task.state}."
    if task.state in UNFINISHED_STATES:
        raise NotDone(reason, _RETRY_AFTER_S)
    if task.state != "done":
        raise Conflict(f"{reason} {task.error}" if task.error else reason)


def list_unfinished_tasks(session: Session) -> list[Task]:
    return list(session.scalars(select(Task).where(Task.state.in_(UNFINISHED_STATES))))


def has_unfinished_tasks(store: Store, kinds: Sequence[str]) -> bool:
    with store.database.open_session() as session:
        return bool(session.scalar(select(exists().where(Task.state.in_(UNFINISHED_STATES), Task.kind.in_(kinds)))))


def list_live_workers(session: Session, settings: Settings) -> Sequence[WorkerRow]:
    cutoff = utc_now() - timedelta(seconds=settings.worker_timeout_s)
    return session.scalars(select(WorkerRow).where(WorkerRow.seen_at > cutoff)).all()


def update_task(session: Session, task_id: str, **values: Any) -> bool:
    """Update an unfinished task. Returns False if the task has already ended."""
    changed = session.execute(update(Task).where(Task.id == task_id, Task.state.in_(UNFINISHED_STATES)).values(values))
    return bool(changed.rowcount)  # type: ignore[attr-defined]


def mark_running(store: Store, task_id: str, **values: Any) -> bool:
    with store.database.open_session() as session:
        return update_task(session, task_id, state="running", **values)


def end_task(session: Session, task: Task, state: State, **values: Any) -> bool:
    """Give an unfinished task its final state. Returns False if the task has already ended."""
    final_values: dict[str, Any] = {"state": state, "ended_at": utc_now(), "bytes": 0}
    if state == "done":
        final_values["progress"] = 1.0
    ended = update_task(session, task.id, **final_values | values)
    TASKS_ENDED.labels(task.kind, state).inc(ended)
    if ended and task.kind == "job":
        JOB_DURATION.labels(state).observe((utc_now() - task.created_at).total_seconds())
    if ended and TASK_KINDS[task.kind].needs_train_extra:
        record_training_event(
            session, task.user.name, f"{task.kind}.{state}", format_task_label(task), values.get("error", "")
        )
    return ended


def fail_task(store: Store, task_id: str, error: str) -> None:
    store.disk.release_reserve()
    with store.database.open_session() as session:
        if (task := session.get(Task, task_id)) and end_task(session, task, "failed", error=error):
            uploads.release_uploads(session, store.settings, task_id)


def delete_files_if_aborted(store: Store, task_id: str) -> None:
    """Delete the files of a task that has ended without a result, including any that a worker wrote late."""
    with store.database.open_session() as session:
        state = session.scalar(select(Task.state).filter_by(id=task_id))
    if state not in (*UNFINISHED_STATES, "done"):
        store.files.delete_prefix(get_task_prefix(task_id))


def cancel_task(store: Store, actor: Actor, kind: str, task_id: str) -> Task:
    store.disk.release_reserve()
    with store.database.open_session() as session:
        task = get_task(session, actor, kind, task_id)
        if end_task(session, task, "cancelled"):
            actor.record_action(session, f"{kind}.cancel", format_task_label(task))
        session.refresh(task)
        if task.state != "cancelled":
            raise Conflict(f"The {kind} cannot be cancelled: it has ended, and is {task.state}.")
    store.files.delete_prefix(get_task_prefix(task_id))
    return task


def delete_task(store: Store, actor: Actor, kind: str, task_id: str) -> None:
    """Mark the task as deleted. Its row stays until cleanup has removed any files that a worker wrote late."""
    store.disk.release_reserve()
    database = store.database
    with database.open_session() if TASK_KINDS[kind].is_per_user else database.open_exclusive_session() as session:
        task = get_task(session, actor, kind, task_id)
        for other in list_unfinished_tasks(session):
            if task.id in (other.spec.get("dataset"), other.spec.get("adapted_from"), other.spec.get("job")):
                raise Conflict(f"The {kind} is in use by the {other.kind} '{other.name}'.")
        has_failed = task.state == "failed"
        task.state, task.ended_at = "deleted", utc_now()
        task.bytes, task.idempotency_key, task.cleaned_up = 0, None, False
        actor.record_action(session, f"{kind}.delete", format_task_label(task))
    store.files.delete_prefix(get_task_prefix(task_id))
    if has_failed:  # its uploads were released for another attempt
        for image in task.spec.get("images", ()):
            if image.get("resumable"):
                uploads.delete_if_open(store, task.user_id, image["digest"])
