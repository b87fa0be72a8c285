"""Reading request bodies, raw or multipart, with a size limit and a timeout for each chunk."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from fastapi import HTTPException, Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from crowncount.errors import BadInput, TooLarge
from crowncount.service.errors import BodyTooLarge
from crowncount.service.http.admission import RequestLease

_MAX_FIELD_COUNT = 5000


@dataclass(eq=False)
class MultipartField:
    name: str  # a raw body is the field `file`
    filename: str | None = None


async def read_chunks(request: Request, max_bytes: int, timeout_s: float) -> AsyncIterator[bytes]:
    def check_size(size: int) -> None:
        if size > max_bytes:
            raise BodyTooLarge(size, max_bytes)

    check_size(int(request.headers.get("content-length", 0)))
    size, chunks = 0, request.stream()
    while True:
        try:
            async with asyncio.timeout(timeout_s):
                chunk = await anext(chunks, b"")
        except TimeoutError:
            detail = f"No data of the body arrived for {timeout_s:g} s."
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        if not chunk:
            return
        check_size(size := size + len(chunk))
        yield chunk


async def read_field_chunks(
    request: Request, max_bytes: int, timeout_s: float
) -> AsyncIterator[tuple[MultipartField, bytes]]:
    """Yield each chunk of the body as it arrives, with its field. Every field starts with an empty chunk."""
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    chunks = read_chunks(request, max_bytes, timeout_s)
    if media_type.lower() != b"multipart/form-data":
        field = MultipartField("file")
        yield field, b""
        async for chunk in chunks:
            yield field, chunk
        return
    try:
        form = _MultipartParser(parameters.get(b"boundary", b""))
        async for chunk in chunks:
            for field_chunk in form.feed_chunk(chunk):
                yield field_chunk
    except FormParserError as error:
        raise HTTPException(400, f"The multipart body is malformed: {error}.") from error
    if not form.ended:
        raise HTTPException(400, "The multipart body is empty or cut short: it has no closing boundary.")


class _MultipartParser:
    def __init__(self, boundary: bytes) -> None:
        if not boundary:
            raise FormParserError("Content-Type gives no boundary")
        self.ended = False
        self._fields: list[MultipartField] = []
        self._chunks: list[tuple[MultipartField, bytes]] = []
        self._name, self._value = bytearray(), bytearray()
        self._parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin_field,
                "on_header_field": lambda data, start, end: self._name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": lambda: self._chunks.append((self._fields[-1], b"")),
                "on_part_data": lambda data, start, end: self._chunks.append((self._fields[-1], data[start:end])),
                "on_end": lambda: setattr(self, "ended", True),
            },
        )

    def feed_chunk(self, chunk: bytes) -> list[tuple[MultipartField, bytes]]:
        self._chunks = []
        self._parser.write(chunk)
        return self._chunks

    def _begin_field(self) -> None:
        if len(self._fields) == _MAX_FIELD_COUNT:
            raise TooLarge(f"The form has over {_MAX_FIELD_COUNT} fields.")
        self._fields.append(MultipartField(""))

    def _end_header(self) -> None:
        if self._name.lower() == b"content-disposition":
            _, parameters = parse_options_header(bytes(self._value))
            field = self._fields[-1]
            field.name = parameters.get(b"name", b"").decode(errors="replace")
            field.filename = parameters[b"filename"].decode(errors="replace") if b"filename" in parameters else None
        self._name.clear()
        self._value.clear()


async def read_fields(request: Request, lease: RequestLease, max_bytes: int, timeout_s: float) -> dict[str, bytes]:
    """Read the body into memory, charging it to `lease`, and return its fields by name."""
    chunks_by_field: dict[MultipartField, list[bytes]] = {}
    async for field, chunk in read_field_chunks(request, max_bytes, timeout_s):
        if chunk:
            lease.reserve_bytes(len(chunk))
        chunks_by_field.setdefault(field, []).append(chunk)
    fields: dict[str, bytes] = {}
    for field, chunks in chunks_by_field.items():
        if field.name in fields:
            raise BadInput(f"The form has the field '{field.name}' more than once.", parameter=field.name)
        fields[field.name] = b"".join(chunks)
        chunks.clear()
    return fields
