"""The steps of a job. Any worker can run any step, and running one twice writes the same files.

`plan_batches` groups the job's images into batches. `survey_batch` surveys each image that needs only one part, and
lists the parts of the larger ones for `survey_part`. `finish_job` merges the parts and stores the whole survey.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2

from crowncount.errors import BadInput
from crowncount.names import format_truncated_list
from crowncount.service.caller import CALLER
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Inference, Task
from crowncount.service.tasks import lifecycle, uploads
from crowncount.service.tasks.background_engine import BackgroundEngine
from crowncount.service.tasks.jobs import results
from crowncount.service.tasks.jobs.detection import JobDetector
from crowncount.service.tasks.jobs.output import JobOutput
from crowncount.service.tasks.jobs.spec import JobSpec, get_image_key, get_result_key
from crowncount.survey.inventory import stored
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.survey import Survey
from crowncount.survey.inventory.transfer import transfer_review

_MAX_BATCH_IMAGES, _MAX_BATCH_BYTES = 16, 8 << 20  # a workflow costs more than surveying a small image


class JobRunner:
    def __init__(self, store: Store, engine: BackgroundEngine) -> None:
        cv2.setNumThreads(1)
        self._store, self._engine = store, engine

    def plan_batches(self, job: Task) -> list[list[int]]:
        """Check the output, assemble any resumable uploads, and return the indexes of the images in batches."""
        lifecycle.mark_running(self._store, job.id)
        spec = JobSpec(**job.spec)
        if spec.output:
            JobOutput(self._store, job).check_writable()
        batches: list[list[int]] = []
        batch_bytes = 0
        for index, image in enumerate(spec.images):
            if image.resumable and image.digest:
                uploads.join_upload(self._store, image.digest, get_image_key(job.id, index))
            batch_bytes += image.bytes
            if not batches or len(batches[-1]) == _MAX_BATCH_IMAGES or batch_bytes > _MAX_BATCH_BYTES:
                batches.append([])
                batch_bytes = image.bytes
            batches[-1].append(index)
        return [[0]] if spec.as_one else batches

    def survey_batch(self, job: Task, image_indexes: list[int]) -> list[list[int]]:
        """Return the parts that remain to be surveyed, each as an image index and a part index."""
        with self._open_detector(job) as detector:
            return [[image, part] for image in image_indexes for part in range(detector.survey_if_small(image))]

    def survey_part(self, job: Task, image_index: int, part_index: int) -> list[list[int]]:
        with self._open_detector(job) as detector:
            detector.survey_part(image_index, part_index)
        return []

    def finish_job(self, job: Task) -> None:
        files, temp_prefix = self._store.files, lifecycle.get_temp_prefix(job.id)
        with self._open_detector(job) as detector:
            survey = self._collect_survey(job, detector)
        files.write_bytes(get_result_key(job.id), stored.to_bytes(survey))
        sizes = files.list_sizes(lifecycle.get_task_prefix(job.id))
        stored_bytes = sum(size for key, size in sizes.items() if not key.startswith(temp_prefix))
        outcome = results.summarize_survey(survey)
        if detector.spec.output:
            outcome["outputs"] = JobOutput(self._store, job).write_survey(survey, detector.progress.flush_progress)
        with self._store.database.open_session() as session:
            if lifecycle.end_task(session, job, "done", outcome=outcome, bytes=stored_bytes):
                session.add_all(_build_history_rows(job, detector.spec, survey))
        files.delete_prefix(temp_prefix)

    @contextmanager
    def _open_detector(self, job: Task) -> Iterator[JobDetector]:
        CALLER.set(str(job.user_id))  # the engine serves users in turn
        detector = JobDetector(self._store, self._engine, job)
        detector.load_model()
        yield detector
        detector.progress.flush_progress()

    def _collect_survey(self, job: Task, detector: JobDetector) -> Survey:
        """Return the whole survey. Raises BadInput, with every reason, if no image could be surveyed."""
        spec = detector.spec
        if spec.result_count == 1:
            survey = Survey([detector.load_result(0, job.name if spec.as_one else spec.images[0].name)])
        else:
            survey = Survey.of_set(_load_outcomes(detector))
        if not survey.results:
            raise BadInput(_format_failures(survey))
        if spec.adapted_from:
            earlier = results.load_latest_revision(self._store, spec.adapted_from).survey.result
            return Survey([transfer_review(earlier, survey.result)])
        return survey


def _load_outcomes(detector: JobDetector) -> Iterator[tuple[str, Result | BadInput]]:
    for index, image in enumerate(detector.spec.images):
        try:
            yield image.name, detector.load_result(index, image.name)
        except BadInput as error:
            yield image.name, error


def _build_history_rows(job: Task, spec: JobSpec, survey: Survey) -> list[Inference]:
    common: dict[str, Any] = {"user": job.user.name, "model": spec.model.reference, "request_id": job.id, "address": ""}
    rows = [Inference(status=200, trees=result.count, detail=str(result.file), **common) for result in survey.results]
    return rows + [Inference(status=422, detail=f"{file}: {error}", **common) for file, error in survey.failures or ()]


def _format_failures(survey: Survey) -> str:
    files_by_reason: dict[str, list[str]] = {}
    for file, reason in survey.failures or ():
        files_by_reason.setdefault(reason, []).append(file)
    lines = [f"{format_truncated_list(files, 10)}: {reason}" for reason, files in files_by_reason.items()]
    return "\n".join(["Every image failed.", *lines])
