"""Lets requests wait for a task to end without holding a thread or a database connection."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from sqlalchemy import select

from crowncount.errors import Unavailable
from crowncount.service.store.database import Database
from crowncount.service.store.tables import UNFINISHED_STATES, Task

_POLL_INTERVAL_S = 0.2


class TaskWaiters:
    """The waiting requests of one process. A task may end on any machine, so one query polls for all of them."""

    def __init__(self, database: Database, is_draining: Callable[[], bool]) -> None:
        self._database, self._is_draining = database, is_draining
        self._waiting: dict[asyncio.Event, str] = {}
        self._poller: asyncio.Task[None] | None = None

    async def wait_for_task(self, task_id: str) -> None:
        """Return when the task has ended, or when this process starts to shut down."""
        ended = asyncio.Event()
        self._waiting[ended] = task_id
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll_tasks())
        try:
            await ended.wait()
        finally:
            del self._waiting[ended]

    async def _poll_tasks(self) -> None:
        while self._waiting:
            waiting = dict(self._waiting)
            unfinished = set(waiting.values())
            with suppress(Unavailable):
                unfinished = (
                    set() if self._is_draining() else await asyncio.to_thread(self._select_unfinished, unfinished)
                )
            for ended, task_id in waiting.items():
                if task_id not in unfinished:
                    ended.set()
            await asyncio.sleep(_POLL_INTERVAL_S)

    def _select_unfinished(self, ids: set[str]) -> set[str]:
        with self._database.open_session() as session:
            return set(session.scalars(select(Task.id).where(Task.id.in_(ids), Task.state.in_(UNFINISHED_STATES))))
