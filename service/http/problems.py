"""Errors as RFC 9457 problem documents."""

import math
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from crowncount.errors import (
    BadImage,
    BadInput,
    BadModel,
    Conflict,
    CrowncountError,
    NotFound,
    RetryableError,
    TooLarge,
    TooMany,
    Unavailable,
    UnsupportedFormat,
)
from crowncount.service.errors import DiskFull, NotDone, NotGranted, OverQuota, StaleRevision

MEDIA_TYPE = "application/problem+json"
TYPE_PREFIX = "urn:crowncount:problem:"
# Clients branch on the type names, so they must never change. An error uses the first row that matches its class.
_STATUS_BY_ERROR: dict[type[Exception], tuple[int, str | None]] = {
    BadImage: (400, "bad-image"),
    OverQuota: (413, "over-quota"),
    TooLarge: (413, None),
    UnsupportedFormat: (415, None),
    BadModel: (422, "bad-model"),
    BadInput: (422, None),
    NotGranted: (403, "not-granted"),
    NotFound: (404, None),
    NotDone: (409, "not-done"),
    StaleRevision: (409, "stale"),
    Conflict: (409, None),
    TooMany: (429, None),
    DiskFull: (503, "disk-full"),
    Unavailable: (503, None),
    Exception: (500, None),
}
_DEFAULT_TYPES = {
    400: "bad-request",
    401: "unauthenticated",
    403: "forbidden",
    404: "not-found",
    405: "wrong-method",
    408: "stalled",
    409: "conflict",
    412: "precondition-failed",
    413: "too-large",
    415: "unsupported-format",
    422: "bad-input",
    429: "too-many",
    500: "internal",
    503: "unavailable",
}
TYPES = [*_DEFAULT_TYPES.values(), *(name for _, name in _STATUS_BY_ERROR.values() if name)]
_CLIENT_CLOSED_REQUEST = 499


class Problem(BaseModel):
    type: str = Field(description=f"`{TYPE_PREFIX}` and a stable name: {', '.join(TYPES)}.")
    title: str
    status: int
    detail: str = Field(description="A human-readable cause. Its wording may change.")
    parameter: str | None = Field(
        description="The offending query parameter, form field or JSON field, if there is one."
    )
    request_id: str


class ProtocolError(BaseModel):
    error: str


def describe_problems(descriptions: Mapping[int, str]) -> dict[int | str, dict[str, Any]]:
    """Describe a route's error responses, for the OpenAPI document."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": description, "content": content} for status, description in descriptions.items()}


def describe_protocol_errors(descriptions: Mapping[int, str]) -> dict[int | str, dict[str, Any]]:
    """Describe the error responses of a route under /v2."""
    return {
        status: {"description": description, "model": ProtocolError} for status, description in descriptions.items()
    }


def build_problem_response(
    scope: Scope,
    status: int,
    detail: str,
    headers: Mapping[str, str] | None = None,
    type_name: str | None = None,
    parameter: str | None = None,
) -> Response:
    scope["detail"] = detail = detail.encode(errors="replace").decode()  # for the access log
    if scope["path"].startswith("/v2/"):  # clients of the Open Inference Protocol read only this form
        return Response(orjson.dumps({"error": detail}), status, headers, "application/json")
    document = {
        "type": TYPE_PREFIX + (type_name or _DEFAULT_TYPES.get(status, "bad-request")),
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": detail,
        "parameter": parameter and parameter.encode(errors="replace").decode(),
        "request_id": scope["request_id"],
    }
    return Response(orjson.dumps(document), status, headers, MEDIA_TYPE)


def install_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(CrowncountError)
    async def handle_crowncount_error(request: Request, error: CrowncountError) -> Response:
        status, type_name = next(row for error_type, row in _STATUS_BY_ERROR.items() if isinstance(error, error_type))
        headers = (
            {"Retry-After": str(max(math.ceil(error.retry_after_s), 1))} if isinstance(error, RetryableError) else None
        )
        return build_problem_response(request.scope, status, str(error), headers, type_name, error.parameter)

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        if error.status_code == 304:
            return Response(None, 304, error.headers)
        headers, path = error.headers, getattr(request.scope.get("route"), "path", None)
        if error.status_code == 405 and (methods := app.openapi()["paths"].get(path)):
            headers = {"Allow": ", ".join(methods).upper()}  # Starlette lists only the first matching route's
        return build_problem_response(request.scope, error.status_code, error.detail, headers)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        messages, parameter = [], None
        for entry in error.errors():
            source, *path = entry["loc"]  # the source is "query", "body", "path" or "header"
            if path and isinstance(path[0], str):
                parameter = parameter or path[0]
                source = f"`{'.'.join(map(str, path))}`"
            messages.append(f"{source}: {entry['msg']}")
        return build_problem_response(request.scope, 422, "; ".join(messages), parameter=parameter)

    @app.exception_handler(ClientDisconnect)
    async def handle_disconnect(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=_CLIENT_CLOSED_REQUEST)
