"""A client process's connections to the engine processes."""

import asyncio
import itertools
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from crowncount.engines.model import Model
from crowncount.engines.runtime import Candidates, InferenceRequest, Precision
from crowncount.errors import Unavailable
from crowncount.service.caller import CALLER
from crowncount.service.processes import ipc
from crowncount.service.processes.shared_memory import SharedArena
from crowncount.service.processes.topology import Topology

_RECONNECT_S = 0.1
_RESTART_S = 5
_TRIM_INTERVAL_S = 10


class _EngineConnection:
    def __init__(self, path: Path) -> None:
        self.pending_load = 0
        self.disconnected = False  # it was connected once, and is not now
        self.channel: ipc.IpcChannel | None = None
        self._path = path
        self._arena = SharedArena()
        self._message_ids = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}

    async def send_request(self, request: InferenceRequest | Model) -> Any:
        if self.channel is None:  # another HTTP process may have connected just now, and passed the readiness check
            await asyncio.sleep(2 * _RECONNECT_S)
        channel, message_id = self.channel, next(self._message_ids)
        if channel is None:
            raise Unavailable(
                "The engine is restarting." if self.disconnected else "The engine is starting.", _RESTART_S
            )
        self._pending[message_id] = future = asyncio.get_running_loop().create_future()
        channel.send_message(message_id, request)
        try:
            return await future
        finally:
            if self._pending.pop(message_id, None):
                channel.send_message(message_id, None)

    async def maintain_connection(self) -> None:
        while True:
            with suppress(FileNotFoundError, ConnectionError):
                closed = asyncio.Event()
                connect = partial(ipc.IpcChannel, self._resolve_future, closed.set, self._arena)
                _, self.channel = await asyncio.get_running_loop().create_unix_connection(connect, str(self._path))
                self.disconnected = False
                while not closed.is_set():
                    self._arena.trim_memory()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(closed.wait(), _TRIM_INTERVAL_S)
                self.channel, self.disconnected = None, True
                for message_id in list(self._pending):
                    self._resolve_future(
                        message_id, Unavailable("The engine stopped, and is being restarted.", _RESTART_S)
                    )
            await asyncio.sleep(_RECONNECT_S)

    def _resolve_future(self, message_id: int, content: object) -> None:
        future = self._pending.pop(message_id, None)
        if future is None or future.cancelled():
            return
        if isinstance(content, Exception):
            future.set_exception(content)
        else:
            future.set_result(content)


class EngineClient:
    """Sends each request to the engine that has the lowest load from this process."""

    def __init__(self, topology: Topology) -> None:
        self.backend = "tensorrt" if topology.gpus else "openvino"
        self._models: dict[str, Model] = {}
        self._precisions: dict[str, Precision] = {}
        self._connections = deque(_EngineConnection(topology.get_engine_socket_path(gpu)) for gpu in topology.devices)

    @property
    def ready(self) -> bool:
        return any(connection.channel for connection in self._connections)

    @property
    def fully_connected(self) -> bool:
        return all(connection.channel for connection in self._connections)

    @property
    def disconnected(self) -> bool:
        return all(connection.disconnected for connection in self._connections)

    async def maintain_connections(self) -> None:
        await asyncio.gather(*(connection.maintain_connection() for connection in self._connections))

    async def infer(self, request: InferenceRequest) -> Candidates:
        request.caller = CALLER.get()
        connection, load = self._select_connection(), request.load
        connection.pending_load += load
        try:
            with suppress(ipc.ModelNotLoaded):
                return await connection.send_request(request)
            await connection.send_request(self._models[request.model])
            return await connection.send_request(request)
        finally:
            connection.pending_load -= load

    async def load_model(self, model: Model) -> None:
        """Have every engine build, check and warm the model, if it has not."""
        self._models[model.sha256] = model
        self._precisions[model.sha256], *_ = await asyncio.gather(
            *(connection.send_request(model) for connection in self._connections)
        )

    async def get_precision(self, model: Model) -> Precision:
        """Return the arithmetic that `model` runs in, which is the same on every device of one service."""
        if model.sha256 not in self._precisions:
            self._precisions[model.sha256] = await self._select_connection().send_request(model)
        return self._precisions[model.sha256]

    def _select_connection(self) -> _EngineConnection:
        self._connections.rotate()  # so that ties are broken round-robin
        return min(self._connections, key=lambda connection: (connection.channel is None, connection.pending_load))
