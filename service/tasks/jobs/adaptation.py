"""Adapts a job's model to its checked patches, and surveys the job's images again with the adapted model.

The adapted model is stored with the new job and deleted with it. It never becomes one of the service's versions, so it
affects no other user.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from crowncount.engines.model import BUNDLED_MODEL, Model
from crowncount.errors import Conflict
from crowncount.service.models.storage import get_weights_key
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Task
from crowncount.service.tasks import child_process, lifecycle
from crowncount.service.tasks.jobs import labels, quota, results
from crowncount.service.tasks.jobs.images import IMAGES_NOT_STORED, JobImages
from crowncount.service.tasks.jobs.spec import JobSpec, get_heights_key, get_image_key, get_model_key, get_site_key
from crowncount.service.telemetry.audit import Actor
from crowncount.survey.checking.adaptable import check_adaptable
from crowncount.survey.inventory import stored
from crowncount.survey.options import Options


def check_can_adapt(store: Store, actor: Actor, job: Task) -> None:
    """Raise an error that gives the reason, unless this user can adapt a model to this finished job now."""
    spec = JobSpec(**job.spec)
    if not spec.has_images:
        raise Conflict(IMAGES_NOT_STORED)
    if spec.result_count > 1:
        raise Conflict("Adapting needs the survey of one image or one site. Survey this set with `as_one`.")
    with store.database.open_session() as session:
        if not any(worker.training for worker in lifecycle.list_live_workers(session, store.settings)):
            raise Conflict(
                "Adapting needs a worker with the train extra, and none is running. "
                "An administrator can install it with: pip install 'crowncount[train]'"
            )
        quota.QuotaUsage.query_usage(session, actor.id).check_new_task(store.settings, job.bytes)
    if not store.files.has_file(get_model_key(job.id, spec)):
        raise Conflict(f"The survey's model, {spec.model.reference}, has been deleted. Survey the image again.")
    check_adaptable(results.load_revision(store, job).survey.result)


def create_adaptation(store: Store, actor: Actor, job_id: str) -> Task:
    """Queue an adaptation. Until it ends, it reserves the quota that its new job will need."""
    check_can_adapt(store, actor, job := results.get_finished_job(store, actor, job_id))
    with store.database.open_session() as session:
        quota.lock_user(session, actor.id)
        quota.QuotaUsage.query_usage(session, actor.id).check_new_task(store.settings, job.bytes)
        spec = {"adapted_from": job.id, "model": job.spec["model"]}
        return lifecycle.add_task(session, actor, Task(kind="adaptation", name=job.name, spec=spec, bytes=job.bytes))


def run_adaptation(store: Store, task: Task) -> None:
    with store.database.open_session() as session:
        job = session.get_one(Task, task.spec["adapted_from"])
    model = child_process.get_workspace(store, task) / "adapted.onnx"
    report = _run_adapt_command(store, task, job, model)
    outcome = {name: report[name] for name in ("improved", "cut_short", "message", "held_out")}
    if not report["improved"]:
        with store.database.open_session() as session:
            lifecycle.end_task(session, task, "done", outcome=outcome)
        return
    with lifecycle.reserve_task_id(store) as new_id:
        new_job = _copy_job(store, job, new_id, Model.load(model), Options(**report["options"]))
        with store.database.open_session() as session:
            if not lifecycle.end_task(session, task, "done", outcome=outcome | {"job": new_id}):
                raise Conflict("The adaptation was cancelled.")
            lifecycle.add_task(session, Actor(task.user_id, task.user.name, admin=False), new_job)
            labels.add_labels(session, new_job)


def _run_adapt_command(store: Store, task: Task, job: Task, model: Path) -> dict[str, Any]:
    """Run `crowncount adapt`, and return its `finished` event, which holds the outcome."""
    workspace, spec = model.parent, JobSpec(**job.spec)
    (workspace / "survey.npz").write_bytes(stored.to_bytes(results.load_revision(store, job).survey))
    (progress := workspace / "progress.jsonl").write_bytes(b"")
    flags = {
        "model": _find_trainable_model(store, job.id, spec),
        "output": model,
        "name": f"{spec.model.name.removesuffix('-adapted')}-adapted",
        "progress": progress,
        "device": store.settings.train_device or "cpu",
        "minutes": store.settings.adapt_minutes,
    }

    def report_progress() -> bool:
        return lifecycle.mark_running(
            store, task.id, progress=0.99 * _read_last_event(progress, "progress").get("done", 0)
        )

    arguments = [f"--{name}={value}" for name, value in flags.items()]
    images = JobImages(store, job.id, spec)
    arguments += [f"--image={images.get_local_path(index)}" for index in range(len(images))]
    child_process.run_module(
        store, task, ["crowncount", "adapt", "survey.npz", "--no-survey", *arguments], report_progress
    )
    return _read_last_event(progress, "finished")


def _find_trainable_model(store: Store, job_id: str, spec: JobSpec) -> Path:
    """Return the model file from which `crowncount adapt` can find the job's PyTorch weights."""
    if spec.model.sha256 == Model.load(BUNDLED_MODEL).sha256:
        return BUNDLED_MODEL
    if not spec.own_model and store.files.has_file(get_weights_key(spec.model)):
        return store.files.get_local_path(get_weights_key(spec.model))
    return store.files.get_local_path(get_model_key(job_id, spec))


def _read_last_event(file: Path, kind: str) -> dict[str, Any]:
    for line in reversed(file.read_bytes().splitlines()):
        with suppress(orjson.JSONDecodeError):  # a partly written line
            if (event := orjson.loads(line))["event"] == kind:
                return dict(event)
    return {}


def _copy_job(store: Store, job: Task, new_id: str, model: Model, options: Options) -> Task:
    """Build a job with its own copy of every file, so that either can be deleted. Plots come with the review."""
    old_spec = JobSpec(**job.spec)
    changes = {
        "model": model,
        "options": options,
        "own_model": True,
        "adapted_from": job.id,
        "has_plots": False,
        "output": None,
    }
    images = [image.model_copy(update={"resumable": False}) for image in old_spec.images]
    spec = old_spec.model_copy(update=changes | {"images": images, "request": {}})
    store.files.write_bytes(get_model_key(new_id, spec), model.path.read_bytes())
    for index, image in enumerate(images):
        if not image.source:
            store.files.copy_file(get_image_key(job.id, index), get_image_key(new_id, index))
    if spec.as_one:
        store.files.copy_file(get_site_key(job.id), get_site_key(new_id))
    if spec.has_heights:
        store.files.copy_file(get_heights_key(job.id), get_heights_key(new_id))
    name = f"{job.name.removesuffix(' (adapted)')} (adapted)"
    return Task(
        id=new_id, kind="job", name=name, spec=spec.model_dump(mode="json"), bytes=job.bytes, megapixels=job.megapixels
    )
