"""Adds resumable uploads and webhooks."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision, down_revision = "0002", "0001"

_DATETIME = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql")
_OPTIONS: dict[str, Any] = {"mysql_charset": "utf8mb4", "mysql_collate": "utf8mb4_bin"}


def upgrade() -> None:
    op.create_table(
        "uploads",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("user_id", sa.Integer, nullable=False),
        sa.Column("name", sa.String(200), nullable=False),
        sa.Column("tus_metadata", sa.String(2000), nullable=False),
        sa.Column("bytes", sa.BigInteger, nullable=False),
        sa.Column("received_bytes", sa.BigInteger, nullable=False),
        sa.Column("expires_at", _DATETIME, nullable=False),
        sa.Column("task_id", sa.String(32)),
        sa.Column("tidied", sa.Boolean, nullable=False),
        sa.Index("ix_uploads_user_id", "user_id"),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_uploads_user_id"),
        **_OPTIONS,
    )
    op.create_table(
        "webhooks",
        sa.Column("task_id", sa.String(32), primary_key=True),
        sa.Column("url", sa.String(2000), nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("due_at", _DATETIME, nullable=False),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="fk_webhooks_task_id", ondelete="CASCADE"),
        **_OPTIONS,
    )
    op.create_table(
        "webhook_secrets",
        sa.Column("user_id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("secret", sa.String(64), nullable=False),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_webhook_secrets_user_id"),
        **_OPTIONS,
    )
