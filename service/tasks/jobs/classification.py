"""Names the species of a finished job's trees.

Computing the features of an image's crowns is slow, so a worker does it once, as a task, and stores them with the job.
From then on, fitting and applying a classifier is fast enough to do within a request.
"""

import io
from contextlib import closing

import numpy as np
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from crowncount.engines.backbone.runner import Backbone
from crowncount.errors import Conflict, TooLarge
from crowncount.service.store.state import Store
from crowncount.service.store.tables import UNFINISHED_STATES, Task
from crowncount.service.tasks import lifecycle
from crowncount.service.tasks.jobs import quota, results
from crowncount.service.tasks.jobs.images import IMAGES_NOT_STORED, JobImages
from crowncount.service.tasks.jobs.spec import JobSpec, get_classifier_key, get_features_key
from crowncount.service.tasks.progress import TaskProgress
from crowncount.service.telemetry.audit import Actor
from crowncount.survey.species import naming
from crowncount.survey.species.classifier import Classifier
from crowncount.survey.species.features import FEATURE_SIZE, compute_features

_MAX_DETECTIONS = 250_000  # Their features, 390 MB, are held in memory.


def name_species(store: Store, actor: Actor, job: Task, image: int, classifier: Classifier | None) -> Task | None:
    """Name the species of one image now and return None, or return a new task that will do so."""
    if store.files.has_file(get_features_key(job.id, image)):
        _store_predictions(store, job, image, classifier)
        return None
    result = results.load_revision(store, job).get_result(image)
    if not JobSpec(**job.spec).has_images:
        raise Conflict(IMAGES_NOT_STORED)
    if len(result.detections) > _MAX_DETECTIONS:
        raise TooLarge(
            f"The service names up to {_MAX_DETECTIONS:,} detections in an image. Use `crowncount classify`."
        )
    if classifier is None:
        naming.find_examples(result)
    feature_bytes = len(result.detections) * FEATURE_SIZE * np.dtype(np.float16).itemsize
    with lifecycle.reserve_task_id(store) as task_id:
        if classifier:
            store.files.write_bytes(get_classifier_key(task_id), classifier.to_bytes())
        with store.database.open_session() as session:
            quota.lock_user(session, actor.id)
            if find_unfinished_task(session, job, image):
                raise Conflict("This image's species are being named. Wait for that to end, or cancel it.")
            quota.QuotaUsage.query_usage(session, actor.id).check_new_task(store.settings, feature_bytes)
            spec = {"job": job.id, "image": image, "has_classifier": classifier is not None}
            task = Task(id=task_id, kind="classification", name=job.name, spec=spec, bytes=feature_bytes)
            return lifecycle.add_task(session, actor, task)


def find_unfinished_task(session: Session, job: Task, image: int) -> Task | None:
    tasks = session.scalars(select(Task).filter_by(kind="classification").where(Task.state.in_(UNFINISHED_STATES)))
    return next((task for task in tasks if (task.spec["job"], task.spec["image"]) == (job.id, image)), None)


def run_classification(store: Store, task: Task) -> None:
    with store.database.open_session() as session:
        job = session.get_one(Task, task.spec["job"])
    image, classifier, stored_bytes = task.spec["image"], None, 0
    if task.spec["has_classifier"]:
        classifier = Classifier.from_bytes(store.files.read_bytes(get_classifier_key(task.id)))
    if not store.files.has_file(key := get_features_key(job.id, image)):
        np.save(content := io.BytesIO(), _compute_job_features(store, task, job, image))
        store.files.write_bytes(key, content.getvalue())
        stored_bytes = task.bytes
    with store.database.open_session() as session:  # The examples may have changed while the features were computed.
        session.execute(update(Task).filter_by(id=job.id).values(bytes=Task.bytes + stored_bytes))
        job = session.get_one(Task, job.id)
    _store_predictions(store, job, image, classifier)
    with store.database.open_session() as session:
        lifecycle.end_task(session, task, "done")


def _compute_job_features(store: Store, task: Task, job: Task, image: int) -> np.ndarray:
    boxes = results.load_revision(store, job).get_result(image).detections.boxes
    progress, images = TaskProgress(store, task.id), JobImages(store, job.id, JobSpec(**job.spec))
    progress.flush_progress()
    with closing(Backbone(store.settings)) as backbone, closing(images.open_source(image)) as source:

        def report_batch(finished_count: int, total_count: int) -> None:
            progress.add_fraction(backbone.batch_size / total_count)
            progress.check_cancelled()

        features = compute_features(source, boxes, backbone, report_batch)
    progress.flush_progress()
    return features


def _store_predictions(store: Store, job: Task, image: int, classifier: Classifier | None) -> None:
    features = np.load(store.files.get_local_path(get_features_key(job.id, image)), mmap_mode="r")
    named = naming.predict_species(results.load_revision(store, job).get_result(image), features, classifier)
    results.update_predictions(store, job, image, named.predictions)
