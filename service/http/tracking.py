"""Middleware that gives every request an id, a log entry, metrics, and a 500 response on an unhandled error."""

import logging
import os
import re
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from crowncount.service.http.problems import build_problem_response
from crowncount.service.telemetry import metrics, tracing
from crowncount.service.telemetry.history import DetectionHistory

log = logging.getLogger("crowncount.access")
service_log = logging.getLogger("crowncount.service")
_REQUEST_ID_PATTERN = re.compile(rb"[\w.:/=+-]{1,128}")
_LOGGED_FIELDS = "request_id", "trace_id", "method", "path", "detail", "trees"


class RequestTracking:
    def __init__(self, app: ASGIApp, history: DetectionHistory | None) -> None:
        self._app, self._history = app, history

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time, status = time.perf_counter(), 0
        client_request_id = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        request_id = (
            client_request_id if _REQUEST_ID_PATTERN.fullmatch(client_request_id) else os.urandom(12).hex().encode()
        )
        scope["request_id"] = request_id.decode()

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                extra_headers = (b"x-request-id", request_id), (b"x-content-type-options", b"nosniff")
                message["headers"] = [*message["headers"], *extra_headers]
                tracing.link_trace(scope)
                if scope.get("detection"):  # recorded before the response, so that the next scrape includes it
                    metrics.get_request_counter(status).inc()
                    metrics.LATENCY.observe(seconds := time.perf_counter() - start_time)
                    if self._history:
                        self._history.record_request(scope, status, seconds)
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        except Exception:
            service_log.exception("Unhandled exception", extra={"fields": {"request_id": scope["request_id"]}})
            if status:  # the response has started, so the connection can only be aborted
                raise
            response = build_problem_response(scope, 500, "An internal error. The log has it under this request id.")
            await response(scope, receive, send_with_headers)
        if not log.disabled and scope["path"] not in tracing.PROBE_PATHS:
            fields = {name: scope[name] for name in _LOGGED_FIELDS if name in scope}
            fields |= {"status": status, "ms": round((time.perf_counter() - start_time) * 1000, 1)}
            log.info("request", extra={"fields": fields})
