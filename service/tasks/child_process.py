"""Runs a task's training commands as child processes, so that the service never imports PyTorch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from crowncount import subprocesses
from crowncount.engines.hardware import count_usable_cores
from crowncount.errors import CrowncountError, Unavailable
from crowncount.service.settings import Settings
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Task
from crowncount.service.tasks import lifecycle
from crowncount.service.tasks.kinds import TASK_KINDS

_NICENESS = 19


def get_workspace(store: Store, task: Task) -> Path:
    """Return the task's directory on this machine, which survives restarts until the task has ended."""
    directory = store.files.cache_directory / lifecycle.get_task_prefix(task.id)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def run_module(
    store: Store, task: Task, arguments: Sequence[object], report_progress: Callable[[], bool] | None = None
) -> None:
    """Run a Python module in the task's workspace, at the lowest priority.

    `report_progress` is called every second, and returns False once the task has ended. Raises CrowncountError if the
    task is cancelled or times out, or with the child's last line of standard error if the child fails.
    """
    setting = "check_timeout_hours" if TASK_KINDS[task.kind].queue == "checks" else "train_timeout_hours"
    hours, workspace = getattr(store.settings, setting), get_workspace(store, task)

    def check_cancelled() -> None:
        with suppress(Unavailable):  # a database outage must not cost hours of training
            if not (report_progress() if report_progress else lifecycle.mark_running(store, task.id)):
                raise CrowncountError(f"The {task.kind} was cancelled.")

    try:
        subprocesses.run_module(
            arguments,
            timeout_s=hours * 3600,
            niceness=_NICENESS,
            working_directory=workspace,
            environment=_build_environment(store.settings),
            on_poll=check_cancelled,
        )
    except TimeoutError:
        raise CrowncountError(f"The {task.kind} timed out after {hours:g} h (CROWNCOUNT_{setting.upper()}).") from None
    except subprocesses.ChildProcessFailed as error:
        raise CrowncountError(str(error).removeprefix("Error: ").replace(f"{workspace}/", "")) from None


def _build_environment(settings: Settings) -> dict[str, str]:
    # Evaluation stays on the CPU, since building a TensorRT engine takes longer than the evaluation itself.
    environment = {"CROWNCOUNT_DATA_DIR": str(settings.data_dir.absolute()), "CROWNCOUNT_DEVICE": "cpu"}
    if settings.train_device is None:  # training shares this machine with serving, which keeps half of the cores
        environment["OMP_NUM_THREADS"] = str(max(count_usable_cores() // 2, 1))
    return environment
