"""The database's tables. A change here needs a revision in migrations/versions; a test checks that the two agree."""

import uuid
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Integer,
    MetaData,
    String,
    TypeDecorator,
    UniqueConstraint,
)
from sqlalchemy.dialects import mysql
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

ADMIN_KEY_USER = 1  # owns what is done with CROWNCOUNT_ADMIN_KEY, and cannot sign in

Role = Literal["user", "admin"]
State = Literal["queued", "running", "done", "failed", "cancelled"]
UNFINISHED_STATES = ("queued", "running")


def utc_now() -> datetime:
    return datetime.now(UTC)


class UtcDateTime(TypeDecorator[datetime]):
    """A timestamp stored as UTC without a zone, the only form that all three databases return unchanged."""

    impl = DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql")
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class SanitizedString(TypeDecorator[str]):
    """User text, truncated and stripped of characters that a database rejects, so that it cannot fail a batch."""

    impl = String
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value[: self.length].replace("\0", "?").encode(errors="replace").decode()


_Id = Annotated[str, mapped_column(String(32), primary_key=True, default=lambda: uuid.uuid4().hex)]
_Serial = Annotated[int, mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)]
_Time = Annotated[datetime, mapped_column(UtcDateTime, default=utc_now)]
_Owner = Annotated[int, mapped_column(ForeignKey("users.id"), index=True)]
_Document = Annotated[dict[str, Any], mapped_column(JSON, default=dict)]


class BaseRow(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(column_0_label)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
        }
    )


class RevisionRow(BaseRow):
    """A single row whose number increases with every change to accounts or models. Updating it acts as a lock."""

    __tablename__ = "revision"
    id: Mapped[int] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(BigInteger)
    # The version to give the bundled model, by its NAME@VERSION, where a stored version already had that reference.
    bundled_aliases: Mapped[dict[str, str] | None] = mapped_column(JSON)


class User(BaseRow):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(SanitizedString(100), unique=True)
    role: Mapped[Role] = mapped_column(String(16))
    password_hash: Mapped[str | None] = mapped_column(String(255))
    disabled: Mapped[bool] = mapped_column(default=False)
    grants: Mapped[dict[str, list[str]] | None] = mapped_column(JSON)  # URL prefixes, under "read" and "write"
    created_at: Mapped[_Time]


class Credential(BaseRow):
    """An API key, a session or a setup code. Only its SHA-256 is stored."""

    __tablename__ = "credentials"
    id: Mapped[_Id]
    kind: Mapped[Literal["key", "session", "setup"]] = mapped_column(String(16))
    user_id: Mapped[_Owner]
    digest: Mapped[str] = mapped_column(String(64), unique=True)
    name: Mapped[str] = mapped_column(SanitizedString(100))
    ending: Mapped[str] = mapped_column(String(4))  # the last characters, which identify a key in lists
    scopes: Mapped[list[str] | None] = mapped_column(JSON)  # None allows all that the user may do
    created_at: Mapped[_Time]
    expires_at: Mapped[datetime | None] = mapped_column(UtcDateTime)
    user: Mapped[User] = relationship(lazy="joined")


class LoginAttempt(BaseRow):
    """A password attempt that has not succeeded."""

    __tablename__ = "attempts"
    id: Mapped[_Serial]
    time: Mapped[_Time] = mapped_column(index=True)
    name: Mapped[str] = mapped_column(SanitizedString(100))
    address: Mapped[str] = mapped_column(SanitizedString(64))


class Task(BaseRow):
    """A request for background work, with its outcome. `service.tasks.kinds` lists the kinds."""

    __tablename__ = "tasks"
    __table_args__ = (UniqueConstraint("user_id", "idempotency_key"),)
    id: Mapped[_Id]
    kind: Mapped[str] = mapped_column(String(16))
    user_id: Mapped[_Owner]
    name: Mapped[str] = mapped_column(SanitizedString(200))
    state: Mapped[State | Literal["deleted"]] = mapped_column(String(16), default="queued", index=True)
    progress: Mapped[float] = mapped_column(Double, default=0)
    spec: Mapped[_Document] = mapped_column("ordered")  # the request, which never changes
    outcome: Mapped[_Document]
    error: Mapped[str | None] = mapped_column(SanitizedString(2000))
    bytes: Mapped[int] = mapped_column(BigInteger, default=0)
    megapixels: Mapped[float] = mapped_column(Double, default=0)  # of a job's images, for the backlog metric
    idempotency_key: Mapped[str | None] = mapped_column(String(64))
    worker: Mapped[str | None] = mapped_column(String(32))  # the worker that enqueued it
    cleaned_up: Mapped[bool] = mapped_column("tidied", default=False)  # whether its temporary files are gone
    created_at: Mapped[_Time]
    ended_at: Mapped[datetime | None] = mapped_column(UtcDateTime)
    user: Mapped[User] = relationship(lazy="joined")


class TaskLabel(BaseRow):
    """The hash of something that lists can filter by. The three databases cannot all search JSON by any key."""

    __tablename__ = "task_labels"
    task_id: Mapped[str] = mapped_column(ForeignKey("tasks.id", ondelete="CASCADE"), primary_key=True)
    digest: Mapped[str] = mapped_column(String(64), primary_key=True)


class EditRow(BaseRow):
    """One entry of an image's edit log, which is only ever appended to. See `survey.records.edits`."""

    __tablename__ = "edits"
    task_id: Mapped[str] = mapped_column(ForeignKey("tasks.id", ondelete="CASCADE"), primary_key=True)
    revision: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)  # the job's, that added the entry
    image: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    log_index: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    edit: Mapped[_Document]


class ReviewRow(BaseRow):
    """One image's review, without its edit log. See `survey.records.review`."""

    __tablename__ = "reviews"
    task_id: Mapped[str] = mapped_column(ForeignKey("tasks.id", ondelete="CASCADE"), primary_key=True)
    image: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    review: Mapped[_Document]


class ResumableUploadRow(BaseRow):
    """An upload that arrives in pieces."""

    __tablename__ = "uploads"
    id: Mapped[_Id]
    user_id: Mapped[_Owner]
    name: Mapped[str] = mapped_column(SanitizedString(200))
    tus_metadata: Mapped[str] = mapped_column(SanitizedString(2000))  # the Upload-Metadata header, which tus echoes
    bytes: Mapped[int] = mapped_column(BigInteger)
    received_bytes: Mapped[int] = mapped_column(BigInteger, default=0)
    expires_at: Mapped[datetime] = mapped_column(UtcDateTime)
    task_id: Mapped[str | None] = mapped_column(String(32))  # the job that claimed it
    cleaned_up: Mapped[bool] = mapped_column("tidied", default=False)  # whether its pieces have been removed


class Webhook(BaseRow):
    """A URL to call after a task has ended. The row is deleted once delivery succeeds or is abandoned."""

    __tablename__ = "webhooks"
    task_id: Mapped[str] = mapped_column(ForeignKey("tasks.id", ondelete="CASCADE"), primary_key=True)
    url: Mapped[str] = mapped_column(SanitizedString(2000))
    attempts: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[_Time]


class WebhookSecretRow(BaseRow):
    """A user's signing secret. Unlike an API key, it cannot be stored as a hash."""

    __tablename__ = "webhook_secrets"
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), primary_key=True, autoincrement=False)
    secret: Mapped[str] = mapped_column(String(64))


class Version(BaseRow):
    """An uploaded or trained model. A deleted version keeps its row, so that its number is never reused."""

    __tablename__ = "versions"
    __table_args__ = (UniqueConstraint("name", "number"),)
    id: Mapped[_Id]
    name: Mapped[str] = mapped_column(SanitizedString(100))
    number: Mapped[int]
    facts: Mapped[_Document]
    has_weights: Mapped[bool]
    run_id: Mapped[str | None] = mapped_column(String(32), unique=True)
    promotion: Mapped[int | None] = mapped_column(BigInteger)  # the highest is served, and a rollback clears it
    deleted: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[_Time]


class WorkerRow(BaseRow):
    __tablename__ = "workers"
    id: Mapped[_Id]
    host: Mapped[str] = mapped_column(SanitizedString(255))
    jobs: Mapped[bool]
    training: Mapped[bool]
    seen_at: Mapped[_Time]


class EventRow(BaseRow):
    """An entry in the log of user actions or in the training log."""

    __tablename__ = "events"
    id: Mapped[_Serial]
    time: Mapped[_Time] = mapped_column(index=True)
    log: Mapped[Literal["actions", "training"]] = mapped_column(String(16))
    user: Mapped[str] = mapped_column(SanitizedString(100))
    action: Mapped[str] = mapped_column(String(40))
    subject: Mapped[str] = mapped_column(SanitizedString(255))
    detail: Mapped[str] = mapped_column(SanitizedString(2000))
    address: Mapped[str] = mapped_column(SanitizedString(64))


class Inference(BaseRow):
    """A history entry for one detection request, or for one image of a job."""

    __tablename__ = "inferences"
    id: Mapped[_Serial]
    time: Mapped[_Time] = mapped_column(index=True)
    user: Mapped[str] = mapped_column(SanitizedString(100))
    model: Mapped[str] = mapped_column(SanitizedString(150))
    status: Mapped[int]
    trees: Mapped[int | None]
    ms: Mapped[int | None]
    request_id: Mapped[str] = mapped_column(String(128))
    detail: Mapped[str] = mapped_column(SanitizedString(500))
    address: Mapped[str] = mapped_column(SanitizedString(64))
