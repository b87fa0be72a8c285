"""Runs Python modules as child processes: model conversion, training commands and large exports.

A child reads users' files, so it gets no secrets from the environment. It also never outlives its parent. This module,
run as a program, stands between the two: it holds the read end of a pipe from the parent, and kills its whole process
group when that pipe closes.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from crowncount.errors import CrowncountError

# An allowlist of what Python and the numerical libraries need, since a secret may be under any other name.
_NAMES = {"PATH", "HOME", "USER", "LOGNAME", "LANG", "TZ", "TMPDIR", "LD_LIBRARY_PATH", "GDAL_DATA", "GDAL_CACHEMAX"}
_PREFIXES = ("PYTHON", "LC_", "XDG_", "CUDA_", "NVIDIA_", "PYTORCH_", "OMP_", "MKL_", "OPENBLAS_", "PROJ_", "MPL")
_POLL_INTERVAL_S = 1


class ChildProcessFailed(CrowncountError):
    """A child process exited with a non-zero status. The message is the last line of its standard error."""


def run_module(
    arguments: Sequence[object],
    *,
    timeout_s: float,
    niceness: int = 0,
    working_directory: Path | None = None,
    environment: Mapping[str, str] | None = None,
    stdin: BinaryIO | None = None,
    stdout: BinaryIO | None = None,
    on_poll: Callable[[], None] | None = None,
) -> None:
    """Run `python -m ARGUMENTS` until it exits, with `environment` added to the allowed variables.

    `on_poll` is called every second, and stops the child by raising. Raises TimeoutError after `timeout_s`, and
    ChildProcessFailed if the exit status is not 0.
    """
    allowed = {name: value for name, value in os.environ.items() if name in _NAMES or name.startswith(_PREFIXES)}
    python, deadline = [sys.executable, "-P", "-m"], time.monotonic() + timeout_s
    read_fd, write_fd = os.pipe()
    with (
        os.fdopen(read_fd),
        os.fdopen(write_fd, "w"),
        subprocess.Popen(
            [*python, __name__, str(read_fd), str(niceness), *python, *map(str, arguments)],
            cwd=working_directory,
            env=allowed | dict(environment or {}),
            stdin=stdin or subprocess.DEVNULL,
            stdout=stdout or subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[read_fd],
            process_group=0,
        ) as child,
    ):
        try:
            stderr = _wait_for_exit(child, deadline, on_poll)
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
    if child.returncode == 128 + signal.SIGKILL:
        raise ChildProcessFailed("The child process received SIGKILL, probably because it ran out of memory.")
    if child.returncode:
        lines = stderr.decode(errors="replace").strip().splitlines()
        raise ChildProcessFailed(lines[-1] if lines else f"The child process exited with status {child.returncode}.")


def _wait_for_exit(child: subprocess.Popen[bytes], deadline: float, on_poll: Callable[[], None] | None) -> bytes:
    """Return the child's standard error once it has exited."""
    while (remaining_s := deadline - time.monotonic()) > 0:
        if on_poll:
            on_poll()
        with suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=min(remaining_s, _POLL_INTERVAL_S))[1]
    raise TimeoutError


def _kill_group_on_parent_exit(read_fd: int) -> None:
    os.read(read_fd, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    os.nice(int(sys.argv[2]))
    threading.Thread(target=_kill_group_on_parent_exit, args=[int(sys.argv[1])], daemon=True).start()
    status = subprocess.call(sys.argv[3:])
    sys.exit(status if status >= 0 else 128 - status)
