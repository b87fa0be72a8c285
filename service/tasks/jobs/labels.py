"""Labels, by which the list of jobs is filtered: a job's model, and each item of its metadata."""

import hashlib
import json
from collections.abc import Mapping, Sequence

from sqlalchemy import ColumnElement, exists
from sqlalchemy.orm import Session

from crowncount.service.store.tables import Task, TaskLabel
from crowncount.service.tasks.jobs.spec import JobSpec


def add_labels(session: Session, job: Task) -> None:
    spec = JobSpec(**job.spec)
    labels = [spec.model.name], [spec.model.reference], *spec.metadata.items()
    session.add_all(TaskLabel(task_id=job.id, digest=_hash_label(label)) for label in labels)


def build_filters(model: str | None, metadata: Mapping[str, str]) -> list[ColumnElement[bool]]:
    """Return conditions that match the jobs of `model`, a name or a NAME@VERSION, that have all of `metadata`."""
    labels: list[Sequence[str]] = [*metadata.items()]
    if model is not None:
        labels.append([model])
    return [exists().where(TaskLabel.task_id == Task.id, TaskLabel.digest == _hash_label(label)) for label in labels]


def _hash_label(label: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(label).encode()).hexdigest()
