"""Adds the corrections and checked patches of surveys."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0003", "0002"


def upgrade() -> None:
    op.create_table(
        "reviews",
        sa.Column("task_id", sa.String(32), primary_key=True),
        sa.Column("image", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("review", sa.JSON, nullable=False),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name="fk_reviews_task_id", ondelete="CASCADE"),
        mysql_charset="utf8mb4",
        mysql_collate="utf8mb4_bin",
    )
