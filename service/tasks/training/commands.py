"""Runs `crowncount train` and `crowncount evaluate` for a task."""

import re
from collections.abc import Callable

from crowncount.errors import CrowncountError
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Task
from crowncount.service.tasks import child_process

_FLAG = re.compile(r"(?<![\w-])--([a-z][a-z-]*)")


def run_command(
    store: Store, task: Task, arguments: list[str], report_progress: Callable[[], bool] | None = None
) -> None:
    """Run `crowncount` with these arguments, and rewrite the flags in its errors as HTTP parameter names."""
    try:
        child_process.run_module(store, task, ["crowncount", *arguments], report_progress)
    except CrowncountError as error:
        error.args = (_FLAG.sub(lambda flag: f"`{flag[1].replace('-', '_')}`", str(error)),)
        raise
