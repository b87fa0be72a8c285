"""Files at s3:// and https:// URLs, read by byte ranges.

A `RemoteFile` is pinned to the ETag that it had when it was connected, and a read raises BadInput if the file has
changed since. Fetched ranges are cached in memory, because neighbouring windows of a raster share its blocks.
"""

import io
import os
import re
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import unquote

from cachetools import LRUCache
from obstore import exceptions
from obstore.store import S3Store

from crowncount.errors import BadInput, TooLarge, Unavailable
from crowncount.survey.options import SurveySettings

if TYPE_CHECKING:
    import httpx

_CHUNK_BYTES = 16 << 10  # the unit of fetching and caching
_MAX_CONCURRENT_REQUESTS = 8
_MAX_WHOLE_BYTES = 512 << 20  # of a file that is not a raster, and so is read whole
_MAX_UNRANGED_BYTES = 64 << 20  # of a file whose server ignores the Range header
_TIMEOUT_S, _RETRY_DELAYS_S = 30, (0.2, 1, 3)

_chunk_cache: LRUCache[tuple[str, int], bytes] = LRUCache(256 << 20, getsizeof=len)
_cache_lock = threading.Lock()


def is_url(location: object) -> bool:
    return isinstance(location, str) and location.lower().startswith(("s3://", "https://", "http://"))


def get_display_path(location: str | Path) -> Path:
    """Return a local path as it is, and a URL's host and path without the credentials that it may contain."""
    if not is_url(location):
        return Path(location)
    scheme, _, rest = str(location).partition("://")
    return Path(rest if scheme.lower() == "s3" else unquote(re.sub(r"^[^/]*@|[?#].*", "", rest)))


def resolve_file(location: str | Path, settings: SurveySettings | None = None) -> Path | RemoteFile:
    """Resolve a path or URL that a local user gave. The service must not use this, because it follows redirects."""
    if is_url(location):
        return RemoteFile.connect(str(location), settings or SurveySettings.resolve(), follow_redirects=True)
    return Path(location)


def open_s3_url(url: str, settings: SurveySettings, timeout_s: int = _TIMEOUT_S) -> tuple[S3Store, str]:
    """Return a client for the bucket of an s3:// URL, and the key. As in the AWS CLI, the key is not URL-encoded."""
    bucket, _, key = url[len("s3://") :].partition("/")
    if not re.fullmatch(r"\w[\w.-]*", bucket, re.ASCII):
        raise BadInput(f"{url} is not a valid S3 URL. The form is s3://BUCKET/KEY.")
    config = {
        "endpoint": settings.s3_endpoint,
        "region": settings.s3_region,
        "access_key_id": settings.s3_access_key_id,
        "secret_access_key": settings.s3_secret_access_key and settings.s3_secret_access_key.get_secret_value(),
    }
    return _create_s3_store(bucket, timeout_s, **{name: value for name, value in config.items() if value}), key


@lru_cache(maxsize=32)
def _create_s3_store(bucket: str, timeout_s: int, **config: str) -> S3Store:
    return S3Store(
        bucket,
        config=config,  # type: ignore[arg-type]
        # `timeout` covers a whole download. `read_timeout` covers a stall, and also the sending of a request's body.
        client_options={"allow_http": True, "timeout": timedelta(hours=6), "read_timeout": f"{timeout_s}s"},
        retry_config={"max_retries": len(_RETRY_DELAYS_S), "retry_timeout": timedelta(seconds=timeout_s)},
    )


@cache
def _get_http_client() -> httpx.Client:
    import httpx

    return httpx.Client(timeout=_TIMEOUT_S, headers={"Accept-Encoding": "identity"})


class RemoteFile(ABC):
    """One version of a remote file. `name`, `open` and `read_bytes` behave as those of a `Path` do."""

    size: int
    etag: str  # from an HTTP server that sends no ETag, its Last-Modified; empty if it sends neither

    def __init__(self, url: str) -> None:
        self.url = url
        self.name = get_display_path(url).name
        self._label = f"{url.partition('://')[0]}://{get_display_path(url)}"
        self._cache_key = uuid.uuid4().hex

    @staticmethod
    def connect(
        url: str, settings: SurveySettings, etag: str | None = None, follow_redirects: bool = False
    ) -> RemoteFile:
        """Read the size and the ETag of the file at `url`.

        Raises BadInput if the file is missing, is forbidden or no longer has the expected `etag`, and Unavailable if
        its server cannot be reached.
        """
        if not is_url(url):
            raise BadInput(f"{url} is not an s3:// or https:// URL.")
        file = _S3File(url, settings) if url.lower().startswith("s3") else _HttpFile(url, follow_redirects)
        if etag is not None and file.etag != etag:
            raise file._create_changed_error()
        return file

    def open(self, mode: str = "rb") -> BinaryIO:
        return io.BufferedReader(RangeReader(self), _CHUNK_BYTES)

    def read_bytes(self) -> bytes:
        if self.size > _MAX_WHOLE_BYTES:
            raise TooLarge(f"{self._label} is over {_MAX_WHOLE_BYTES:,} bytes, which only a TIFF or JPEG 2000 may be.")
        return self._fetch_range(0, self.size) if self.size else b""

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Return the bytes of each (start, end) range. Each run of uncached chunks takes one request."""
        ranges = [(start, min(end, self.size)) for start, end in ranges]
        indexes = sorted({index for start, end in ranges for index in _get_chunk_indexes(start, end)})
        with _cache_lock:
            chunks = {index: chunk for index in indexes if (chunk := _chunk_cache.get((self._cache_key, index)))}
        missing = enumerate(index for index in indexes if index not in chunks)
        runs = [[index for _, index in run] for _, run in groupby(missing, lambda pair: pair[1] - pair[0])]
        if runs:
            with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
                for fetched in pool.map(self._fetch_chunks, runs):
                    chunks |= fetched
        contents = []
        for start, end in ranges:
            joined = b"".join(chunks[index] for index in _get_chunk_indexes(start, end))
            contents.append(joined[start % _CHUNK_BYTES :][: end - start])
        return contents

    def _fetch_chunks(self, indexes: list[int]) -> dict[int, bytes]:
        content = self._fetch_range(indexes[0] * _CHUNK_BYTES, min((indexes[-1] + 1) * _CHUNK_BYTES, self.size))
        chunks = {index: content[n * _CHUNK_BYTES : (n + 1) * _CHUNK_BYTES] for n, index in enumerate(indexes)}
        with _cache_lock:
            _chunk_cache.update({(self._cache_key, index): chunk for index, chunk in chunks.items()})
        return chunks

    def _pin_version(self, size: int, etag: str, identifies_content: bool) -> None:
        """Connections share cached chunks only under a real ETag: Last-Modified misses a change within one second."""
        self.size, self.etag = size, etag
        if identifies_content:
            self._cache_key = f"{size} {etag} {self.url}"

    def _create_changed_error(self) -> BadInput:
        return BadInput(f"{self._label} changed while it was in use: it no longer has the same ETag. Survey it again.")

    @abstractmethod
    def _fetch_range(self, start: int, end: int) -> bytes:
        """Request exactly these bytes of the pinned version."""


def _get_chunk_indexes(start: int, end: int) -> range:
    return range(start // _CHUNK_BYTES, (end - 1) // _CHUNK_BYTES + 1) if start < end else range(0)


class _S3File(RemoteFile):
    def __init__(self, url: str, settings: SurveySettings) -> None:
        super().__init__(url)
        with self._translate_errors():
            self._store, self._key = open_s3_url(url, settings)
            if not self._key or self._key.endswith("/"):
                raise BadInput(f"{url} is a prefix, not an object. Give the URL of each file.")
            metadata = self._store.head(self._key)
        self._pin_version(metadata["size"], metadata["e_tag"] or "", bool(metadata["e_tag"]))

    def _fetch_range(self, start: int, end: int) -> bytes:
        with self._translate_errors():
            response = self._store.get(self._key, options={"range": (start, end), "if_match": self.etag or None})
            return bytes(response.bytes())

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.PreconditionError:
            raise self._create_changed_error() from None
        except FileNotFoundError, ValueError, exceptions.NotFoundError, exceptions.InvalidPathError:
            raise BadInput(f"{self._label} does not exist.") from None
        except exceptions.PermissionDeniedError, exceptions.UnauthenticatedError:
            raise BadInput(f"Access to {self._label} was denied. Check the S3 credentials.") from None
        except exceptions.BaseError as error:
            reason = str(error).partition("\n")[0]
            if "redirect" in reason.lower():
                raise BadInput(f"{self._label} is in another region than CROWNCOUNT_S3_REGION.") from None
            raise Unavailable(
                f"{self._label} cannot be read. Check the S3 endpoint and credentials: {reason}", 5
            ) from error


class _HttpFile(RemoteFile):
    def __init__(self, url: str, follow_redirects: bool) -> None:
        super().__init__(url)
        self._follow_redirects = follow_redirects
        # A presigned URL permits only GET, so the metadata comes from a one-byte range instead of from HEAD.
        response, content = self._request_range(0, 1)
        self._content = content if response.status_code == 200 else None  # the server ignored Range
        self._pin_version(*self._parse_version(response, content), "etag" in response.headers)

    def _fetch_range(self, start: int, end: int) -> bytes:
        if self._content is not None:
            return self._content[start:end]
        response, content = self._request_range(start, end)
        if self._parse_version(response, content) != (self.size, self.etag):
            raise self._create_changed_error()
        if (
            response.headers.get("content-range") != f"bytes {start}-{end - 1}/{self.size}"
            or len(content) != end - start
        ):
            raise BadInput(f"The server of {self._label} returned other bytes than the requested range.")
        return content

    def _parse_version(self, response: httpx.Response, content: bytes) -> tuple[int, str]:
        size = (
            str(len(content))
            if response.status_code == 200
            else response.headers.get("content-range", "").partition("/")[2]
        )
        if not size.isdecimal():
            raise BadInput(f"The server of {self._label} does not report the file's size in Content-Range.")
        return int(size), response.headers.get("etag") or response.headers.get("last-modified", "")

    def _request_range(self, start: int, end: int) -> tuple[httpx.Response, bytes]:
        """Send one range request. Network errors, 429 and 5xx are retried after each of `_RETRY_DELAYS_S`."""
        import httpx

        headers = {"Range": f"bytes={start}-{end - 1}"}
        for delay_s in (0, *_RETRY_DELAYS_S):
            time.sleep(delay_s)
            try:
                with _get_http_client().stream(
                    "GET", self.url, headers=headers, follow_redirects=self._follow_redirects
                ) as response:
                    if not (response.is_server_error or response.status_code == 429):
                        return response, self._read_body(response, max(end - start, _MAX_UNRANGED_BYTES))
                    reason = f"HTTP {response.status_code}"
            except httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.TooManyRedirects, UnicodeError:
                raise BadInput(f"{self._label} is not a valid URL, or redirects to one that is not.") from None
            except httpx.TransportError as error:
                reason = str(error) or type(error).__name__
        raise Unavailable(f"{self._label} cannot be reached: {reason}.", 5)

    def _read_body(self, response: httpx.Response, max_bytes: int) -> bytes:
        if response.is_redirect:
            raise BadInput(f"{self._label} redirects to another URL, which is not followed. Give the final URL.")
        if response.status_code not in (200, 206, 416):  # an empty file gives 416, with its size in Content-Range
            raise BadInput(f"{self._label} cannot be read: HTTP {response.status_code} {response.reason_phrase}.")
        content = bytearray()
        for chunk in response.iter_raw():
            content += chunk
            if len(content) > max_bytes:
                raise BadInput(f"The server of {self._label} does not support range requests. Download the file first.")
        return bytes(content)


class RangeReader(io.RawIOBase):
    """A seekable binary stream over a `RemoteFile`."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        (content,) = self._read_ranges([(self._position, self._position + len(buffer))])
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _read_ranges(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        return self._file.read_ranges(ranges)
