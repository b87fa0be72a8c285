"""Resumable uploads, which arrive in pieces through any replica and are then claimed by a job as its images.

A piece is stored before it is counted in the database, so `received_bytes` never exceeds what is stored. A connection
that timed out may still store its last piece while its successor runs. Both carry the same bytes of the same file, so
pieces may overlap and need no lock.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path

from sqlalchemy import ColumnElement, case, delete, exists, func, select, update
from sqlalchemy.orm import Session

from crowncount.errors import BadInput, Conflict, NotFound, TooMany
from crowncount.service.settings import Settings
from crowncount.service.store.state import Store
from crowncount.service.store.tables import ResumableUploadRow, Task, utc_now
from crowncount.service.telemetry.audit import Actor

_MAX_UPLOADS = 10_000  # for each user: twice the largest set of photos


def _get_prefix(upload_id: str) -> str:
    return f"uploads/{upload_id}"


def _compute_expiry(settings: Settings) -> datetime:
    return utc_now() + timedelta(hours=settings.upload_expiry_hours)


def _is_open() -> ColumnElement[bool]:
    """Match the uploads that no job has claimed and that have not expired."""
    return ResumableUploadRow.task_id.is_(None) & (ResumableUploadRow.expires_at > utc_now())


def _build_not_found_error(upload_id: str) -> NotFound:
    return NotFound(f"There is no upload '{upload_id}'. It may have expired, or been taken by a job.")


def list_user_uploads(session: Session, user_id: int) -> Sequence[ResumableUploadRow]:
    return session.scalars(select(ResumableUploadRow).where(ResumableUploadRow.user_id == user_id, _is_open())).all()


def sum_reserved_bytes(session: Session, user_id: int) -> int:
    """Return the quota used by a user's uploads. An upload counts at its full size from its creation."""
    query = select(func.sum(ResumableUploadRow.bytes)).where(ResumableUploadRow.user_id == user_id, _is_open())
    return int(session.scalar(query) or 0)


def add_upload(session: Session, settings: Settings, actor: Actor, upload: ResumableUploadRow) -> None:
    upload_count = session.scalars(select(func.count()).where(ResumableUploadRow.user_id == actor.id, _is_open())).one()
    if upload_count >= _MAX_UPLOADS:
        raise TooMany(f"You have {_MAX_UPLOADS:,} uploads that no job has taken. Delete some first.", 60)
    upload.user_id, upload.expires_at = actor.id, _compute_expiry(settings)
    session.add(upload)


def get_upload(store: Store, actor: Actor, upload_id: str) -> ResumableUploadRow:
    """Return an open upload, or raise NotFound if it is missing or another user's."""
    with store.database.open_session() as session:
        upload = session.scalar(select(ResumableUploadRow).filter_by(id=upload_id, user_id=actor.id).where(_is_open()))
    if upload is None:
        raise _build_not_found_error(upload_id)
    return upload


def append_piece(store: Store, upload_id: str, offset: int, piece: Path) -> ResumableUploadRow:
    """Store a scratch file as the upload's bytes from `offset`, which must not be beyond those already received."""
    end = offset + piece.stat().st_size
    store.files.put_piece(_get_prefix(upload_id), offset, piece)
    received_bytes = case((ResumableUploadRow.received_bytes < end, end), else_=ResumableUploadRow.received_bytes)
    with store.database.open_session() as session:
        statement = update(ResumableUploadRow).values(
            received_bytes=received_bytes, expires_at=_compute_expiry(store.settings)
        )
        session.execute(statement.where(ResumableUploadRow.id == upload_id, _is_open()))
        upload = session.get(ResumableUploadRow, upload_id)
    if upload is None:
        store.files.delete_prefix(_get_prefix(upload_id))  # it was deleted while this piece was being received
    if upload is None or upload.expires_at <= utc_now():
        raise _build_not_found_error(upload_id)
    return upload


def delete_upload(store: Store, actor: Actor, upload_id: str) -> None:
    if not delete_if_open(store, actor.id, upload_id):
        raise _build_not_found_error(upload_id)


def delete_if_open(store: Store, user_id: int, upload_id: str) -> bool:
    """Expire the upload before deleting its pieces, so that no job claims it and cleanup completes after a crash."""
    store.disk.release_reserve()
    with store.database.open_session() as session:
        statement = update(ResumableUploadRow).filter_by(id=upload_id, user_id=user_id).where(_is_open())
        if not session.execute(statement.values(expires_at=utc_now())).rowcount:  # type: ignore[attr-defined]
            return False
    store.files.delete_prefix(_get_prefix(upload_id))
    return True


def get_completed_uploads(session: Session, actor: Actor, upload_ids: Sequence[str]) -> list[ResumableUploadRow]:
    """Return the uploads in the order of `upload_ids`, including claimed ones. Raises if any is incomplete."""
    if len(set(upload_ids)) < len(upload_ids):
        raise BadInput("An `upload` is named more than once.")
    is_requested = ResumableUploadRow.id.in_([upload_id for upload_id in upload_ids if upload_id.isalnum()])
    statement = select(ResumableUploadRow).where(
        is_requested, ResumableUploadRow.user_id == actor.id, ResumableUploadRow.expires_at > utc_now()
    )
    uploads = {upload.id: upload for upload in session.scalars(statement)}
    for upload_id in upload_ids:
        if (upload := uploads.get(upload_id)) is None:
            raise _build_not_found_error(upload_id)
        if upload.received_bytes < upload.bytes:
            raise Conflict(f"The upload of {upload.name} has {upload.received_bytes:,} of its {upload.bytes:,} bytes.")
    return [uploads[upload_id] for upload_id in upload_ids]


def get_joined_path(store: Store, upload_id: str) -> Path | None:
    """Return a completed upload's path, if it is available without copying."""
    return store.files.get_joined_path(_get_prefix(upload_id))


def claim_uploads(session: Session, upload_ids: Sequence[str], task_id: str) -> None:
    """Assign the uploads to a job. They then count against the quota as part of that job."""
    statement = (
        update(ResumableUploadRow).where(ResumableUploadRow.id.in_(upload_ids), _is_open()).values(task_id=task_id)
    )
    if session.execute(statement).rowcount < len(upload_ids):  # type: ignore[attr-defined]
        raise Conflict("An `upload` was taken by another job, or has just expired. Each serves one job.")


def join_upload(store: Store, upload_id: str, key: str) -> None:
    """Store a claimed upload as the file `key`. Its pieces stay until the job ends, in case it fails."""
    if not store.files.has_file(key):
        with store.database.open_session() as session:
            size = session.scalars(select(ResumableUploadRow.bytes).filter_by(id=upload_id)).one()
        store.files.join_pieces(_get_prefix(upload_id), size, key)


def release_uploads(session: Session, settings: Settings, task_id: str) -> None:
    """Reopen a failed job's uploads, so that a wrong option or one bad file does not force a new upload."""
    session.execute(
        update(ResumableUploadRow).filter_by(task_id=task_id).values(task_id=None, expires_at=_compute_expiry(settings))
    )


def clean_up_uploads(store: Store) -> None:
    """Delete the pieces that no job will read, and then the rows that have expired."""
    is_needed = exists().where(Task.id == ResumableUploadRow.task_id, Task.ended_at.is_(None))
    with store.database.open_session() as session:
        unneeded_ids = session.scalars(
            select(ResumableUploadRow.id).where(~ResumableUploadRow.cleaned_up, ~_is_open(), ~is_needed)
        ).all()
    for upload_id in unneeded_ids:
        store.files.delete_prefix(_get_prefix(upload_id))
        with store.database.open_session() as session:
            session.execute(update(ResumableUploadRow).filter_by(id=upload_id).values(cleaned_up=True))
    with store.database.open_session() as session:
        session.execute(
            delete(ResumableUploadRow).where(ResumableUploadRow.cleaned_up, ResumableUploadRow.expires_at < utc_now())
        )
