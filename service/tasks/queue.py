"""The task queue. DBOS decides which tasks run, on which worker and in what order, and recovers them after a crash.

A task's row holds its request and its outcome. The row is also an outbox: submitting a task is one transaction in the
store, which may be MySQL, and a worker then enqueues it as a workflow. Every queue is partitioned by user, so one
user's backlog occupies only that user's slots.
"""

import itertools
import logging
import pkgutil
import sqlite3
from collections import deque
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from functools import partial
from typing import Any

from dbos import DBOS, DBOSPortableJSONSerializer, SetEnqueueOptions, SetWorkflowID, WorkflowHandle
from dbos import error as dbos_errors
from sqlalchemy import func, or_, select, update
from sqlalchemy.exc import DBAPIError

from crowncount.errors import CrowncountError, Unavailable
from crowncount.service.processes.topology import Topology
from crowncount.service.settings import Settings
from crowncount.service.store.database import get_queue_url
from crowncount.service.store.state import Store
from crowncount.service.store.tables import UNFINISHED_STATES, Task, WorkerRow, utc_now
from crowncount.service.tasks import lifecycle
from crowncount.service.tasks.attempts import StepRunner
from crowncount.service.tasks.background_engine import BackgroundEngine
from crowncount.service.tasks.heartbeat import WorkerHeartbeat
from crowncount.service.tasks.jobs import steps
from crowncount.service.tasks.kinds import TASK_KINDS

# DBOS replays a workflow only under the version that started it, so raise this when the steps change. It is part of
# each workflow's id, which makes unfinished tasks start again under the new version.
_STEPS_VERSION = "3"
_MAX_RUNNING_JOBS = 64  # on one worker; a job's own workflow mostly waits for its parts
_USERS_AT_FULL_CONCURRENCY = 3  # on one worker; more users than this share the same number of slots
_MAX_QUEUED_PARTS = 128  # of one job: enough for many workers, and few enough to enqueue and cancel quickly
_ENQUEUE_BATCH_SIZE = 50
_POLL_INTERVAL_S, _RESULT_POLL_INTERVAL_S = 0.25, 0.1
_WORKFLOW_RETENTION = timedelta(minutes=1)  # DBOS reports an error if a workflow is deleted while a step still runs


def migrate_queue(settings: Settings) -> None:
    _configure_dbos_logging()
    try:
        DBOS.migrate(get_queue_url(settings).render_as_string(hide_password=False))
    except (DBAPIError, dbos_errors.DBOSException) as error:
        raise CrowncountError(f"The job queue's database cannot be used: {getattr(error, 'orig', error)}") from error


class WorkflowQueue:
    def __init__(self, store: Store, heartbeat: WorkerHeartbeat, topology: Topology) -> None:
        self._store, self._heartbeat, self._topology, self._steps = store, heartbeat, topology, StepRunner(store)
        _configure_dbos(store.settings, heartbeat.id)
        self._workflows = {kind: self._register_task_workflow(kind) for kind in heartbeat.task_kinds}
        queues = _list_queue_limits(store.settings, heartbeat)
        DBOS.listen_queues(list(queues))
        DBOS.launch()
        for name, limits in queues.items():
            DBOS.register_queue(name, **limits)
        # The queue may have been lost, restored or upgraded since this worker last ran. Enqueuing twice is harmless.
        with store.database.open_session() as session:
            enqueued_here = update(Task).where(Task.worker == heartbeat.id, Task.state.in_(UNFINISHED_STATES))
            session.execute(enqueued_here.values(worker=None))

    def enqueue_new_tasks(self) -> None:
        """Enqueue the tasks that no live worker has enqueued, taking each user's oldest in turn."""
        is_new = (
            Task.state.in_(UNFINISHED_STATES),
            Task.kind.in_(self._workflows),
            or_(Task.worker.is_(None), Task.worker.not_in(select(WorkerRow.id))),
        )
        rank = func.row_number().over(partition_by=Task.user_id, order_by=Task.created_at)
        query = select(Task.id, Task.kind, Task.user_id).where(*is_new).order_by(rank).limit(_ENQUEUE_BATCH_SIZE)
        with self._store.database.open_session() as session:
            tasks = session.execute(query).all()
        for task_id, kind, user_id in tasks:
            with self._store.database.open_session() as session:
                claim = update(Task).where(Task.id == task_id, *is_new).values(worker=self._heartbeat.id)
                if session.execute(claim).rowcount:  # type: ignore[attr-defined]
                    workflow_id = f"{task_id}-v{_STEPS_VERSION}"
                    with SetWorkflowID(workflow_id), SetEnqueueOptions(queue_partition_key=str(user_id)):
                        DBOS.enqueue_workflow(TASK_KINDS[kind].queue, self._workflows[kind], task_id, user_id)
        for kind in {task.kind for task in tasks}:
            DBOS.wake_queue(TASK_KINDS[kind].queue)

    def recover_lost_workflows(self) -> None:
        running = DBOS.list_workflows(status="PENDING", load_input=False, load_output=False)
        live_ids = self._heartbeat.list_live_worker_ids()  # read second, so that a new worker is never taken for lost
        DBOS.recover_workflows(list({workflow.executor_id or "" for workflow in running} - live_ids))

    def delete_old_workflows(self) -> None:
        """Delete the workflows that have ended, and those of earlier versions, which can never run."""
        list_tasks = partial(DBOS.list_workflows, has_parent=False, load_input=False, load_output=False)
        ended = list_tasks(app_version=_STEPS_VERSION, completed_before=(utc_now() - _WORKFLOW_RETENTION).isoformat())
        for workflow in ended:
            if workflow.status != "SUCCESS":
                task_id = workflow.workflow_id.partition("-")[0]
                lifecycle.fail_task(self._store, task_id, "An internal error. The worker's log has it under this id.")
        for workflow in ended + list_tasks(app_version=list(map(str, range(int(_STEPS_VERSION))))):
            DBOS.delete_workflow(workflow.workflow_id, delete_children=True)

    def _register_task_workflow(self, kind: str) -> Callable[[str, int], None]:
        if (function_path := TASK_KINDS[kind].function_path) is None:
            return self._register_job_workflow()
        function = partial(pkgutil.resolve_name(f"{__package__}.{function_path}"), self._store)

        @DBOS.workflow(name=kind, max_recovery_attempts=None)
        def run_task(task_id: str, user_id: int) -> None:
            self._steps.run_step(function, task_id)

        return run_task

    def _register_job_workflow(self) -> Callable[[str, int], None]:
        engine = BackgroundEngine(self._topology)
        runner, run_engine_step = steps.JobRunner(self._store, engine), partial(self._steps.run_engine_step, engine)

        @DBOS.workflow(name="batch", max_recovery_attempts=None)
        def run_batch(job_id: str, image_indexes: list[int]) -> Any:
            return run_engine_step(runner.survey_batch, job_id, image_indexes)

        @DBOS.workflow(name="part", max_recovery_attempts=None)
        def run_part(job_id: str, image_index: int, part_index: int) -> Any:
            return run_engine_step(runner.survey_part, job_id, image_index, part_index)

        @DBOS.workflow(name="job", max_recovery_attempts=None)
        def run_job(job_id: str, user_id: int) -> None:
            batches = self._steps.run_step(runner.plan_batches, job_id) or ()
            waiting: deque[tuple[Callable[..., Any], list[Any]]] = deque((run_batch, [batch]) for batch in batches)
            queued: deque[WorkflowHandle[Any]] = deque()
            # Among one user's jobs, every first part precedes any second part, so a photo does not wait for a mosaic.
            priorities = itertools.count(1)
            while waiting or queued:
                while waiting and len(queued) < _MAX_QUEUED_PARTS:
                    workflow, arguments = waiting.popleft()
                    with SetEnqueueOptions(priority=next(priorities), queue_partition_key=str(user_id)):
                        queued.append(DBOS.enqueue_workflow("parts", workflow, job_id, *arguments))
                DBOS.wake_queue("parts")
                parts = queued.popleft().get_result(polling_interval_sec=_RESULT_POLL_INTERVAL_S)
                if parts is None:  # the job has failed or was cancelled
                    DBOS.cancel_workflows([handle.workflow_id for handle in queued])
                    return
                waiting.extend((run_part, arguments) for arguments in parts)
            run_engine_step(runner.finish_job, job_id)

        return run_job


def _list_queue_limits(settings: Settings, heartbeat: WorkerHeartbeat) -> dict[str, dict[str, Any]]:
    """Return the arguments of `DBOS.register_queue` for each queue that this worker serves."""
    queues: dict[str, dict[str, Any]] = {
        TASK_KINDS[kind].queue: {"worker_concurrency": 1, "partition_worker_concurrency": 1}
        for kind in heartbeat.task_kinds
    }
    if heartbeat.runs_jobs:
        queues["jobs"] = {
            "worker_concurrency": _MAX_RUNNING_JOBS,
            "partition_concurrency": settings.quota_jobs,
            "partition_worker_concurrency": min(2 * settings.job_concurrency, settings.quota_jobs, _MAX_RUNNING_JOBS),
            "polling_interval_sec": _POLL_INTERVAL_S,
        }
        queues["parts"] = {
            "worker_concurrency": _USERS_AT_FULL_CONCURRENCY * settings.job_concurrency,
            "partition_worker_concurrency": settings.job_concurrency,
            "polling_interval_sec": _POLL_INTERVAL_S,
        }
    return queues


def _configure_dbos(settings: Settings, worker_id: str) -> None:
    url = get_queue_url(settings)
    if is_sqlite := url.get_backend_name() == "sqlite":
        with closing(sqlite3.connect(str(url.database), timeout=30)) as connection:
            connection.execute("PRAGMA journal_mode=WAL")  # so that polling never blocks a checkpoint
    DBOS.destroy(destroy_registry=True)  # in case an earlier launch failed
    _configure_dbos_logging()
    DBOS(
        config={
            "name": "crowncount",
            "system_database_url": url.render_as_string(hide_password=False),
            "application_version": _STEPS_VERSION,
            "executor_id": worker_id,
            "serializer": DBOSPortableJSONSerializer(),
            "run_migrations": settings.migrate_on_start or is_sqlite,
            "sys_db_pool_size": 8,
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )


def _configure_dbos_logging() -> None:
    logger = logging.getLogger("dbos")
    logger.handlers, logger.propagate = [logging.NullHandler()], True
    logger.setLevel(logging.WARNING)
    logger.addFilter(_filter_expected_errors)


def _filter_expected_errors(record: logging.LogRecord) -> bool:
    """Log an outage without its traceback, and omit the reports about the parts of a cancelled job."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, Unavailable):
        record.msg, record.args, record.exc_info = "A task is waiting. %s", (error,), None
    return "was cancelled" not in f"{record.msg} {error}"
