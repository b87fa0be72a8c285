"""Uploaded datasets. A zip is validated, extracted in isolation and rewritten in one layout before any training."""

import hashlib
import shutil
import stat
import zipfile
import zlib
from contextlib import suppress
from itertools import count
from pathlib import Path, PureWindowsPath

import orjson
from sqlalchemy import select
from sqlalchemy.orm import Session

from crowncount.errors import BadInput, Conflict, TooLarge, UnsupportedFormat
from crowncount.service.store.state import Store
from crowncount.service.store.tables import UNFINISHED_STATES, Task
from crowncount.service.tasks import child_process, lifecycle
from crowncount.service.telemetry.audit import Actor

_MAX_FILES = 500_000
_UTF8_FLAG = 0x800
_MAX_EXPANSION_RATIO, _ALWAYS_ALLOWED_BYTES = 20, 256 << 20  # images hardly shrink in a zip
_EXTRACTION_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError


def _get_upload_key(dataset_id: str) -> str:
    return f"{lifecycle.get_temp_prefix(dataset_id)}/upload.zip"


def _get_dataset_key(dataset_id: str) -> str:
    return f"{lifecycle.get_task_prefix(dataset_id)}/dataset.zip"


def create_dataset(store: Store, actor: Actor, file: Path, name: str, gsd_m: float | None) -> Task:
    _check_zip(file, store.settings.max_upload_bytes)
    with lifecycle.reserve_task_id(store) as task_id:
        store.files.put_file(_get_upload_key(task_id), file)
        with store.database.open_exclusive_session() as session:
            task = Task(id=task_id, kind="dataset", name=_choose_unique_name(session, name), spec={"gsd_m": gsd_m})
            return lifecycle.add_task(session, actor, task)


def _choose_unique_name(session: Session, name: str) -> str:
    """Return `name`, with a number appended if another dataset already has it."""
    others = Task.kind == "dataset", Task.state.in_((*UNFINISHED_STATES, "done"))
    existing_names = set(session.scalars(select(Task.name).where(*others)))
    if name not in existing_names:
        return name
    return next(f"{name} ({number})" for number in count(2) if f"{name} ({number})" not in existing_names)


def _check_zip(file: Path, max_bytes: int) -> None:
    """Reject an oversized or unsafe zip. Declared sizes are reliable, since zipfile extracts no more than them."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
    except _EXTRACTION_ERRORS as error:
        raise UnsupportedFormat(
            "The dataset is not a zip, or is cut short. Zip its directory, and send that."
        ) from error
    limit = min(max(file.stat().st_size * _MAX_EXPANSION_RATIO, _ALWAYS_ALLOWED_BYTES), max_bytes)
    if len(members) > _MAX_FILES or sum(member.file_size for member in members) > limit:
        raise TooLarge(f"The zip unpacks to over {limit:,} bytes, or to over {_MAX_FILES:,} files.")
    for member in members:
        path = PureWindowsPath(member.filename)  # it accepts both separators
        if path.anchor or ".." in path.parts or stat.S_ISLNK(member.external_attr >> 16):
            raise BadInput(f"The zip's entry '{member.filename}' is a link, or lies outside the zip.")


def _extract_zip(file: Path, directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                with suppress(UnicodeError):  # macOS writes UTF-8 names without setting the flag
                    if not member.flag_bits & _UTF8_FLAG:
                        member.filename = member.filename.encode("cp437").decode()
                member.filename = member.filename.replace("\\", "/")  # as some Windows programs write them
                archive.extract(member, directory)
    except (*_EXTRACTION_ERRORS, OSError) as error:
        raise BadInput(f"The zip cannot be unpacked: {getattr(error, 'strerror', None) or error}.") from error
    directory.mkdir(exist_ok=True)
    return directory


def check_dataset(store: Store, task: Task) -> None:
    directory = child_process.get_workspace(store, task)
    upload, clean = (
        _extract_zip(store.files.get_local_path(_get_upload_key(task.id)), directory / "upload"),
        directory / "clean",
    )
    shutil.rmtree(clean, ignore_errors=True)
    gsd = [f"--gsd-m={task.spec['gsd_m']}"] if task.spec["gsd_m"] else []
    child_process.run_module(
        store, task, ["crowncount.training.dataset.from_upload", upload, clean, directory / "summary.json", *gsd]
    )
    with store.files.open_scratch_directory() as scratch:
        with zipfile.ZipFile(scratch / "dataset.zip", "w") as archive:
            for path in sorted(clean.rglob("*")):
                archive.write(path, path.relative_to(clean))
        size = (scratch / "dataset.zip").stat().st_size
        store.files.put_file(_get_dataset_key(task.id), scratch / "dataset.zip")
    with store.database.open_session() as session:
        lifecycle.end_task(
            session, task, "done", outcome=orjson.loads((directory / "summary.json").read_bytes()), bytes=size
        )


def get_ready_dataset(session: Session, actor: Actor, dataset_id: str) -> Task:
    dataset = lifecycle.get_task(session, actor, "dataset", dataset_id)
    if dataset.state != "done":
        raise Conflict(f"The dataset '{dataset.name}' cannot be used: its check is {dataset.state}.")
    return dataset


def unpack_dataset(store: Store, task: Task) -> Path:
    """Extract the dataset of a run or an evaluation into its workspace, and return the directory."""
    return _extract_zip(
        store.files.get_local_path(_get_dataset_key(task.spec["dataset"])),
        child_process.get_workspace(store, task) / "data",
    )


def hash_images(directory: Path, split: str) -> list[str]:
    """Return the SHA-256 of each image in one split of an extracted dataset."""
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in directory.glob(f"images/{split}/*")]
