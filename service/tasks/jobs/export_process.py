"""Renders a large survey in a child process, which runs this module as its program.

The libraries that write a million trees hold the GIL for seconds, which would stall every other request. A process
can also be killed when its client disconnects, and returns all of its memory when it exits.
"""

import asyncio
import ctypes
import gzip
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import BinaryIO

from crowncount.errors import CrowncountError, Unavailable
from crowncount.service.errors import DiskFull
from crowncount.service.store.disk import DiskSpace
from crowncount.subprocesses import ChildProcessFailed, run_module
from crowncount.survey.export import formats
from crowncount.survey.inventory.survey import Survey

MAX_IN_PROCESS_TREES = 20_000
_MAX_BYTES_PER_TREE = 1000  # in the request and the largest format together
_TIMEOUT_S, _NICENESS = 3600, 10
_REJECTED = "The pickled error is on standard output."
_export_lock = asyncio.Lock()


async def export_survey_async(disk: DiskSpace, survey: Survey, format: str, compress: bool) -> BinaryIO:
    """Run `export_survey` for one request at a time. Cancelling this coroutine kills the child process."""
    cancelled = threading.Event()

    def check_cancelled() -> None:
        if cancelled.is_set():
            raise CrowncountError("The export was cancelled.")

    async with _export_lock:
        try:
            return await asyncio.to_thread(export_survey, disk, survey, format, compress, check_cancelled)
        finally:
            cancelled.set()


def export_survey(
    disk: DiskSpace, survey: Survey, format: str, compress: bool, on_poll: Callable[[], None]
) -> BinaryIO:
    """Return the rendered survey as an unnamed temporary file, positioned at its start.

    The temporary files are kept in memory if the disk is full, since users download results before they delete them.
    """
    try:
        disk.check_free_space(sum(result.count for result in survey.results) * _MAX_BYTES_PER_TREE)
    except DiskFull:
        request, output = _create_memory_file(), _create_memory_file()
        environment = {"TMPDIR": "/dev/shm"}  # GDAL writes a GeoPackage to a named file
    else:
        request, output = (tempfile.TemporaryFile(dir=disk.directory) for _ in range(2))  # noqa: SIM115
        environment = {"TMPDIR": tempfile.gettempdir()}
    with request, output:
        pickle.dump((survey.map_results(replace), format, compress), request, pickle.HIGHEST_PROTOCOL)
        request.seek(0)
        try:
            run_module(
                [__name__],
                timeout_s=_TIMEOUT_S,
                niceness=_NICENESS,
                environment=environment,
                stdin=request,
                stdout=output,
                on_poll=on_poll,
            )
        except (ChildProcessFailed, TimeoutError) as error:
            if str(error) == _REJECTED:
                output.seek(0)
                raise pickle.load(output) from None
            raise Unavailable("The file could not be written. The service may have too little memory.", 60) from error
        os.lseek(output.fileno(), 0, os.SEEK_SET)
        return os.fdopen(os.dup(output.fileno()), "rb")


def _create_memory_file() -> BinaryIO:
    """Unlike a file in /dev/shm, this is not limited to 64 MB in a container. Some Pythons lack os.memfd_create."""
    return os.fdopen(ctypes.CDLL(None).memfd_create(b"crowncount-export", 0), "w+b")


def _render_standard_input() -> None:
    survey, format, compress = pickle.load(sys.stdin.buffer)
    try:
        content = formats.render_survey(survey, format)
    except CrowncountError as error:
        pickle.dump(error, sys.stdout.buffer)
        sys.exit(_REJECTED)
    sys.stdout.buffer.write(gzip.compress(content, 1) if compress else content)


if __name__ == "__main__":
    _render_standard_input()
