"""Cancellation of a request's work when its client disconnects."""

import asyncio

from fastapi import Request
from starlette.requests import ClientDisconnect

_WATCH_DELAY_S = 0.2  # most requests finish sooner, and watching adds a tenth to the cost of a tile


class CancelOnDisconnect:
    """Cancels its block and raises ClientDisconnect if the client disconnects. Enter it after reading the body."""

    def __init__(self, request: Request) -> None:
        self._request, self._disconnected = request, False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task
        self._pending: asyncio.TimerHandle | asyncio.Task[None] = task.get_loop().call_later(
            _WATCH_DELAY_S, self._start_watcher
        )

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._pending.cancel()
        if self._disconnected and error_type is asyncio.CancelledError:
            self._task.uncancel()
            raise ClientDisconnect from None

    def _start_watcher(self) -> None:
        self._pending = asyncio.create_task(self._wait_for_disconnect())

    async def _wait_for_disconnect(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass  # the empty body of a GET
        self._disconnected = True
        self._task.cancel()
