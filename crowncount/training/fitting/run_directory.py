"""A training run's output directory: its files, its lock, and the progress log that other programs read."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from crowncount.errors import BadInput
from crowncount.files import write_atomically

ProgressEvent = dict[str, Any]


def _has_changed(stored: Any, current: Any) -> bool:
    """Return whether a stored setting has changed. Keys that an older version did not store are ignored."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return any(_has_changed(value, current.get(key)) for key, value in stored.items())
    return bool(stored != current)


class RunDirectory:
    def __init__(self, path: Path, listener: Callable[[ProgressEvent], None] | None = None) -> None:
        self.path, self._listener = path, listener
        self.plan, self.progress = path / "run.json", path / "progress.jsonl"
        self.last, self.best = path / "last.pt", path / "best.pt"
        self.weights, self.model = path / "model.pt", path / "model.onnx"

    def write_event(self, event: str, **fields: Any) -> None:
        line = {"event": event, "time": datetime.now(UTC).isoformat(timespec="seconds"), **fields}
        with self.progress.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")
        if self._listener:
            self._listener(line)

    @contextmanager
    def acquire_lock(self, plan: dict[str, Any], resume: bool) -> Iterator[None]:
        """Lock the directory for one run. Raise BadInput if that would overwrite or corrupt another run."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise BadInput(f"Another training run is using {self.path}.") from None
        except OSError as error:
            raise BadInput(f"Cannot write to {self.path}: {error.strerror}.") from error
        with lock:
            self._check_resumable(plan, resume)
            write_atomically(self.plan, json.dumps(plan, indent=2).encode())
            try:
                yield
            except KeyboardInterrupt:
                self.write_event("stopped")
                raise
            except Exception as error:
                self.write_event("failed", message=str(error))
                raise

    def _check_resumable(self, plan: dict[str, Any], resume: bool) -> None:
        if self.model.exists():
            raise BadInput(f"{self.path} holds a finished model. Choose another `out`.")
        if not any(path.exists() for path in (self.last, self.best, self.weights)):
            return
        try:
            stored = json.loads(self.plan.read_bytes())
        except OSError, ValueError:
            raise BadInput(
                f"{self.path} holds weights but no readable {self.plan.name}. Choose another `out`."
            ) from None
        if not resume:
            raise BadInput(f"{self.path} holds an unfinished run. Pass `resume`, or choose another `out`.")
        if changed := [key for key in stored if _has_changed(stored[key], plan.get(key))]:
            raise BadInput(f"Cannot resume: these differ from the run in {self.plan}: {', '.join(changed)}.")
