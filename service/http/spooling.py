"""Uploads that may be larger than memory, streamed to disk as they arrive."""

import dataclasses
import unicodedata
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from pathlib import PureWindowsPath

from fastapi import Request
from fastapi.concurrency import contextmanager_in_threadpool, run_in_threadpool

from crowncount.errors import BadInput
from crowncount.service.http.bodies import MultipartField, read_field_chunks
from crowncount.service.http.context import get_context
from crowncount.service.http.parameters import MAX_OPTION_BYTES
from crowncount.service.store.spooled_file import SpooledFile

_WRITE_BUFFER_BYTES = 1 << 20


@dataclasses.dataclass
class SpooledForm:
    uploads: list[SpooledFile]
    options: dict[MultipartField, bytes]

    def get_single_file(self, name: str) -> SpooledFile | None:
        if len(matches := [upload for upload in self.uploads if upload.field == name]) > 1:
            raise BadInput(f"The form has the field '{name}' more than once.")
        return matches[0] if matches else None


def sanitize_display_name(name: str) -> str:
    """Return the last 200 characters of `name`, with each unprintable character replaced by a question mark."""
    return "".join(character if _is_displayable(character) else "?" for character in name).strip()[-200:]


def _is_displayable(character: str) -> bool:
    """Extend `isprintable` with the wide space of Chinese and Japanese, and the joiners of Persian and Hindi."""
    return character.isprintable() or character in "\u200c\u200d" or unicodedata.category(character) == "Zs"


@asynccontextmanager
async def spool_form(request: Request, file_fields: Collection[str], max_bytes: int) -> AsyncIterator[SpooledForm]:
    """Read a form. File fields stay on disk until the block ends, and all other fields are options."""
    context, form = get_context(request), SpooledForm([], {})
    async with contextmanager_in_threadpool(context.store.files.open_scratch_directory()) as directory:
        current, pending = None, bytearray()

        async def flush_pending() -> None:
            if current:
                context.store.disk.check_free_space(len(pending))
                await run_in_threadpool(form.uploads[-1].append, pending)
                pending.clear()

        async for field, chunk in read_field_chunks(request, max_bytes, context.settings.upload_timeout_s):
            if field.name not in file_fields:
                form.options[field] = form.options.get(field, b"") + chunk
                if field.filename is not None or len(form.options[field]) > MAX_OPTION_BYTES:
                    raise BadInput(
                        f"The form's field '{field.name}' is not known as a file, and an option is text of at most "
                        f"{MAX_OPTION_BYTES:,} bytes. Files go in: {', '.join(file_fields)}."
                    )
                continue
            if field is not current:
                await flush_pending()
                name = field.filename and sanitize_display_name(PureWindowsPath(field.filename).name)
                form.uploads.append(SpooledFile(field.name, name, directory / f"upload-{len(form.uploads) + 1}"))
                current = field
            pending += chunk
            if len(pending) >= _WRITE_BUFFER_BYTES:
                await flush_pending()
        await flush_pending()
        yield form


@asynccontextmanager
async def spool_file(request: Request, max_bytes: int) -> AsyncIterator[SpooledFile]:
    """Read one file, which is the raw body or the field `file`."""
    async with spool_form(request, ["file"], max_bytes) as form:
        if form.options or (upload := form.get_single_file("file")) is None:
            raise BadInput("The form must have the one field 'file'. Options go in the query.")
        yield upload
