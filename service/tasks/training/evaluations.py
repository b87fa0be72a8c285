"""Evaluates a model on a dataset's held-out images, so that versions can be compared on the same data."""

from pathlib import Path
from typing import Any

import orjson
from sqlalchemy.orm import Session

from crowncount.engines.model import Model
from crowncount.service.models.storage import get_onnx_key, read_training_digests
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Task
from crowncount.service.tasks import child_process, lifecycle
from crowncount.service.tasks.training import commands, datasets
from crowncount.service.telemetry.audit import Actor

_VAL_SPLIT_WARNING = (
    "The dataset has no test split. Its val split was used, which flatters a model that was trained with it."
)


def get_report_key(evaluation_id: str) -> str:
    return f"{lifecycle.get_task_prefix(evaluation_id)}/report.html"


def add_evaluation(session: Session, actor: Actor, model: Model, dataset_id: str, any_species: bool = False) -> Task:
    """Queue an evaluation, or return an identical one that is still unfinished."""
    dataset = datasets.get_ready_dataset(session, actor, dataset_id)
    spec: dict[str, Any] = {"model": model.to_dict(), "dataset": dataset.id, "dataset_name": dataset.name}
    spec |= {"split": "test" if "test" in dataset.outcome["splits"] else "val", "any_species": any_species}
    name = f"{model.reference} on {dataset.name}"
    for task in lifecycle.list_unfinished_tasks(session):
        is_same_request = (task.spec.get("dataset"), task.spec.get("any_species")) == (dataset.id, any_species)
        if task.kind == "evaluation" and is_same_request and Model(**task.spec["model"]).reference == model.reference:
            return task
    return lifecycle.add_task(session, actor, Task(kind="evaluation", name=name, spec=spec))


def _get_leakage_warnings(store: Store, model: Model, data: Path, split: str) -> list[str]:
    """Return a warning for each reason why the scores would be lower on new imagery."""
    warnings = [_VAL_SPLIT_WARNING] if split == "val" else []
    training_digests, images = read_training_digests(store.files, model), datasets.hash_images(data, split)
    if overlap_count := sum(digest in training_digests for digest in images):
        warnings.append(
            f"{model.reference} was trained on {overlap_count} of the {len(images)} images that it was scored on, "
            "so its scores are too good. Score it on other images."
        )
    return warnings


def run_evaluation(store: Store, task: Task) -> None:
    workspace, split = child_process.get_workspace(store, task), task.spec["split"]
    model = Model(**task.spec["model"])
    name = f"{model.sha256[:8]}.onnx" if "/" in model.reference else f"{model.reference}.onnx"  # the report shows it
    (workspace / name).write_bytes(store.files.read_bytes(get_onnx_key(model)))
    data = datasets.unpack_dataset(store, task)
    arguments = [f"--model={name}", f"--data={data.name}", f"--split={split}", "--out=report.json", "--out=report.html"]
    if task.spec["any_species"]:
        arguments.append("--any-species")
    commands.run_command(store, task, ["evaluate", *arguments])
    report = orjson.loads((workspace / "report.json").read_bytes())
    scores = report["model"]["scores"]["all"]
    outcome = {
        "images": report["images"]["all"],
        "scores": scores["overall"],
        "species": scores["species"],
        "warnings": _get_leakage_warnings(store, model, data, split) + report["warnings"],
    }
    store.files.put_file(get_report_key(task.id), workspace / "report.html")
    with store.database.open_session() as session:
        lifecycle.end_task(session, task, "done", outcome=outcome)
