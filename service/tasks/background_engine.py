"""A worker's connection to the engine processes, for use from the threads that run task steps."""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from crowncount.engines.model import Model
from crowncount.engines.runtime import Candidates, InferenceRequest, Precision
from crowncount.errors import Unavailable
from crowncount.service.models.self_check import run_self_check
from crowncount.service.processes.engine_client import EngineClient
from crowncount.service.processes.topology import Topology

_POLL_INTERVAL_S = 0.1


class EngineCrashed(Exception):
    """An engine process failed during a step. The step's input may be the cause, so retries must be limited."""


class BackgroundEngine:
    """An `InferenceEngine` with its own event loop, which reports a lost engine as EngineCrashed."""

    def __init__(self, topology: Topology) -> None:
        self._client, self._loop = EngineClient(topology), asyncio.new_event_loop()
        self.backend = self._client.backend
        connections = self._client.maintain_connections()
        threading.Thread(target=self._loop.run_until_complete, args=[connections], daemon=True).start()

    def wait_until_connected(self) -> None:
        while not self._client.fully_connected:
            time.sleep(_POLL_INTERVAL_S)

    def run_coroutine[T](self, coroutine: Coroutine[Any, Any, T], on_poll: Callable[[], None]) -> T:
        """Run `coroutine` on the event loop. If `on_poll` raises meanwhile, its queued inference is cancelled."""
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            while not concurrent.futures.wait([future], _POLL_INTERVAL_S).done:
                on_poll()
            return future.result()
        finally:
            future.cancel()

    async def load_model(self, model: Model) -> None:
        await _detect_crash(run_self_check(self._client, model))

    async def get_precision(self, model: Model) -> Precision:
        return await _detect_crash(self._client.get_precision(model))

    async def infer(self, request: InferenceRequest) -> Candidates:
        return await _detect_crash(self._client.infer(request))


async def _detect_crash[T](call: Awaitable[T]) -> T:
    """Background requests have no deadline and are never rejected for load, so Unavailable means a failed engine."""
    try:
        return await call
    except Unavailable as error:
        raise EngineCrashed from error
