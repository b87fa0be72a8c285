"""Resumable uploads: tus 1.0.0 (https://tus.io), with its creation, expiration and termination extensions."""

import base64
from datetime import datetime
from email.utils import format_datetime
from pathlib import Path, PureWindowsPath
from typing import Annotated

from fastapi import Depends, Header, HTTPException, Request, Response
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from crowncount.errors import BadInput, Conflict, TooLarge, UnsupportedFormat
from crowncount.service.http.bodies import read_chunks
from crowncount.service.http.context import AppContext
from crowncount.service.http.problems import describe_problems
from crowncount.service.http.routes.access import Caller, ResponseModel, Service, create_store_router
from crowncount.service.http.spooling import sanitize_display_name
from crowncount.service.queries import Id
from crowncount.service.store.tables import ResumableUploadRow
from crowncount.service.tasks import uploads
from crowncount.service.tasks.jobs import quota
from crowncount.service.telemetry.audit import Actor

_PATH, _VERSION = "/v1/uploads", "1.0.0"
_MEDIA_TYPE = "application/offset+octet-stream"
_WRITE_BUFFER_BYTES = 1 << 20
_MAX_CHUNK_BYTES = 32 << 20  # the most data that one request loses if its replica is killed
router = create_store_router(_PATH, "Uploads")
router.responses = router.responses | describe_problems({412: f"The header Tus-Resumable is not {_VERSION}."})


class TusHeaders:
    """Normalizes the path and the method before routing, and adds Tus-Resumable to every response, errors included."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope.get("path", "").startswith(_PATH):
            return await self._app(scope, receive, send)
        if scope["path"] == f"{_PATH}/":  # not redirected, because clients resolve Location against their own URL
            scope["path"], scope["has_trailing_slash"] = _PATH, True
        if scope["method"] == "POST":  # for clients that cannot send PATCH
            scope["method"] = dict(scope["headers"]).get(b"x-http-method-override", b"POST").decode("latin-1")

        async def send_with_version(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"tus-resumable", _VERSION.encode())]
            await send(message)

        await self._app(scope, receive, send_with_version)


async def _check_tus_version(actor: Caller, tus_resumable: Annotated[str, Header()] = _VERSION) -> Actor:
    if tus_resumable != _VERSION:
        raise HTTPException(412, f"Send the header 'Tus-Resumable: {_VERSION}'.", {"Tus-Version": _VERSION})
    return actor


TusCaller = Annotated[Actor, Depends(_check_tus_version)]


class ResumableUpload(ResponseModel):
    id: str
    name: str
    bytes: int
    received_bytes: int
    expires_at: datetime


class ResumableUploads(ResponseModel):
    uploads: list[ResumableUpload]


def _build_progress_headers(upload: ResumableUploadRow) -> dict[str, str]:
    expires = format_datetime(upload.expires_at, usegmt=True)
    return {"Upload-Offset": str(upload.received_bytes), "Upload-Expires": expires, "Cache-Control": "no-store"}


def _parse_file_name(metadata: str) -> str:
    """Return `filename` or `name` from Upload-Metadata, which lists keys with base64-encoded values."""
    pairs = (pair.strip().partition(" ") for pair in metadata.split(","))
    try:
        values = {key: base64.b64decode(value, validate=True) for key, _, value in pairs}
    except ValueError:
        raise BadInput("Each value in the header Upload-Metadata must be in base64.") from None
    name = (values.get("filename") or values.get("name", b"")).decode(errors="replace")
    return sanitize_display_name(PureWindowsPath(name).name) or "image"


@router.options("", summary="What the service supports of tus", status_code=204)
async def describe_uploads(service: Service) -> Response:
    supported = {"Tus-Version": _VERSION, "Tus-Extension": "creation,expiration,termination"}
    return Response(status_code=204, headers=supported | {"Tus-Max-Size": str(service.settings.max_upload_bytes)})


@router.get("", summary="List one's uploads that no job has taken")
def list_uploads(actor: Caller, service: Service) -> ResumableUploads:
    with service.store.database.open_session() as session:
        return ResumableUploads(
            uploads=list(map(ResumableUpload.model_validate, uploads.list_user_uploads(session, actor.id)))
        )


@router.post("", summary="Begin an upload that can be resumed", status_code=201, response_class=Response)
def create_upload(
    actor: TusCaller,
    service: Service,
    request: Request,
    upload_length: Annotated[int, Header(ge=0)],
    upload_metadata: Annotated[str, Header(max_length=2000, description="`filename`, a space, and its base64.")] = "",
) -> Response:
    """`Location` ends with the upload's id. Once the upload is complete, submit it with `POST /v1/jobs?upload=ID`."""
    settings = service.settings
    if upload_length > settings.max_upload_bytes:
        raise TooLarge(f"The upload is too large: the limit is {settings.max_upload_bytes:,} bytes.")
    upload = ResumableUploadRow(
        name=_parse_file_name(upload_metadata), tus_metadata=upload_metadata, bytes=upload_length
    )
    with service.store.database.open_session() as session:
        quota.lock_user(session, actor.id)
        quota.QuotaUsage.query_usage(session, actor.id).check_bytes(settings, upload_length)
        uploads.add_upload(session, settings, actor, upload)
    # Location is relative, so that it stays valid behind a proxy that adds a path prefix.
    location = upload.id if request.scope.get("has_trailing_slash") else f"uploads/{upload.id}"
    return Response(status_code=201, headers=_build_progress_headers(upload) | {"Location": location})


@router.head("/{upload_id}", summary="Read how much of an upload has arrived", response_class=Response)
def read_upload_offset(upload_id: Id, actor: TusCaller, service: Service) -> Response:
    upload = uploads.get_upload(service.store, actor, upload_id)
    headers = _build_progress_headers(upload) | {"Upload-Length": str(upload.bytes)}
    if upload.tus_metadata:
        headers["Upload-Metadata"] = upload.tus_metadata
    return Response(headers=headers)


@router.patch("/{upload_id}", summary="Send more of an upload", status_code=204)
async def continue_upload(
    upload_id: Id, actor: TusCaller, service: Service, request: Request, upload_offset: Annotated[int, Header(ge=0)]
) -> Response:
    """The body is the file from `Upload-Offset` on, as `application/offset+octet-stream`."""
    upload = await run_in_threadpool(uploads.get_upload, service.store, actor, upload_id)
    if request.headers.get("content-type") != _MEDIA_TYPE:
        raise UnsupportedFormat(f"The header Content-Type must be {_MEDIA_TYPE}.")
    if upload_offset != upload.received_bytes:
        raise Conflict(f"The upload has {upload.received_bytes} bytes, so that must be the Upload-Offset.")
    async with contextmanager_in_threadpool(service.store.files.open_scratch_directory()) as directory:
        writer = _ChunkWriter(service, upload, directory / "piece")
        try:
            async for chunk in read_chunks(request, upload.bytes - upload_offset, service.settings.upload_timeout_s):
                await writer.write_bytes(chunk)
        except (ClientDisconnect, HTTPException) as error:  # the connection dropped or timed out
            await writer.store_chunk()
            if isinstance(error, HTTPException):
                # Of the 4xx statuses, tus-js-client retries only 409 and 423. It then reads the offset and resumes.
                detail = f"{error.detail} Resume from Upload-Offset {writer.upload.received_bytes}."
                raise HTTPException(409, detail, error.headers) from None
            raise
        await writer.store_chunk()
    return Response(status_code=204, headers=_build_progress_headers(writer.upload))


@router.delete("/{upload_id}", summary="Delete an upload", status_code=204)
def delete_upload(upload_id: Id, actor: TusCaller, service: Service) -> None:
    uploads.delete_upload(service.store, actor, upload_id)


class _ChunkWriter:
    """Buffers a request's body in a scratch file, and stores it in chunks of a bounded size."""

    def __init__(self, service: AppContext, upload: ResumableUploadRow, path: Path) -> None:
        self.upload = upload
        self._store, self._path = service.store, path
        self._offset = upload.received_bytes  # of the buffered chunk within the upload
        self._size = 0
        self._pending = bytearray()

    async def write_bytes(self, chunk: bytes) -> None:
        self._pending += chunk
        self._size += len(chunk)
        if self._size >= _MAX_CHUNK_BYTES:
            await self.store_chunk()
        elif len(self._pending) >= _WRITE_BUFFER_BYTES:
            await run_in_threadpool(self._flush_pending)

    async def store_chunk(self) -> None:
        if self._size:
            await run_in_threadpool(self._flush_pending)
            self.upload = await run_in_threadpool(
                uploads.append_piece, self._store, self.upload.id, self._offset, self._path
            )
            await run_in_threadpool(self._path.unlink)
            self._offset, self._size = self._offset + self._size, 0

    def _flush_pending(self) -> None:
        self._store.disk.check_free_space(len(self._pending))
        with self._path.open("ab") as file:
            file.write(self._pending)
        self._pending.clear()
