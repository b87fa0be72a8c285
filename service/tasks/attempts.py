"""Runs one step of a task inside a DBOS workflow, and decides what each kind of failure means.

- An outage of the database, the bucket or a remote source is waited out.
- An error fails the task.
- A crash of the worker or the engine uses up one attempt. Every attempt is a DBOS checkpoint, so the count survives
  restarts.
"""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dbos import DBOS

from crowncount.errors import CrowncountError, Unavailable
from crowncount.service.errors import DiskFull
from crowncount.service.store.state import Store
from crowncount.service.store.tables import UNFINISHED_STATES, Task
from crowncount.service.tasks import lifecycle
from crowncount.service.tasks.background_engine import BackgroundEngine, EngineCrashed

log = logging.getLogger("crowncount.worker")
_MAX_ENGINE_ATTEMPTS = 3
_MAX_OTHER_ATTEMPTS = 20  # training runs for days, and so meets ordinary restarts
_DISK_RETRY_COUNT, _DISK_RETRY_INTERVAL_S = 6, 5
_ENGINE_EXIT_S = 0.5  # a failed engine rejects requests for a moment before its process exits
_RETRY_FOREVER = {"retries_allowed": True, "interval_seconds": 2, "backoff_rate": 1, "max_attempts": 2**31}
_PROCESS_ID = uuid.uuid4().hex
_CRASHED = "crashed"  # the checkpointed outcome of an attempt that crashed


class StepRunner:
    """Each method calls `function(task, *arguments)` and returns its result, or None once the task has ended."""

    def __init__(self, store: Store) -> None:
        self._store, self._engine_lock = store, _SharedLock()

    def run_step(self, function: Callable[..., Any], task_id: str, *arguments: Any) -> Any:
        outcome = self._run_attempts(_MAX_OTHER_ATTEMPTS, function, task_id, *arguments)
        return self._fail_task(task_id, _MAX_OTHER_ATTEMPTS) if outcome == _CRASHED else outcome

    def run_engine_step(
        self, engine: BackgroundEngine, function: Callable[..., Any], task_id: str, *arguments: Any
    ) -> Any:
        """Run a step that uses the engine.

        A crash interrupts every step that shares the engine, whichever of them caused it. So retries run alone on
        this worker, and only the step that crashes the engine again fails its task.
        """

        def run_when_connected(*function_arguments: Any) -> Any:
            engine.wait_until_connected()
            return function(*function_arguments)

        engine.wait_until_connected()  # before taking the lock, so that retries go first once the engine is back
        with self._engine_lock.acquire_shared():
            outcome = self._run_attempts(1, run_when_connected, task_id, *arguments)
        if outcome != _CRASHED:
            return outcome
        with self._engine_lock.acquire_exclusive():
            outcome = self._run_attempts(_MAX_ENGINE_ATTEMPTS - 1, run_when_connected, task_id, *arguments)
            return self._fail_task(task_id, _MAX_ENGINE_ATTEMPTS) if outcome == _CRASHED else outcome

    def _run_attempts(self, count: int, function: Callable[..., Any], task_id: str, *arguments: Any) -> Any:
        for _ in range(count):
            # On replay this returns the id of the process that started the attempt, and so reveals that it died.
            process_id = DBOS.run_step({"name": "start"}, lambda: _PROCESS_ID)
            options: Any = {"name": "attempt", **_RETRY_FOREVER}
            outcome = DBOS.run_step(options, self._run_attempt, process_id, function, task_id, *arguments)
            if outcome != _CRASHED:
                break
        return outcome

    def _run_attempt(self, process_id: str, function: Callable[..., Any], task_id: str, *arguments: Any) -> Any:
        if process_id != _PROCESS_ID:
            return _CRASHED
        with self._store.database.open_session() as session:
            task = session.get(Task, task_id)
        if task is None or task.state not in UNFINISHED_STATES:
            return None
        outcome = None
        try:
            outcome = _retry_while_disk_full(function, task, *arguments)
        except Unavailable:
            raise
        except (EngineCrashed, MemoryError) as error:
            log.warning("A step crashed with %s.", type(error).__name__, extra={"fields": {"task": task_id}})
            time.sleep(_ENGINE_EXIT_S)
            return _CRASHED
        except CrowncountError as error:
            lifecycle.fail_task(self._store, task_id, str(error))
        except Exception:
            log.exception("Unexpected error", extra={"fields": {"task": task_id}})
            lifecycle.fail_task(self._store, task_id, "An internal error. The worker's log has it under this id.")
        lifecycle.delete_files_if_aborted(self._store, task_id)
        return outcome

    def _fail_task(self, task_id: str, attempt_count: int) -> None:
        def raise_error(_: Task) -> None:
            raise CrowncountError(
                f"The engine or the worker crashed or ran out of memory in each of {attempt_count} attempts. "
                "The worker's log has the details."
            )

        options: Any = {"name": "fail", **_RETRY_FOREVER}
        DBOS.run_step(options, self._run_attempt, _PROCESS_ID, raise_error, task_id)


def _retry_while_disk_full(function: Callable[..., Any], *arguments: Any) -> Any:
    """Wait only briefly for a full disk, since the task's own files may be what fills it."""
    for _ in range(_DISK_RETRY_COUNT):
        try:
            return function(*arguments)
        except DiskFull:
            time.sleep(_DISK_RETRY_INTERVAL_S)
    raise CrowncountError("The service's disk is full. Delete some surveys, and send this one again.")


class _SharedLock:
    """A readers-writer lock. A waiting exclusive holder blocks new shared holders."""

    def __init__(self) -> None:
        self._entry_lock, self._released = threading.Lock(), threading.Condition()
        self._shared_count = 0

    @contextmanager
    def acquire_shared(self) -> Iterator[None]:
        with self._entry_lock, self._released:
            self._shared_count += 1
        try:
            yield
        finally:
            with self._released:
                self._shared_count -= 1
                self._released.notify()

    @contextmanager
    def acquire_exclusive(self) -> Iterator[None]:
        with self._entry_lock:
            with self._released:
                self._released.wait_for(lambda: not self._shared_count)
            yield
