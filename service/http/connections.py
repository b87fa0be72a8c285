"""Limits on the size and arrival time of request headers, which uvicorn does not enforce."""

import asyncio
import resource
import time
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEADER_BYTES, _MAX_HEADER_COUNT = 64 << 10, 200
_MAX_IDLE_CONNECTIONS = 2048
_OPEN_FILE_LIMIT = 65536
_RESPONSE_431 = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


class HttpConnection(HttpToolsProtocol):
    """Closes a connection that is waiting for a request when it times out, or when too many are waiting."""

    header_timeout_s: ClassVar[float]
    max_idle_connections: ClassVar[int]
    _idle_deadlines: ClassVar[dict[HttpConnection, float]] = {}  # deadlines, oldest connection first
    _header_bytes = 0  # received since the last body chunk, so it also bounds chunked trailers

    @classmethod
    def configure_limits(cls, header_timeout_s: float) -> None:
        """Set the limits, and raise this process's open file limit, which is often 1,024."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        soft = max(soft, min(hard, _OPEN_FILE_LIMIT))
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        cls.header_timeout_s, cls.max_idle_connections = header_timeout_s, min(soft // 2, _MAX_IDLE_CONNECTIONS)

    @classmethod
    async def close_expired(cls) -> None:
        now = time.monotonic()
        for connection in [idle for idle, deadline in cls._idle_deadlines.items() if deadline < now]:
            connection._close_transport()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._mark_idle(self.header_timeout_s)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_deadlines.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: Any) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES or len(self.headers or ()) > _MAX_HEADER_COUNT:
            self._reject_headers()

    def on_headers_complete(self) -> None:
        self._idle_deadlines.pop(self, None)
        size = len(self.url) + sum([len(name) + len(value) for name, value in self.headers])
        if size > _MAX_HEADER_BYTES or len(self.headers) > _MAX_HEADER_COUNT:
            self._reject_headers()
            raise ValueError("The request headers are too large.")  # only an exception stops the parser
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._mark_idle(self.timeout_keep_alive + self.header_timeout_s)
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def _mark_idle(self, timeout_s: float) -> None:
        self._idle_deadlines[self] = time.monotonic() + timeout_s
        if len(self._idle_deadlines) > self.max_idle_connections:
            next(iter(self._idle_deadlines))._close_transport()

    def _reject_headers(self) -> None:
        if not self.transport.is_closing() and (self.cycle is None or self.cycle.response_complete):
            self.transport.write(_RESPONSE_431)
        self._close_transport()

    def _close_transport(self) -> None:
        self._idle_deadlines.pop(self, None)
        self.transport.close()
