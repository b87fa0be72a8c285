"""File storage by key: in the data directory, or in an S3-compatible bucket."""

import errno
import logging
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from filelock import FileLock
from obstore import exceptions

from crowncount.errors import CrowncountError, Unavailable
from crowncount.files import replace_atomically
from crowncount.service.errors import DiskFull
from crowncount.service.settings import Settings
from crowncount.service.store.disk import DiskSpace
from crowncount.service.store.s3_bucket import S3Bucket
from crowncount.service.store.temp_directories import open_locked_directory

log = logging.getLogger("crowncount.store")
_MAX_UPLOAD_AGE = timedelta(days=2)  # longer than the largest upload takes at 5 Mbit/s
_MAX_COPY_BYTES = 5 * 10**9  # S3 copies no larger object in one call


class MissingFile(CrowncountError):
    def __init__(self, key: str) -> None:
        super().__init__(f"The stored file {key} is missing. All replicas must share one bucket or data directory.")


@contextmanager
def _translate_errors(key: str) -> Iterator[None]:
    """Raise Unavailable for a transient error, DiskFull for a full disk, and MissingFile for an absent file."""
    try:
        yield
    except (FileNotFoundError, exceptions.NotFoundError) as error:
        raise MissingFile(key) from error
    except exceptions.BaseError as error:
        log.warning("The bucket failed: %s", str(error).partition("\n")[0])
        raise Unavailable("The bucket cannot be reached, or refuses the service. Its log says more.", 5) from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFull from error
        raise


class Storage(ABC):
    def __init__(self, settings: Settings) -> None:
        self.cache_directory = settings.data_dir.absolute() / "cache"  # laid out by key, and safe to lose
        self.scratch_root = settings.data_dir.absolute() / "scratch"
        self._disk = DiskSpace(settings.data_dir)

    @staticmethod
    def from_settings(settings: Settings) -> Storage:
        return S3Storage(settings) if settings.s3_bucket else LocalStorage(settings)

    @contextmanager
    def open_scratch_directory(self) -> Iterator[Path]:
        """Yield an empty temporary directory on the data disk, since uploads can be too large for /tmp."""
        with _translate_errors("in scratch/"):
            self.scratch_root.mkdir(parents=True, exist_ok=True)
            with open_locked_directory(self.scratch_root) as directory:
                yield directory

    def write_bytes(self, key: str, content: bytes) -> None:
        with self.open_scratch_directory() as directory:
            self._disk.check_free_space(len(content))
            (directory / "content").write_bytes(content)
            self.put_file(key, directory / "content")

    def cache_file(self, key: str, download: Callable[[], Iterable[Any]]) -> Path:
        """Return the cache's file for `key`. If it is absent, it is written from the chunks that `download` returns."""
        path = self.cache_directory / key
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                with replace_atomically(path) as partial_file, partial_file.open("wb") as file:
                    for chunk in download():
                        self._disk.check_free_space(len(chunk))
                        file.write(chunk)
        return path

    @abstractmethod
    def put_file(self, key: str, file: Path) -> None:
        """Store a scratch file atomically. The file may be moved."""

    @abstractmethod
    def copy_file(self, source: str, key: str) -> None:
        """Store a copy under `key` that is unaffected by deleting `source`."""

    @abstractmethod
    def put_piece(self, prefix: str, offset: int, piece: Path) -> None:
        """Store a copy of `piece` as part of a larger file. Pieces may overlap where their bytes agree."""

    @abstractmethod
    def join_pieces(self, prefix: str, size: int, key: str) -> None:
        """Store the concatenated pieces under `key`, and keep the pieces. Raises MissingFile if there is a gap."""

    def get_joined_path(self, prefix: str) -> Path | None:
        """Return the path of the concatenated pieces under `prefix`, if the storage keeps them as one local file."""
        return None

    def abort_abandoned_uploads(self) -> None:  # noqa: B027
        """Free the space that interrupted writes still occupy in a bucket."""

    @abstractmethod
    def list_older_than(self, prefix: str, age: timedelta) -> list[str]:
        """Return the keys under `prefix` that were written more than `age` ago."""

    @abstractmethod
    def read_bytes(self, key: str) -> bytes: ...

    @abstractmethod
    def get_local_path(self, key: str) -> Path:
        """Return the file's path on this machine. A bucket's copy is cached, so a key's content must never change."""

    @abstractmethod
    def has_file(self, key: str) -> bool: ...

    @abstractmethod
    def list_sizes(self, prefix: str) -> dict[str, int]:
        """Return the size in bytes of each key under `prefix`."""

    @abstractmethod
    def delete_prefix(self, prefix: str) -> None: ...


class LocalStorage(Storage):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._root = settings.data_dir.absolute() / "files"

    def put_file(self, key: str, file: Path) -> None:
        with _translate_errors(key), replace_atomically(self._root / key) as partial_file:
            shutil.move(file, partial_file)

    def copy_file(self, source: str, key: str) -> None:
        with _translate_errors(source), replace_atomically(self._root / key) as partial_file:
            try:
                os.link(self._root / source, partial_file)
            except OSError:  # some network file systems have no hard links
                shutil.copyfile(self._root / source, partial_file)

    def put_piece(self, prefix: str, offset: int, piece: Path) -> None:
        joined = self._root / prefix / "joined"
        self._disk.check_free_space(piece.stat().st_size)
        with _translate_errors(prefix):
            joined.parent.mkdir(parents=True, exist_ok=True)
            joined.touch()
            with joined.open("r+b") as target, piece.open("rb") as source:
                if joined.stat().st_size < offset:  # writing beyond the end would silently insert zeros
                    raise MissingFile(prefix)
                target.seek(offset)
                shutil.copyfileobj(source, target, 1 << 20)
                target.flush()
                os.fsync(target.fileno())

    def join_pieces(self, prefix: str, size: int, key: str) -> None:
        joined = self._root / prefix / "joined"
        with _translate_errors(prefix):
            if not size:
                return self.write_bytes(key, b"")
            if joined.stat().st_size != size:
                raise MissingFile(prefix)
        self.copy_file(f"{prefix}/joined", key)

    def get_joined_path(self, prefix: str) -> Path | None:
        return self._root / prefix / "joined" if self.has_file(f"{prefix}/joined") else None

    def list_older_than(self, prefix: str, age: timedelta) -> list[str]:
        cutoff = time.time() - age.total_seconds()
        return [key for key, status in self._stat_files(prefix) if status.st_mtime < cutoff]

    def _stat_files(self, prefix: str) -> Iterator[tuple[str, os.stat_result]]:
        """Yield each key with its status, omitting files that are still being written or have just been deleted."""
        for parent, _, names in os.walk(self._root / prefix):
            for path in (Path(parent, name) for name in names):
                if not path.parent.name.startswith(".partial-"):
                    with suppress(FileNotFoundError):
                        yield path.relative_to(self._root).as_posix(), path.stat()

    def read_bytes(self, key: str) -> bytes:
        with _translate_errors(key):
            return (self._root / key).read_bytes()

    def get_local_path(self, key: str) -> Path:
        if not self.has_file(key):
            raise MissingFile(key)
        return self._root / key

    def has_file(self, key: str) -> bool:
        return (self._root / key).is_file()

    def list_sizes(self, prefix: str) -> dict[str, int]:
        return {key: status.st_size for key, status in self._stat_files(prefix)}

    def delete_prefix(self, prefix: str) -> None:
        shutil.rmtree(self._root / prefix, ignore_errors=True)


class S3Storage(Storage):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._bucket = S3Bucket(settings.s3_bucket or "", settings)
        self._store = self._bucket.client
        self._prefix = f"{settings.s3_prefix.strip('/')}/"

    def put_file(self, key: str, file: Path) -> None:
        with _translate_errors(key), file.open("rb") as stream:
            self._bucket.put_object(self._prefix + key, stream)

    def copy_file(self, source: str, key: str) -> None:
        with _translate_errors(source):
            if self._store.head(self._prefix + source)["size"] <= _MAX_COPY_BYTES:
                self._bucket.slow_client.copy(self._prefix + source, self._prefix + key)
            else:
                self.put_file(key, self.get_local_path(source))

    def put_piece(self, prefix: str, offset: int, piece: Path) -> None:
        self.put_file(f"{prefix}/{offset:020}-{piece.stat().st_size}", piece)

    def join_pieces(self, prefix: str, size: int, key: str) -> None:
        """The joined file stays in the cache, since this machine is about to read it."""
        self._disk.check_free_space(size)
        with _translate_errors(prefix), replace_atomically(self.cache_directory / key) as partial_file:
            with partial_file.open("wb") as joined:
                for piece in sorted(self.list_sizes(prefix)):
                    offset = int(piece.removeprefix(f"{prefix}/").partition("-")[0])
                    if offset > joined.tell():
                        raise MissingFile(prefix)
                    joined.write(self.read_bytes(piece)[joined.tell() - offset :])
            if partial_file.stat().st_size != size:
                raise MissingFile(prefix)
            self.put_file(key, partial_file)

    def list_older_than(self, prefix: str, age: timedelta) -> list[str]:
        with _translate_errors(prefix):
            objects = self._store.list(self._prefix + prefix).collect()
        cutoff = datetime.now(UTC) - age
        return [entry["path"].removeprefix(self._prefix) for entry in objects if entry["last_modified"] < cutoff]

    def read_bytes(self, key: str) -> bytes:
        with _translate_errors(key):
            return bytes(self._store.get(self._prefix + key).bytes())

    def get_local_path(self, key: str) -> Path:
        with _translate_errors(key):
            return self.cache_file(key, lambda: self._store.get(self._prefix + key).stream())

    def has_file(self, key: str) -> bool:
        with suppress(MissingFile), _translate_errors(key):
            return bool(self._store.head(self._prefix + key))
        return False

    def list_sizes(self, prefix: str) -> dict[str, int]:
        with _translate_errors(prefix):
            objects = self._store.list(self._prefix + prefix).collect()
        return {entry["path"].removeprefix(self._prefix): entry["size"] for entry in objects}

    def delete_prefix(self, prefix: str) -> None:
        keys = [self._prefix + key for key in self.list_sizes(prefix)]
        with _translate_errors(prefix):
            if keys:
                self._store.delete(keys)

    def abort_abandoned_uploads(self) -> None:
        self._bucket.abort_multipart_uploads(self._prefix, _MAX_UPLOAD_AGE)
