"""Adds key scopes, URL grants, job labels and edit rows, and converts the jobs of earlier releases."""

import hashlib
import json
from typing import Any

import sqlalchemy as sa
from alembic import context, op

from crowncount.service.store.storage import Storage

revision, down_revision = "0004", "0003"

_BUNDLED_MODEL_NAME = "crowns"
_TASKS = sa.table(
    "tasks",
    *map(sa.column, ("id", "kind", "state", "progress", "megapixels")),
    sa.column("ordered", sa.JSON),
    sa.column("outcome", sa.JSON),
)
_JOB_IDS = sa.select(_TASKS.c.id).where(_TASKS.c.kind == "job")
_EDIT_KEY = "revision", "image", "log_index"
_UNFINISHED_STATES = "queued", "running"


def upgrade() -> None:
    connection = op.get_bind()
    # Files come first. MySQL cannot roll back a schema change, so a storage outage must not interrupt one.
    storage = Storage.from_settings(context.config.attributes["settings"])
    for job_id in connection.scalars(_JOB_IDS.where(_TASKS.c.state.in_(_UNFINISHED_STATES))).all():
        _upgrade_temporary_files(storage, job_id)
    op.add_column("credentials", sa.Column("scopes", sa.JSON))
    op.add_column("users", sa.Column("grants", sa.JSON))
    op.add_column("revision", sa.Column("bundled_aliases", sa.JSON))
    op.add_column("tasks", sa.Column("megapixels", sa.Double, nullable=False, server_default="0"))
    labels = _create_task_table("task_labels", sa.Column("digest", sa.String(64), primary_key=True))
    edits = _create_task_table(
        "edits",
        *(sa.Column(name, sa.Integer, primary_key=True, autoincrement=False) for name in _EDIT_KEY),
        sa.Column("edit", sa.JSON, nullable=False),
    )
    _alias_bundled_model(connection)
    for job_id in connection.scalars(_JOB_IDS).all():
        _upgrade_job(connection, labels, job_id)
        _move_edits_to_rows(connection, edits, job_id)


def _create_task_table(name: str, *columns: sa.Column[Any]) -> sa.Table:
    return op.create_table(
        name,
        sa.Column("task_id", sa.String(32), primary_key=True),
        *columns,
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name=f"fk_{name}_task_id", ondelete="CASCADE"),
        mysql_charset="utf8mb4",
        mysql_collate="utf8mb4_bin",
    )


def _alias_bundled_model(connection: sa.Connection) -> None:
    """Keep the meaning of each stored crowns@N. If the bundled model has that number, it becomes crowns@N-bundled."""
    versions = sa.table("versions", sa.column("name"), sa.column("number"))
    numbers = connection.scalars(sa.select(versions.c.number).where(versions.c.name == _BUNDLED_MODEL_NAME))
    aliases = {f"{_BUNDLED_MODEL_NAME}@{number}": f"{number}-bundled" for number in numbers}
    revision_table = sa.table("revision", sa.column("bundled_aliases", sa.JSON))
    connection.execute(revision_table.update().values(bundled_aliases=aliases))


def _upgrade_job(connection: sa.Connection, labels: sa.Table, job_id: str) -> None:
    state, spec = connection.execute(sa.select(_TASKS.c.state, _TASKS.c.ordered).where(_TASKS.c.id == job_id)).one()
    spec["has_images"] = spec.pop("keeps_images", False) or state in _UNFINISHED_STATES
    # The fingerprint was a hash of the request. A repeated request is now compared with the fields that are known.
    del spec["fingerprint"]
    digests = repr([image["digest"] for image in spec["images"]])
    spec["request"] = spec["options"] | {
        "format": spec["format"],
        "images": _hash_text(digests),
    }
    for image in spec["images"]:
        if key := image.pop("object", None):
            image["source"] = f"s3://{context.config.attributes['settings'].s3_bucket}/{key}"
    values: dict[str, Any] = {"ordered": spec}
    if state in _UNFINISHED_STATES:
        values |= {"progress": 0, "megapixels": sum(image["bytes"] for image in spec["images"]) / 400_000}
    connection.execute(_TASKS.update().where(_TASKS.c.id == job_id).values(values))
    name, version = spec["model"]["name"], spec["model"]["version"]
    for label in [name], [f"{name}@{version}"], *spec.get("metadata", {}).items():
        connection.execute(labels.insert().values(task_id=job_id, digest=_hash_text(json.dumps(label))))


def _move_edits_to_rows(connection: sa.Connection, edits: sa.Table, job_id: str) -> None:
    reviews = sa.table("reviews", sa.column("task_id"), sa.column("image"), sa.column("review", sa.JSON))
    outcome = connection.scalars(sa.select(_TASKS.c.outcome).where(_TASKS.c.id == job_id)).one()
    query = sa.select(reviews.c.image, reviews.c.review).where(reviews.c.task_id == job_id)
    for image, review in connection.execute(query).all():
        if log := review.pop("edits", None):
            key = {"task_id": job_id, "revision": outcome["revision"], "image": image}
            connection.execute(
                edits.insert(), [key | {"log_index": index, "edit": edit} for index, edit in enumerate(log)]
            )
            connection.execute(reviews.update().filter_by(task_id=job_id, image=image).values(review=review))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _upgrade_temporary_files(storage: Storage, job_id: str) -> None:
    """Discard an unfinished job's partial results, and keep the images that 0.1.0 stored as temporary files."""
    prefix = f"tasks/{job_id}/work"
    for key in storage.list_sizes(f"{prefix}/images"):
        storage.copy_file(key, key.replace("/work/", "/"))
    for name in "parts", "tallies", "outcomes":
        storage.delete_prefix(f"{prefix}/{name}")
