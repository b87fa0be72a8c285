"""Kills a task that exhausts the container's memory, before the kernel kills the whole container.

Under cgroup v2, Kubernetes sets `memory.oom.group`, so one out-of-memory kill ends every process in the container. The
watchdog acts shortly before the limit, and kills only the largest of the worker and its descendants. The supervisor
restarts a killed worker, and the task uses up one of its attempts.
"""

import logging
import mmap
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

log = logging.getLogger("crowncount.service")
_POLL_INTERVAL_S = 0.05
_MAX_USAGE_FRACTION = 0.9
_MIN_PROCESS_FRACTION = 0.1  # a process that is smaller than this fraction of the limit is not the cause


def start_memory_watchdog(get_worker_pid: Callable[[], int | None], cgroup: Path = Path("/sys/fs/cgroup")) -> None:
    """Start the watchdog's thread, unless this process is outside a cgroup v2 container."""

    def poll_memory() -> None:
        while True:
            enforce_memory_limit(cgroup, get_worker_pid())
            time.sleep(_POLL_INTERVAL_S)

    if (cgroup / "memory.max").exists():
        threading.Thread(target=poll_memory, name="crowncount_memory_watchdog", daemon=True).start()


def enforce_memory_limit(cgroup: Path, worker_pid: int | None) -> None:
    """Kill the largest of the worker and its descendants if `cgroup` has nearly reached its memory limit."""
    if (limit := (cgroup / "memory.max").read_text().strip()) == "max":
        return
    counters = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
    used_bytes = int(counters["anon"]) + int(counters["shmem"])  # the kernel can reclaim the rest of the page cache
    if used_bytes < _MAX_USAGE_FRACTION * int(limit):
        return
    resident_bytes, pid = max(_measure_process_tree(cgroup, worker_pid), default=(0, 0))
    if resident_bytes >= _MIN_PROCESS_FRACTION * int(limit):
        message = "The container uses %d of its %s bytes of memory. Killing task process %d, which holds %d."
        log.error(message, used_bytes, limit, pid, resident_bytes)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        time.sleep(_POLL_INTERVAL_S * 10)  # its memory is freed gradually, and no second process must be killed


def _measure_process_tree(cgroup: Path, root_pid: int | None) -> list[tuple[int, int]]:
    """Return the resident bytes and the ID of the process `root_pid` and of each of its descendants."""
    parents, resident_bytes = {}, {}
    for pid in map(int, (cgroup / "cgroup.procs").read_text().split()):
        with suppress(OSError):  # it has exited
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()  # after the command's name
            parents[pid], resident_bytes[pid] = int(fields[1]), int(fields[21]) * mmap.PAGESIZE

    def is_in_tree(pid: int) -> bool:
        return pid == root_pid or (pid in parents and is_in_tree(parents[pid]))

    return [(size, pid) for pid, size in resident_bytes.items() if is_in_tree(pid)]
