"""The progress of a task whose parts run concurrently, each adding its own fraction."""

import threading
import time
from contextlib import suppress

from sqlalchemy import case

from crowncount.errors import CrowncountError, Unavailable
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Task
from crowncount.service.tasks import lifecycle

_FLUSH_INTERVAL_S = 0.4
_MAX_UNFINISHED_PROGRESS = 0.99


class TaskProgress:
    def __init__(self, store: Store, task_id: str) -> None:
        self._store, self._task_id = store, task_id
        self._unflushed = 0.0
        self._lock = threading.Lock()
        self._flushed_at = time.monotonic()

    def add_fraction(self, fraction: float) -> None:
        """Record that this fraction of the whole task is done. It does no I/O, and any thread may call it."""
        with self._lock:
            self._unflushed += fraction * _MAX_UNFINISHED_PROGRESS

    def check_cancelled(self) -> None:
        """Call `flush_progress` if it is due. This is cheap enough to call often."""
        if time.monotonic() - self._flushed_at > _FLUSH_INTERVAL_S:
            self.flush_progress()

    def flush_progress(self) -> None:
        """Store the recorded progress. Raises CrowncountError if the task has failed, or was cancelled or deleted."""
        # A part that runs again after a crash adds its fraction again, so the sum is capped.
        increment = self._unflushed
        total = Task.progress + increment
        progress = case((total < _MAX_UNFINISHED_PROGRESS, total), else_=_MAX_UNFINISHED_PROGRESS)
        with suppress(Unavailable):  # work continues through a database outage
            if not lifecycle.mark_running(self._store, self._task_id, progress=progress):
                raise CrowncountError("The task has ended.")
            with self._lock:
                self._unflushed -= increment
        self._flushed_at = time.monotonic()
