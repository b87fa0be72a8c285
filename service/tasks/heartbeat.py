"""Tracks which workers are alive. DBOS recovers a lost worker's workflows, but must be told which worker is lost."""

import itertools
import logging
import socket
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from importlib.util import find_spec

from filelock import FileLock, Timeout
from sqlalchemy import delete, select

from crowncount.service.store.state import Store
from crowncount.service.store.tables import WorkerRow, utc_now
from crowncount.service.tasks.kinds import TASK_KINDS

log = logging.getLogger("crowncount.worker")


class WorkerHeartbeat:
    def __init__(self, store: Store) -> None:
        self._database, settings = store.database, store.settings
        self._timeout_s = settings.worker_timeout_s
        self.interval_s = self._timeout_s / 6
        self.runs_jobs = settings.work in ("all", "jobs")
        self.runs_training = settings.work in ("all", "training") and find_spec("ultralytics") is not None
        self.task_kinds = [
            name
            for name, kind in TASK_KINDS.items()
            if (self.runs_training if kind.needs_train_extra else self.runs_jobs)
        ]
        self._sent_at = self._connected_since = -float("inf")
        # A restarted worker gets the same id, so DBOS recovers its workflows at once instead of after the timeout.
        for slot in itertools.count():
            self._slot = FileLock(settings.data_dir.absolute() / "workers" / f"{slot}.lock")
            with suppress(Timeout):
                self._slot.acquire(blocking=False)
                break
        self.id = uuid.uuid5(uuid.NAMESPACE_URL, f"{socket.gethostname()}:{self._slot.lock_file}").hex

    @property
    def is_registered(self) -> bool:
        """Whether other workers count this one as alive."""
        return time.monotonic() - self._sent_at < self._timeout_s

    def send_heartbeat(self) -> None:
        """Update this worker's row, and delete the rows of workers that have timed out."""
        with self._database.open_session() as session:
            host = socket.gethostname()
            session.merge(
                WorkerRow(id=self.id, host=host, jobs=self.runs_jobs, training=self.runs_training, seen_at=utc_now())
            )
            # After a database outage every row is stale, so only time in which this worker was connected counts.
            if time.monotonic() - self._sent_at > self._timeout_s / 2:
                self._connected_since = time.monotonic()
            if time.monotonic() - self._connected_since > self._timeout_s:
                timed_out = WorkerRow.seen_at < utc_now() - timedelta(seconds=self._timeout_s)
                for host in session.scalars(select(WorkerRow.host).where(timed_out)).all():
                    log.warning("The worker on %s has timed out. Other workers will resume its tasks.", host)
                session.execute(delete(WorkerRow).where(timed_out))
        self._sent_at = time.monotonic()

    def deregister_worker(self) -> None:
        with self._database.open_session() as session:
            session.execute(delete(WorkerRow).where(WorkerRow.id == self.id))

    def list_live_worker_ids(self) -> set[str]:
        with self._database.open_session() as session:
            return {self.id, *session.scalars(select(WorkerRow.id))}
