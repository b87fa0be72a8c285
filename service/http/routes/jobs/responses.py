"""Shared code of the responses about a finished job, which carry an ETag and are compressed on request."""

import gzip
import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import Annotated, Any

import orjson
from fastapi import Depends, HTTPException, Request, Response
from pydantic import AfterValidator, Field

from crowncount.service.accounts.credentials import hash_secret
from crowncount.service.http.routes.access import Caller, Service
from crowncount.service.queries import Id
from crowncount.service.store.tables import Task
from crowncount.service.tasks.jobs import results

NOT_MODIFIED: dict[int | str, dict[str, Any]] = {304: {"description": "The response matches If-None-Match."}}
_RELEASE = version("crowncount")
_MIN_COMPRESSED_BYTES = 1000
_ACCEPTS_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))", re.IGNORECASE)
_NUMBER = r"-?[0-9]{1,9}(\.[0-9]{1,20})?"


def parse_bounds(text: str) -> tuple[float, float, float, float]:
    min_x, min_y, max_x, max_y = map(float, text.split(","))
    return min_x, min_y, max_x, max_y


def _check_pixel_order(text: str) -> str:
    left, top, right, bottom = parse_bounds(text)
    if right <= left or bottom <= top:
        raise ValueError("give left, top, right and bottom, in that order")
    return text


def _check_latitude_order(text: str) -> str:
    """Check the order of the latitudes. West may exceed east, across the 180th meridian."""
    _, south, _, north = parse_bounds(text)
    if north < south:
        raise ValueError("give west, south, east and north, in that order")
    return text


_Bounds = Annotated[str, Field(pattern=rf"^{_NUMBER}(,{_NUMBER}){{3}}$")]
DegreeBounds = Annotated[_Bounds, AfterValidator(_check_latitude_order)]
PixelBounds = Annotated[_Bounds, AfterValidator(_check_pixel_order)]


def _get_finished_job(id: Id, actor: Caller, service: Service) -> Task:
    return results.get_finished_job(service.store, actor, id)


FinishedJob = Annotated[Task, Depends(_get_finished_job)]


@dataclass(frozen=True)
class _ResponseBuilder:
    headers: dict[str, str]
    accepts_gzip: bool

    def build_json(self, content: dict[str, Any]) -> Response:
        return self.build_bytes(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY), "application/json")

    def build_bytes(self, content: bytes, media_type: str, headers: dict[str, str] | None = None) -> Response:
        headers = self.headers | (headers or {})
        if self.should_compress(media_type) and len(content) >= _MIN_COMPRESSED_BYTES:
            return Response(gzip.compress(content, 1), 200, headers | {"Content-Encoding": "gzip"}, media_type)
        return Response(content, 200, headers, media_type)

    def should_compress(self, media_type: str) -> bool:
        return self.accepts_gzip and not media_type.endswith(("/jpeg", ".kmz"))


async def _create_response_builder(job: FinishedJob, request: Request) -> _ResponseBuilder:
    """Respond with 304, before the survey is loaded, if the client already has this revision's response."""
    cache_key = (
        _RELEASE,
        job.id,
        results.get_revision_number(job),
        request.url.path,
        sorted(request.query_params.multi_items()),
    )
    tag = f'"{hash_secret(repr(cache_key))[:32]}"'
    # Without Cookie and Authorization, the browser's cache could serve these to its next user.
    headers = {
        "ETag": f"W/{tag}",
        "Cache-Control": "private, no-cache",
        "Vary": "Cookie, Authorization, Accept-Encoding",
    }
    client_tags = request.headers.get("if-none-match", "").strip()
    if client_tags == "*" or tag in client_tags:
        raise HTTPException(304, headers=headers)
    return _ResponseBuilder(headers, bool(_ACCEPTS_GZIP.search(request.headers.get("accept-encoding", ""))))


Responder = Annotated[_ResponseBuilder, Depends(_create_response_builder)]
