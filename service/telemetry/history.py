"""The detection history. Requests append to an in-memory buffer, which is flushed to the database every second."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import insert
from starlette.types import Scope

from crowncount.errors import Unavailable
from crowncount.service.caller import get_client_address
from crowncount.service.store.database import Database
from crowncount.service.store.tables import Inference
from crowncount.service.telemetry.store_metrics import HISTORY_DROPPED

_MAX_BUFFERED_ROWS, _INSERT_BATCH_SIZE = 100_000, 5000
_COLUMNS = "user", "model", "status", "trees", "ms", "request_id", "detail", "address"


class DetectionHistory:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._buffer: list[tuple[Any, ...]] = []
        self._thread = ThreadPoolExecutor(1, "crowncount_history")

    def record_request(self, scope: Scope, status: int, seconds: float) -> None:
        """Buffer a row for a request. Unauthenticated requests are skipped, so that they cannot fill the database."""
        if "actor" not in scope:
            return
        if len(self._buffer) >= _MAX_BUFFERED_ROWS:
            HISTORY_DROPPED.inc()
            return
        outcome = scope.get("model", ""), status, scope.get("trees"), round(seconds * 1000)
        request_fields = scope["request_id"], scope.get("detail", "")[:500], get_client_address(scope)
        self._buffer.append((time.time(), scope["actor"], *outcome, *request_fields))

    async def flush_rows(self) -> None:
        if self._buffer:
            await asyncio.wrap_future(self._thread.submit(self._insert_rows))

    def _insert_rows(self) -> None:
        """Insert the buffered rows. No lock is needed: only this thread removes rows, and only from the front."""
        with suppress(Unavailable):
            for _ in range(0, len(self._buffer), _INSERT_BATCH_SIZE):
                rows = [
                    dict(zip(_COLUMNS, values, strict=True), time=datetime.fromtimestamp(timestamp, UTC))
                    for timestamp, *values in self._buffer[:_INSERT_BATCH_SIZE]
                ]
                with self._database.open_session() as session:
                    session.connection().execute(insert(Inference), rows)
                del self._buffer[: len(rows)]
