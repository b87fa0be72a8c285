"""The worker process. It runs jobs and training, sends webhooks and cleans up the store, at a low priority."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from prometheus_client import start_http_server

from crowncount.errors import BadInput, Unavailable
from crowncount.service.processes.topology import Topology
from crowncount.service.store.state import Store
from crowncount.service.tasks import lifecycle, webhooks
from crowncount.service.tasks.cleanup import CLEANUP_INTERVAL_S, clean_up_store
from crowncount.service.tasks.heartbeat import WorkerHeartbeat
from crowncount.service.telemetry import metrics

log = logging.getLogger("crowncount.worker")
_NICENESS = 10
_POLL_INTERVAL_S, _RECOVERY_INTERVAL_S, _ERROR_DELAY_S = 0.25, 2, 5
_UPLOAD_CLEANUP_INTERVAL_S = 6 * 3600
_stopping = threading.Event()


def main(topology: Topology, supervisor: Connection, _: None) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: _stopping.set())
    settings = topology.settings
    store = Store(settings)
    heartbeat = WorkerHeartbeat(store)
    if (port := settings.worker_metrics_port) is not None:
        try:
            start_http_server(port, settings.host, metrics.create_registry(topology.gpus, lambda: True))
        except OSError as error:
            supervisor.send(BadInput(f"Cannot serve metrics on {settings.host}:{port}: {error.strerror}."))
            return
    supervisor.send(None)
    os.nice(_NICENESS)
    _start_periodic(heartbeat.send_heartbeat, heartbeat.interval_s)
    _start_periodic(partial(clean_up_store, store), CLEANUP_INTERVAL_S)
    _start_periodic(store.files.abort_abandoned_uploads, _UPLOAD_CLEANUP_INTERVAL_S)
    if settings.webhook_hosts:
        _start_periodic(webhooks.WebhookSender(store).send_due_webhooks, _POLL_INTERVAL_S)
    if heartbeat.task_kinds:
        _start_periodic(_QueueLauncher(topology, store, heartbeat).enqueue_tasks, _POLL_INTERVAL_S)
    _stopping.wait()
    with suppress(Unavailable):
        heartbeat.deregister_worker()
    os._exit(0)  # unfinished parts are run again, so there is nothing to wait for


class _QueueLauncher:
    """Imports and starts DBOS when the first task arrives, so that a service that only detects never loads it."""

    def __init__(self, topology: Topology, store: Store, heartbeat: WorkerHeartbeat) -> None:
        self._topology, self._store, self._heartbeat = topology, store, heartbeat
        self._enqueue_new_tasks: Callable[[], None] | None = None

    def enqueue_tasks(self) -> None:
        if not self._heartbeat.is_registered:
            return
        if self._enqueue_new_tasks is None and lifecycle.has_unfinished_tasks(self._store, self._heartbeat.task_kinds):
            from crowncount.service.tasks.queue import WorkflowQueue

            queue = WorkflowQueue(self._store, self._heartbeat, self._topology)
            _start_periodic(queue.recover_lost_workflows, _RECOVERY_INTERVAL_S)
            _start_periodic(queue.delete_old_workflows, CLEANUP_INTERVAL_S)
            self._enqueue_new_tasks = queue.enqueue_new_tasks
        if self._enqueue_new_tasks:
            self._enqueue_new_tasks()


def _start_periodic(function: Callable[[], None], interval_s: float) -> None:
    """Call `function` repeatedly in a new thread, until the process stops."""

    def run_loop() -> None:
        while not _stopping.is_set():
            try:
                function()
            except Unavailable:
                pass  # it was logged where it was raised
            except Exception:
                log.exception("A worker's periodic task failed, and will be retried.")
                _stopping.wait(_ERROR_DELAY_S)
            _stopping.wait(interval_s)

    threading.Thread(target=run_loop, daemon=True).start()
