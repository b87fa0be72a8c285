"""Temporary directories that are locked while in use, so that those of a killed process can be found and removed."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK, _CONTENT = "lock", "files"
_MAX_UNLOCKED_AGE_S = 6 * 3600


@contextmanager
def open_locked_directory(parent: Path, prefix: str = "") -> Iterator[Path]:
    """Yield an empty directory that only this user can enter, and remove it afterwards."""
    with (
        tempfile.TemporaryDirectory(dir=parent, prefix=prefix, ignore_cleanup_errors=True) as outer,
        Path(outer, _LOCK).open("w") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        content = Path(outer, _CONTENT)
        content.mkdir()  # created after locking, so that cleanup never finds it unlocked
        yield content


def remove_abandoned_directories(parent: Path, prefix: str = "") -> None:
    """Remove this user's locked directories whose processes have died."""
    for outer in parent.glob(f"{prefix}*"):
        with suppress(OSError):  # it is in use, or has just been removed
            if outer.lstat().st_uid == os.getuid() and (outer / _CONTENT).is_dir():
                with (outer / _LOCK).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(outer)


def remove_unlocked_directories(parent: Path) -> None:
    """Remove old directories that were never locked. `parent` must hold only temporary directories."""
    for outer in parent.glob("*"):
        with suppress(FileNotFoundError):
            modified_at = max(path.stat().st_mtime for path in (outer, *outer.iterdir()))
            if not (outer / _CONTENT).exists() and time.time() - modified_at > _MAX_UNLOCKED_AGE_S:
                shutil.rmtree(outer)
