"""Authentication dependencies, base schemas and error responses for the routes that use the store."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel

from crowncount.service.http.bodies import read_chunks
from crowncount.service.http.context import AppContext, get_context
from crowncount.service.http.problems import describe_problems
from crowncount.service.telemetry.audit import Actor

_MAX_JSON_BYTES = 64 << 10
_PROBLEMS = describe_problems(
    {
        400: "The body is malformed.",
        401: "A key or a sign-in is needed.",
        403: "The caller's role or key does not permit this, or the CSRF token is missing.",
        404: "The resource does not exist, or belongs to another user.",
        408: "The upload stalled.",
        409: "The request conflicts with the resource's current state.",
        413: "The body is over a limit, or over the quota.",
        415: "A file is not in a supported format.",
        422: "A parameter, a field or a file cannot be used.",
        429: "Too many attempts, or too many unfinished jobs.",
        503: "The database or the bucket cannot be reached, or the disk is full. Retry-After says when to try again.",
    }
)
BINARY_SCHEMA = {"type": "string", "format": "binary"}


class RequestModel(BaseModel, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True):
    """The base class of request bodies. Unknown fields are rejected."""


class ResponseModel(BaseModel, from_attributes=True, use_attribute_docstrings=True):
    """The base class of response bodies, which can be populated from ORM rows."""


class _LimitedBodyRoute(APIRoute):
    """Applies a size limit and a timeout to JSON bodies, which FastAPI reads in full before authentication."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_with_limits(request: Request) -> Response:
            if not self.body_field:
                return await handle(request)
            chunks = read_chunks(request, _MAX_JSON_BYTES, get_context(request).settings.upload_timeout_s)
            body = b"".join([chunk async for chunk in chunks])

            async def receive_body() -> dict[str, Any]:
                return {"type": "http.request", "body": body}

            return await handle(Request(request.scope, receive_body))

        return handle_with_limits


def create_store_router(prefix: str, tag: str) -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], responses=_PROBLEMS, route_class=_LimitedBodyRoute)


async def _resolve_context(request: Request) -> AppContext:
    return get_context(request)


async def _authenticate_caller(
    request: Request, _: Annotated[Any, Depends(HTTPBearer(scheme_name="key", auto_error=False))]
) -> Actor:
    return await get_context(request).authenticator.authenticate_request(request)


Service = Annotated[AppContext, Depends(_resolve_context)]
Caller = Annotated[Actor, Depends(_authenticate_caller)]


async def _require_admin(actor: Caller) -> Actor:
    if not actor.admin:
        raise HTTPException(403, "Only an administrator may do this.")
    return actor


Admin = Annotated[Actor, Depends(_require_admin)]


async def _resolve_owner_filter(
    actor: Caller, everyone: Annotated[bool, Query(description="For administrators: list those of every user.")] = False
) -> int | None:
    if not everyone:
        return actor.id
    await _require_admin(actor)
    return None


# The id of the user whose resources to list; None for all.
OwnerFilter = Annotated[int | None, Depends(_resolve_owner_filter)]


def build_attachment_header(name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='', errors='replace')}"}
