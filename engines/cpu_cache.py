"""Stores CPU engines that have passed the self-check, so that later processes skip compiling and checking them."""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from crowncount.engines.cpu_network import CpuEngine, describe_platform
from crowncount.engines.graph.sparse_head import BoxBranch
from crowncount.files import replace_atomically

log = logging.getLogger("crowncount.engine")
_MAX_CACHE_BYTES = 1 << 30
_SUFFIX = ".cpu-engine"


def load_or_build_engine(directory: Path, key: str, build_engine: Callable[[], CpuEngine]) -> CpuEngine:
    """Return the engine that is cached in `directory` under `key`, or else build it and cache it.

    The file name also depends on the processor, OpenVINO's version and the source code that builds and checks engines.
    The cache is only an optimisation: a file that is corrupt is rebuilt, and a failure to write is not an error.
    """
    package = Path(__file__).parent
    digest = hashlib.sha256(f"{key} {describe_platform()}".encode())
    for source in sorted([*package.glob("*.py"), *package.glob("graph/*.py")]):
        digest.update(source.read_bytes())
    path = directory / f"{digest.hexdigest()[:32]}{_SUFFIX}"
    with suppress(OSError, EOFError, BadZipFile, KeyError, ValueError, NotImplementedError):
        return _read_engine(path)
    engine = build_engine()
    try:
        _write_engine(path, engine)
        _evict_oldest(directory)
    except OSError as error:
        log.info("Cannot cache the compiled model in %s: %s.", directory, error.strerror)
    return engine


def _write_engine(path: Path, engine: CpuEngine) -> None:
    header = engine.precision, [(branch.features, branch.output, branch.activation) for branch in engine.box_branches]
    weights = [array for branch in engine.box_branches for layer in branch.layers for array in layer]
    blobs = [np.frombuffer(blob, np.uint8) for blob in engine.blobs]
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, np.array(json.dumps(header)), *weights, *blobs)


def _read_engine(path: Path) -> CpuEngine:
    """Read the arrays in the order of `_write_engine`. The archive's checksums detect corruption."""
    with np.load(path) as archive:
        arrays = iter([archive[f"arr_{index}"] for index in range(len(archive))])
    precision, branch_headers = json.loads(next(arrays).item())
    branches = [
        BoxBranch(features, output, [(next(arrays), next(arrays)) for _ in range(3)], activation)
        for features, output, activation in branch_headers
    ]
    return CpuEngine(precision, [array.tobytes() for array in arrays], branches)


def _evict_oldest(directory: Path) -> None:
    total_bytes = 0
    for path in sorted(directory.glob(f"*{_SUFFIX}"), key=lambda path: -path.stat().st_mtime):
        total_bytes += path.stat().st_size
        if total_bytes > _MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
