"""The memory watchdog, with real processes and a directory in the format of a cgroup."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from crowncount.service.processes import memory_watchdog

MB = 1 << 20
ALLOCATE = "import os, sys; data = b'x' * ({} << 20); print(os.getpid(), flush=True); sys.stdin.read()"
RUN_CHILD = "import subprocess, sys; print(subprocess.call([sys.executable, '-c', sys.argv[1]]))"


@pytest.mark.parametrize(
    ("limit", "used_mb", "expected_task_status"),
    [(500 * MB, 460, -9), (500 * MB, 440, 0), ("max", 460, 0), (5000 * MB, 4600, 0)],
    ids=["near the limit", "below the limit", "no limit", "another process is the cause"],
)
def test_only_a_large_task_process_is_killed_near_the_limit(tmp_path, limit, used_mb, expected_task_status):
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        engine, worker = (
            stack.enter_context(subprocess.Popen([sys.executable, "-c", *arguments], **pipes))
            for arguments in ([ALLOCATE.format(120)], [RUN_CHILD, ALLOCATE.format(60)])
        )
        pids = [int(engine.stdout.readline()), worker.pid, int(worker.stdout.readline())]
        (tmp_path / "cgroup.procs").write_text("\n".join(map(str, pids)))
        (tmp_path / "memory.max").write_text(f"{limit}\n")
        (tmp_path / "memory.stat").write_text(f"anon {(used_mb - 50) * MB}\nfile {90 * MB}\nshmem {50 * MB}\n")

        memory_watchdog.enforce_memory_limit(tmp_path, worker.pid)

        assert int(worker.communicate()[0]) == expected_task_status
        engine.communicate()
    assert (engine.returncode, worker.returncode) == (0, 0)
