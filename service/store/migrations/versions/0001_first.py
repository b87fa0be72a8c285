"""Creates the first tables."""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision, down_revision = "0001", None

_DATETIME = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql")
_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _create_table(
    name: str, key: Any, required: dict[str, Any], optional: dict[str, Any], *constraints: Any
) -> sa.Table:
    """An integer type stands for a string of that length. MySQL's default collations treat José and Jose as equal."""
    columns = [
        sa.Column(column, sa.String(kind) if isinstance(kind, int) else kind, nullable=column in optional)
        for column, kind in (required | optional).items()
    ]
    options: dict[str, Any] = {"mysql_charset": "utf8mb4", "mysql_collate": "utf8mb4_bin"}
    return op.create_table(name, sa.Column("id", key, primary_key=True), *columns, *constraints, **options)


def _build_unique_constraint(table: str, *columns: str) -> sa.UniqueConstraint:
    return sa.UniqueConstraint(*columns, name="_".join(("uq", table, *columns)))


def _build_user_constraints(table: str) -> tuple[sa.Index, sa.ForeignKeyConstraint]:
    return (
        sa.Index(f"ix_{table}_user_id", "user_id"),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name=f"fk_{table}_user_id"),
    )


def upgrade() -> None:
    counter = _create_table("revision", sa.Integer, {"number": sa.BigInteger}, {})
    users = _create_table(
        "users",
        sa.Integer,
        {"name": 100, "role": 16, "disabled": sa.Boolean, "created_at": _DATETIME},
        {"password_hash": 255},
        _build_unique_constraint("users", "name"),
    )
    _create_table(
        "credentials",
        sa.String(32),
        {"kind": 16, "user_id": sa.Integer, "digest": 64, "name": 100, "ending": 4, "created_at": _DATETIME},
        {"expires_at": _DATETIME},
        _build_unique_constraint("credentials", "digest"),
        *_build_user_constraints("credentials"),
    )
    _create_table(
        "attempts", _SERIAL, {"time": _DATETIME, "name": 100, "address": 64}, {}, sa.Index("ix_attempts_time", "time")
    )
    _create_table(
        "tasks",
        sa.String(32),
        {"kind": 16, "user_id": sa.Integer, "name": 200, "state": 16, "progress": sa.Double, "ordered": sa.JSON}
        | {"outcome": sa.JSON, "bytes": sa.BigInteger, "tidied": sa.Boolean, "created_at": _DATETIME},
        {"error": 2000, "idempotency_key": 64, "worker": 32, "ended_at": _DATETIME},
        _build_unique_constraint("tasks", "user_id", "idempotency_key"),
        sa.Index("ix_tasks_state", "state"),
        *_build_user_constraints("tasks"),
    )
    _create_table(
        "versions",
        sa.String(32),
        {"name": 100, "number": sa.Integer, "facts": sa.JSON, "has_weights": sa.Boolean, "deleted": sa.Boolean}
        | {"created_at": _DATETIME},
        {"run_id": 32, "promotion": sa.BigInteger},
        _build_unique_constraint("versions", "name", "number"),
        _build_unique_constraint("versions", "run_id"),
    )
    _create_table(
        "workers", sa.String(32), {"host": 255, "jobs": sa.Boolean, "training": sa.Boolean, "seen_at": _DATETIME}, {}
    )
    _create_table(
        "events",
        _SERIAL,
        {"time": _DATETIME, "log": 16, "user": 100, "action": 40, "subject": 255, "detail": 2000, "address": 64},
        {},
        sa.Index("ix_events_time", "time"),
    )
    _create_table(
        "inferences",
        _SERIAL,
        {"time": _DATETIME, "user": 100, "model": 150, "status": sa.Integer, "request_id": 128, "detail": 500}
        | {"address": 64},
        {"trees": sa.Integer, "ms": sa.Integer},
        sa.Index("ix_inferences_time", "time"),
    )
    created_at = datetime.now(UTC).replace(tzinfo=None)
    op.bulk_insert(counter, [{"number": 0}])
    op.bulk_insert(users, [{"name": "admin-key", "role": "admin", "disabled": False, "created_at": created_at}])
