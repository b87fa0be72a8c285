"""The console's static files. They contain no user data, so they need no authentication."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # otherwise a browser could mix the modules of two releases
}


class _ConsoleFiles(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        return response


def mount_console(app: FastAPI) -> None:
    files = _ConsoleFiles(directory=Path(__file__).parents[2] / "console")
    app.mount("/console", files)

    @app.get("/", include_in_schema=False)
    async def serve_index(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)
