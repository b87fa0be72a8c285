"""The stored versions of models, and which of them is promoted."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints
from sqlalchemy import select
from sqlalchemy.orm import Session

from crowncount.engines.model import BUNDLED_MODEL, Model
from crowncount.errors import Conflict, NotFound
from crowncount.service.models.storage import get_model_prefix, get_weights_key, store_model
from crowncount.service.store.state import Store
from crowncount.service.store.storage import Storage
from crowncount.service.store.tables import UNFINISHED_STATES, RevisionRow, Task, Version
from crowncount.service.telemetry.audit import Actor

ModelName = Annotated[str, StringConstraints(pattern=r"^\w([\w .-]{0,62}\w)?$")]


def store_files(files: Storage, model: Model, weights: Path | None) -> None:
    store_model(files, model)
    if weights:
        files.write_bytes(get_weights_key(model), weights.read_bytes())


def delete_unused_files(store: Store, model: Model) -> None:
    """Delete a model's files, unless a version or an unfinished task still uses them."""
    with store.database.open_session() as session:
        stored_digests = [load_version_model(version).sha256 for version in list_versions(session)]
        if model.sha256 in stored_digests or _find_task_using(session, model):
            return
    store.files.delete_prefix(get_model_prefix(model))


def _find_task_using(session: Session, model: Model) -> Task | None:
    for task in session.scalars(select(Task).where(Task.state.in_(UNFINISHED_STATES))):
        if (task.spec.get("model") or {}).get("sha256") == model.sha256:
            return task
    return None


def add_version(session: Session, model: Model, name: str, has_weights: bool, run_id: str | None = None) -> Version:
    """Add the next version of `name`, skipping the bundled model's number. `session` must be exclusive."""
    numbers = [0, *session.scalars(select(Version.number).where(Version.name == name))]
    if (bundled := Model.load(BUNDLED_MODEL)).name == name and bundled.version.isdecimal():
        numbers.append(int(bundled.version))
    number = max(numbers) + 1
    facts = replace(model, name=name, version=str(number)).to_dict()
    version = Version(name=name, number=number, facts=facts, has_weights=has_weights, run_id=run_id)
    session.add(version)
    session.flush()
    return version


def load_version_model(version: Version) -> Model:
    return Model(**version.facts)


def list_versions(session: Session) -> list[Version]:
    return list(session.scalars(select(Version).where(~Version.deleted).order_by(Version.created_at.desc())))


def sort_promoted(versions: list[Version]) -> list[Version]:
    """Return the promoted versions, latest first: the current default, then the target of every rollback."""
    return sorted((version for version in versions if version.promotion), key=lambda version: -(version.promotion or 0))


def get_version(session: Session, version_id: str) -> Version:
    if (version := session.get(Version, version_id)) is None or version.deleted:
        raise NotFound("There is no such model version. It may have been deleted.")
    return version


def promote_version(store: Store, actor: Actor, version_id: str) -> None:
    with store.database.open_exclusive_session() as session:
        version = get_version(session, version_id)
        version.promotion = session.scalars(select(RevisionRow.number)).one()
        actor.record_action(session, "model.promote", load_version_model(version).reference)


def roll_back_promotion(store: Store, actor: Actor, expected: list[Version]) -> None:
    """Undo the last promotion. Raises Conflict if the promoted versions are no longer `expected`."""
    with store.database.open_exclusive_session() as session:
        promoted = sort_promoted(list_versions(session))
        if [version.id for version in promoted[:2]] != [version.id for version in expected[:2]]:
            raise Conflict("Another administrator has just changed the promoted model.")
        promoted[0].promotion = None
        restored = load_version_model(promoted[1]).reference if len(promoted) > 1 else "the bundled model"
        actor.record_action(
            session, "model.roll_back", load_version_model(promoted[0]).reference, f"Back to {restored}."
        )


def delete_version(store: Store, actor: Actor, version_id: str) -> None:
    with store.database.open_exclusive_session() as session:
        version = get_version(session, version_id)
        model = load_version_model(version)
        if version in sort_promoted(list_versions(session))[:1]:
            raise Conflict(f"{model.reference} is promoted. Promote another, or roll back, first.")
        if task := _find_task_using(session, model):
            raise Conflict(f"{model.reference} is in use by the {task.kind} '{task.name}'.")
        version.deleted, version.promotion = True, None
        actor.record_action(session, "model.delete", model.reference)
    delete_unused_files(store, model)
