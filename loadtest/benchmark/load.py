"""Generates HTTP load with wrk, whose own CPU usage is negligible."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from crowncount.engines.hardware import count_usable_cores

_BOUNDARY = "benchmark-boundary-7f3a9c"


class LoadResult(NamedTuple):
    connections: int
    rate: float  # successful responses per second
    p50_ms: float
    p99_ms: float
    failure_count: int  # error statuses and socket errors


def build_request_body(file: Path, multipart: bool) -> tuple[str, bytes]:
    if not multipart:
        return "application/octet-stream", file.read_bytes()
    head = f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="file"; filename="image"\r\n\r\n'
    return f"multipart/form-data; boundary={_BOUNDARY}", b"%s%s\r\n--%s--\r\n" % (
        head.encode(),
        file.read_bytes(),
        _BOUNDARY.encode(),
    )


def apply_load(
    url: str, files: Sequence[Path], connections: int, seconds: int, multipart: bool = False, key: str | None = None
) -> LoadResult:
    with tempfile.TemporaryDirectory() as directory:
        bodies = [Path(directory, str(index)) for index in range(len(files))]
        for file, path in zip(files, bodies, strict=True):
            content_type, content = build_request_body(file, multipart)
            path.write_bytes(content)
        threads = max(min(connections, count_usable_cores() // 8), 1)
        options = [f"-t{threads}", f"-c{connections}", f"-d{seconds}", "--timeout=300"]
        options += ["-H", f"Authorization: Bearer {key}"] if key else []
        command = [
            "wrk",
            *options,
            "-s",
            str(Path(__file__).with_name("post.lua")),
            url,
            "--",
            content_type,
            *map(str, bodies),
        ]
        stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    response_count, error_status_count, socket_error_count, duration_us, p50_us, p99_us = map(
        float, stdout.splitlines()[-1].split()
    )
    return LoadResult(
        connections,
        (response_count - error_status_count) / duration_us * 1e6,
        p50_us / 1e3,
        p99_us / 1e3,
        int(error_status_count + socket_error_count),
    )
