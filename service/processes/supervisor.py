"""The first process: starts an engine process for each device, HTTP processes and a worker, and keeps them running."""

import importlib
import itertools
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from pathlib import Path

from crowncount.engines.hardware import choose_gpus
from crowncount.engines.model import BUNDLED_MODEL, Model
from crowncount.errors import BadInput, CrowncountError, EngineError
from crowncount.service.processes import metric_files
from crowncount.service.processes.memory_watchdog import start_memory_watchdog
from crowncount.service.processes.topology import Topology
from crowncount.service.settings import Settings
from crowncount.service.store import temp_directories
from crowncount.service.telemetry import logs

log = logging.getLogger("crowncount.service")
_MAX_RESTARTS, _RESTART_WINDOW_S = 5, 60
_DIRECTORY_PREFIX = "crowncount-run-"
_ENGINE, _HTTP, _WORKER = (
    "crowncount.service.processes.engine_process",
    "crowncount.service.processes.http_process",
    "crowncount.service.processes.worker_process",
)


def run_service(settings: Settings, models: Sequence[Model]) -> None:
    """Run until SIGTERM or SIGINT, then finish the accepted requests. Raises if the service cannot run."""
    names = [model.name for model in models]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise BadInput(f"Two models are named '{repeated[0]}'. Rename one of the files.")
    with ExitStack() as stack:
        run_directory, stopping = _set_up_process(settings, stack)
        served, gpus = tuple(models) or (Model.load(BUNDLED_MODEL),), tuple(choose_gpus(settings.device))
        topology = Topology(settings, served, gpus, run_directory, pinned=bool(models))
        listeners = _create_listeners(settings.host, settings.port, topology.http_process_count)
        host, port, *_ = listeners[0].getsockname()
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info("Listening on %s", url)

        engines = [_Child(_ENGINE, topology, gpu) for gpu in topology.devices]
        stack.callback(_kill_children, engines)
        announcements = [f"Ready at {url}", *_prepare_store(settings, url)]
        workers = [*(_Child(_HTTP, topology, listener) for listener in listeners), _Child(_WORKER, topology, None)]
        stack.callback(_drain_workers, workers, listeners, settings)
        start_memory_watchdog(lambda: workers[-1].process.pid)
        _monitor_children([*engines, *workers], stopping, announcements)


def run_worker(settings: Settings) -> None:
    """Run jobs and training, with no HTTP, until SIGTERM or SIGINT."""
    with ExitStack() as stack:
        run_directory, stopping = _set_up_process(settings, stack)
        if settings.work == "training":
            topology, engines = Topology(settings, (), (), run_directory), []
        else:
            topology = Topology(settings, (), tuple(choose_gpus(settings.device)), run_directory)
            engines = [_Child(_ENGINE, topology, gpu) for gpu in topology.devices]
        stack.callback(_kill_children, engines)
        _prepare_store(settings)
        worker = _Child(_WORKER, topology, None)
        stack.callback(_drain_workers, [worker], [], settings)
        start_memory_watchdog(lambda: worker.process.pid)
        _monitor_children([*engines, worker], stopping, [f"Ready for work: {settings.work}"])


def _set_up_process(settings: Settings, stack: ExitStack) -> tuple[Path, threading.Event]:
    """Set this process up. Returns the run's private directory, and the event that a signal to stop will set."""
    logs.configure_logging(settings)
    temporary = Path(tempfile.gettempdir())
    temp_directories.remove_abandoned_directories(temporary, _DIRECTORY_PREFIX)  # of supervisors that were killed
    run_directory = stack.enter_context(temp_directories.open_locked_directory(temporary, _DIRECTORY_PREFIX))
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(run_directory)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the matrices are tiny, and idle threads spin
    stopping = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stopping.set())
    return run_directory, stopping


def _prepare_store(settings: Settings, url: str | None = None) -> list[str]:
    """Migrate before the children start, to avoid a race. Returns the operator's messages about `url`."""
    # Every child imports this module, and need not import these.
    from crowncount.service.accounts.first_run import prepare_first_run
    from crowncount.service.store.database import Database, get_queue_url
    from crowncount.service.store.migration import migrate_database

    get_queue_url(settings)  # an invalid URL is refused now, and not at the first job
    migrate_database(settings, allowed=settings.migrate_on_start)
    database = Database(settings)
    messages = prepare_first_run(database, settings, url) if url else []
    database.engine.dispose()
    return messages


def _create_listeners(host: str, port: int, count: int) -> list[socket.socket]:
    """Create a socket for each HTTP process: the kernel balances connections over sockets, not within one."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        with socket.create_server(
            address[:2], family=family
        ) as exclusive_socket:  # or two services would share the port unseen
            address = exclusive_socket.getsockname()
        return [socket.create_server(address[:2], family=family, backlog=2048, reuse_port=True) for _ in range(count)]
    except OSError as error:
        raise BadInput(f"Cannot listen on {host}:{port}: {error.strerror}.") from error


class _Child:
    """A child sends None once it is ready, or the error that stops it. An engine also sends None as a heartbeat."""

    _slots = itertools.count()

    def __init__(self, module: str, topology: Topology, argument: object) -> None:
        self._module, self._topology, self._argument = module, topology, argument
        self._restarts: deque[float] = deque(maxlen=_MAX_RESTARTS)
        self._slot = next(self._slots)
        metric_files.allocate_files(topology.run_directory, self._slot)
        self._start_process()

    def _start_process(self) -> None:
        spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, sender = spawn.Pipe(duplex=False)
        arguments = self._module, self._topology, self._slot, sender, self._argument
        self.process = spawn.Process(target=_run_child, args=arguments)
        self.process.start()
        sender.close()
        self.last_heartbeat_time: float | None = None
        log.info("Started a process", extra={"fields": {"role": self._module, "child": self.process.pid}})

    def check_health(self) -> None:
        try:
            while self.pipe.poll():
                if isinstance(message := self.pipe.recv(), CrowncountError):
                    raise message
                self.last_heartbeat_time = time.monotonic()
        except EOFError:
            self.process.join()
        if self._module == _ENGINE and self.last_heartbeat_time:
            silent_s = time.monotonic() - self.last_heartbeat_time
            if silent_s > self._topology.settings.engine_timeout_s:
                log.error("An engine process has been silent for %.0f s.", silent_s)
                _kill_children([self])
        if not self.process.is_alive():
            self._restart_process()

    def _restart_process(self) -> None:
        exit_message = f"{self._module} ended with status {self.process.exitcode}"
        if self.last_heartbeat_time is None:
            raise EngineError(f"{exit_message} before it was ready; the log above says why.")
        is_crash_looping = (
            len(self._restarts) == _MAX_RESTARTS and time.monotonic() - self._restarts[0] < _RESTART_WINDOW_S
        )
        # A job can crash the worker or an engine. The queue then fails that job, and serving continues.
        if is_crash_looping and self._module == _HTTP:
            raise EngineError(f"{exit_message}, after {_MAX_RESTARTS} restarts within {_RESTART_WINDOW_S} s.")
        log.error("%s. Starting it again.", exit_message)
        self._restarts.append(time.monotonic())
        metric_files.clear_gauges(self._topology.run_directory, self._slot)
        self.pipe.close()
        self._start_process()


def _run_child(module: str, topology: Topology, slot: int, supervisor: Connection, argument: object) -> None:
    """The module is imported only here, so that the supervisor stays small."""

    def exit_with_supervisor() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=exit_with_supervisor, daemon=True).start()
    logs.configure_logging(topology.settings)
    metric_files.select_slot(slot)
    tempfile.tempdir = str(topology.run_directory)  # so a killed child's files are removed with this directory
    importlib.import_module(module).main(topology, supervisor, argument)


def _monitor_children(children: list[_Child], stopping: threading.Event, announcements: list[str]) -> None:
    while not stopping.is_set():
        for child in children:
            child.check_health()
        while announcements and all(child.last_heartbeat_time for child in children):
            log.info("%s", announcements.pop(0))
        wait([child.pipe for child in children], timeout=0.2)


def _drain_workers(workers: list[_Child], listeners: list[socket.socket], settings: Settings) -> None:
    log.info("Stopping: requests that were accepted will be answered first.")
    for listener in listeners:
        listener.close()
    for worker in workers:
        worker.process.terminate()
    deadline = time.monotonic() + settings.drain_s + settings.shutdown_s + 5
    for worker in workers:
        worker.process.join(max(deadline - time.monotonic(), 0))
    _kill_children(workers)


def _kill_children(children: list[_Child]) -> None:
    for child in children:
        child.process.kill()
        child.process.join()
