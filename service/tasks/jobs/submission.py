"""Turns a request's files and parameters into a stored job, after checking inputs, quota and idempotency key."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from crowncount.engines.model import Model
from crowncount.errors import BadInput, Conflict, TooLarge
from crowncount.names import deduplicate_names
from crowncount.service.accounts.credentials import hash_secret
from crowncount.service.queries import JobQuery
from crowncount.service.store.spooled_file import SpooledFile
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Task
from crowncount.service.tasks import lifecycle, uploads, webhooks
from crowncount.service.tasks.jobs import labels, quota, sources
from crowncount.service.tasks.jobs.images import check_fits_memory
from crowncount.service.tasks.jobs.quota import QuotaUsage
from crowncount.service.tasks.jobs.spec import (
    JobImage,
    JobSpec,
    get_heights_key,
    get_image_key,
    get_model_key,
    get_plots_key,
)
from crowncount.service.telemetry.audit import Actor
from crowncount.survey.geo.plots import Plots
from crowncount.survey.imagery.height_model import CanopyHeightModel
from crowncount.survey.imagery.heights import check_coverage
from crowncount.survey.imagery.opening import open_image
from crowncount.survey.imagery.source import ImageSource
from crowncount.survey.pipeline import DetectionRequest, open_tiled_image
from crowncount.survey.remote import RemoteFile

_PIXELS_PER_BYTE = 2.5  # typical of drone JPEGs; it sizes the backlog where the images are not opened


@dataclass(frozen=True)
class JobSubmission:
    query: JobQuery
    metadata: dict[str, str]
    model: Model
    model_job: Task | None  # the job that stores `model`, if that is an adapted one
    files: list[SpooledFile]
    plots: SpooledFile | None
    heights: SpooledFile | None
    idempotency_key: str | None


def get_upload_limit(store: Store, actor: Actor, declared_bytes: int, idempotency_key: str | None) -> int:
    """Return the maximum size of the request body. Raises before the upload if a new job would exceed the quota."""
    settings = store.settings
    with store.database.open_session() as session:
        if _find_earlier_job(session, actor, idempotency_key):
            return settings.max_upload_bytes
        (usage := QuotaUsage.query_usage(session, actor.id)).check_new_task(settings, declared_bytes)
    return min(settings.max_upload_bytes, settings.quota_bytes - usage.bytes)


def create_job(store: Store, actor: Actor, submission: JobSubmission) -> Task:
    """Validate and store a job, or return the earlier job that has the same idempotency key."""
    query = submission.query
    with store.database.open_session() as session:
        earlier = _find_earlier_job(session, actor, submission.idempotency_key)
    if earlier and query.upload:  # the uploads may have expired since the earlier job used them
        return _verify_repeat(earlier, _describe_request(submission, [*query.upload]))
    spec = _build_spec(store, actor, submission)
    if earlier:
        return _verify_repeat(earlier, spec.request)
    plots_file = _read_plots_file(store, actor, submission)
    pixel_count = _validate_inputs(store, submission, spec, plots_file)
    megapixels = (pixel_count or sum(image.bytes for image in spec.images) * _PIXELS_PER_BYTE) / 1e6
    size = sum(image.bytes for image in spec.images if not image.source)
    size += len(plots_file or b"") + (submission.heights.size if submission.heights else 0)
    with lifecycle.reserve_task_id(store) as job_id:
        _store_files(store, job_id, submission, spec)
        if plots_file:
            store.files.write_bytes(get_plots_key(job_id), plots_file)
        with store.database.open_session() as session:
            quota.lock_user(session, actor.id)
            if not (earlier := _find_earlier_job(session, actor, submission.idempotency_key)):
                uploads.claim_uploads(session, query.upload or (), job_id)
                QuotaUsage.query_usage(session, actor.id).check_new_task(store.settings, size)
                job = Task(id=job_id, kind="job", name=query.name or _build_default_name(spec), bytes=size)
                job.spec, job.megapixels = spec.model_dump(mode="json"), megapixels
                job.idempotency_key = submission.idempotency_key and hash_secret(submission.idempotency_key)
                labels.add_labels(session, lifecycle.add_task(session, actor, job))
                if query.webhook:
                    webhooks.add_webhook(session, job_id, query.webhook)
                return job
        store.files.delete_prefix(lifecycle.get_task_prefix(job_id))
    return _verify_repeat(earlier, spec.request)


def _find_earlier_job(session: Session, actor: Actor, idempotency_key: str | None) -> Task | None:
    if idempotency_key is None:
        return None
    return session.scalar(select(Task).filter_by(user_id=actor.id, idempotency_key=hash_secret(idempotency_key)))


def _describe_request(submission: JobSubmission, image_digests: list[str | None]) -> dict[str, Any]:
    """Return everything that a repeat of this request must match. Only the job's name may differ."""
    return submission.query.model_dump(mode="json", exclude={"name", "upload"}) | {
        "metadata": submission.metadata,
        "images": hash_secret(repr(image_digests)),
        "plots_digest": submission.plots and submission.plots.digest.hexdigest(),
        "heights_digest": submission.heights and submission.heights.digest.hexdigest(),
    }


def _verify_repeat(earlier: Task, request: dict[str, Any]) -> Task:
    """Return `earlier`, or raise Conflict if `request` differs from it. Parameters added since then are ignored."""
    if any(request.get(name) != value for name, value in earlier.spec["request"].items()):
        raise Conflict(f"That Idempotency-Key was used for the job '{earlier.name}', with other images or options.")
    return earlier


def _build_default_name(spec: JobSpec) -> str:
    first, *others = spec.images
    return f"{first.name} and {len(others)} more" if others else first.name


def _list_images(store: Store, actor: Actor, submission: JobSubmission) -> list[JobImage]:
    query = submission.query
    if sum(map(bool, (submission.files, query.source, query.object, query.upload))) != 1:
        raise BadInput(
            "Send images in one way: as the body or fields named 'file', or by `source`, `object` or `upload`."
        )
    images = [
        JobImage(name=file.name or query.name or "image", bytes=file.size, digest=file.digest.hexdigest())
        for file in submission.files
    ]
    images += sources.describe_images(store, actor, query)
    if query.upload:
        with store.database.open_session() as session:
            for upload in uploads.get_completed_uploads(session, actor, query.upload):
                images.append(JobImage(name=upload.name, bytes=upload.bytes, digest=upload.id, resumable=True))
    names = deduplicate_names([image.name for image in images])  # cameras reuse file names on each memory card
    return [image.model_copy(update={"name": name}) for image, name in zip(images, names, strict=True)]


def _build_spec(store: Store, actor: Actor, submission: JobSubmission) -> JobSpec:
    query, images = submission.query, _list_images(store, actor, submission)
    for name, url, file in ("plots", query.plots, submission.plots), ("heights", query.heights, submission.heights):
        if url and file:
            raise BadInput(f"`{name}` is given both as a URL and as a file.", parameter=name)
    return JobSpec(
        model=submission.model,
        options=query.to_options(),
        format="parquet" if query.output and "format" not in query.model_fields_set else query.format,
        images=images,
        has_plots=bool(submission.plots or query.plots),
        request=_describe_request(submission, [image.digest for image in images]),
        has_heights=submission.heights is not None,
        heights_source=sources.describe_source(store, actor, "heights", query.heights) if query.heights else None,
        output=query.output and sources.resolve_output(store, actor, query.output),
        as_one=query.as_one and len(images) > 1,
        metadata=submission.metadata,
        own_model=submission.model_job is not None,
    )


def _read_plots_file(store: Store, actor: Actor, submission: JobSubmission) -> bytes | None:
    """Return the plots file. A remote one is copied into the job, because it is small and every part reads it."""
    file: SpooledFile | RemoteFile | None = submission.plots
    if url := submission.query.plots:
        file = sources.connect_source(store, actor, "plots", url)
    if file is None:
        return None
    if file.size > store.settings.max_body_bytes:
        raise TooLarge(f"The plots file is over the limit of {store.settings.max_body_bytes:,} bytes.")
    return file.path.read_bytes() if isinstance(file, SpooledFile) else file.read_bytes()


def _validate_inputs(store: Store, submission: JobSubmission, spec: JobSpec, plots_file: bytes | None) -> int | None:
    """Reject bad plots, heights or a bad single image now. A set reports bad images in its result instead.

    Returns the number of pixels in the image, if it was opened.
    """
    plots = None if plots_file is None else Plots.read(plots_file)
    if spec.format == "plots_csv" and not plots:
        raise BadInput("A table of plots needs `plots`. Supply their polygons.")
    if spec.output and spec.format == "jpeg" and spec.result_count > 1:
        raise BadInput("A picture shows one image, so a set's `output` needs another `format`.", parameter="format")
    heights = None
    if spec.heights_source:
        heights = CanopyHeightModel(spec.heights_source.connect_source(store.settings), spec.options.heights_unit)
    elif submission.heights:
        name = submission.heights.name or "The heights file"
        heights = CanopyHeightModel(submission.heights.path, spec.options.heights_unit, name)
    if heights:
        check_coverage(heights, _open_images(store, submission, spec))
    if len(spec.images) == 1 and (file := _find_image(store, submission, spec, 0)):
        request = DetectionRequest(file, spec.model, spec.options, plots, (spec.format,), heights=heights)
        with closing(open_tiled_image(request, store.settings).source) as source:
            return source.width * source.height
    return None


def _open_images(store: Store, submission: JobSubmission, spec: JobSpec) -> Iterator[ImageSource]:
    """Yield the job's images. One that cannot be opened is skipped here, and reported by the job."""
    for index in range(len(spec.images)):
        with suppress(BadInput):
            if file := _find_image(store, submission, spec, index):
                with closing(open_image(file, spec.options, store.settings)) as source:
                    yield source


def _find_image(store: Store, submission: JobSubmission, spec: JobSpec, index: int) -> Path | RemoteFile | None:
    """Return one of the job's images, unless it is an upload whose pieces would have to be downloaded."""
    if spec.images[index].source:
        return spec.images[index].connect_source(store.settings)
    upload_ids = submission.query.upload
    path = uploads.get_joined_path(store, upload_ids[index]) if upload_ids else submission.files[index].path
    if path:
        check_fits_memory(path, store.settings)
    return path


def _store_files(store: Store, job_id: str, submission: JobSubmission, spec: JobSpec) -> None:
    for index, file in enumerate(submission.files):
        store.files.put_file(get_image_key(job_id, index), file.path)
    if submission.heights:
        store.files.put_file(get_heights_key(job_id), submission.heights.path)
    if submission.model_job:
        store.files.copy_file(get_model_key(submission.model_job.id, spec), get_model_key(job_id, spec))
