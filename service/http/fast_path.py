"""A fast path for POST /v1/detect that bypasses FastAPI's routing and dependency injection.

In the benchmark's `host` part it saves 4% to 23% of a tile's processor time in the HTTP processes (two pairs of runs).
"""

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from crowncount.service.http.routes.detect import PATH, detect_trees


class DetectFastPath:
    """Also bypasses inner middleware. Traced requests use the router, which names their span."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") != PATH or scope["method"] != "POST" or "fastapi.telemetry" in scope:
            return await self._app(scope, receive, send)
        request = Request(scope, receive, send)
        try:
            response = await detect_trees(request)
        except Exception as error:
            handlers = request.app.exception_handlers
            error_type = next((base for base in type(error).__mro__ if base in handlers), None)
            if error_type is None:
                raise
            response = await handlers[error_type](request, error)
        await response(scope, receive, send)
