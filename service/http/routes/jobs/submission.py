"""Routes that submit and follow survey jobs."""

from typing import Annotated, Any

from fastapi import Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field, StringConstraints, TypeAdapter, ValidationError
from sqlalchemy import ColumnElement

from crowncount.engines.model import Model
from crowncount.errors import BadInput, Conflict
from crowncount.service.http.context import AppContext
from crowncount.service.http.parameters import describe_query, parse_query
from crowncount.service.http.routes.access import BINARY_SCHEMA, Caller, ResponseModel, Service, create_store_router
from crowncount.service.http.routes.task_routes import TaskResponse, add_task_routes, get_task_fields
from crowncount.service.http.schemas import Interval, PlausibleRange
from crowncount.service.http.spooling import SpooledForm, sanitize_display_name, spool_form
from crowncount.service.models.storage import get_onnx_key, store_model
from crowncount.service.queries import DetectQuery, JobQuery
from crowncount.service.store.spooled_file import SpooledFile
from crowncount.service.store.tables import Task
from crowncount.service.tasks import lifecycle, webhooks
from crowncount.service.tasks.jobs import labels, submission
from crowncount.service.tasks.jobs.quota import QuotaUsage
from crowncount.survey.options import Options

router = create_store_router("/v1/jobs", "Jobs")
capacity_router = create_store_router("/v1", "Jobs")
_FILES = {
    "file": {"type": "array", "items": BINARY_SCHEMA, "description": "An orthomosaic, or each photo of a set."},
    "plots": BINARY_SCHEMA | {"description": "Polygons: GeoJSON, GeoPackage or a zipped Shapefile."},
    "heights": BINARY_SCHEMA | {"description": "A canopy height model, as a GeoTIFF."},
}
_BODY = {"multipart/form-data": {"schema": {"type": "object", "properties": _FILES}}}
_REQUEST = {
    "parameters": describe_query(JobQuery),
    "requestBody": {"content": _BODY | {"application/octet-stream": {"schema": BINARY_SCHEMA}}},
}
_Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
_METADATA = TypeAdapter(dict[_Text, _Text])


class JobModel(ResponseModel):
    name: str
    version: str
    sha256: str


class Job(TaskResponse):
    model: JobModel
    options: dict[str, Any]
    images: int
    as_one: bool = False
    metadata: dict[str, str] = Field(default_factory=dict)
    """The strings that were submitted with the job."""
    bytes: int
    """The job's use of the storage quota."""
    has_images: bool
    """Whether its images are stored, which checking and adapting need. Jobs finished by 0.1.0 have none."""
    adapted_from: str | None = None
    """The job whose checked patches its model learned from."""
    count: int | None = None
    """The corrected count, once the job is done. A set has one only with `as_one`, since its images may overlap."""
    estimate: Interval | None = None
    """The estimated true count, once enough patches are checked."""
    plausible_range: PlausibleRange | None = None
    """A rough guide to how far `count` may be wrong, until there is an `estimate`."""
    revision: int = 0
    """The number of changes that users have made to the result."""
    failures: int = 0
    """The number of images in a set that could not be surveyed. The result gives the reasons."""
    warnings: list[str] = Field(default_factory=list)
    outputs: list[str] = Field(default_factory=list)
    """The URLs of the files written under `output`, once the job is done. The last is the manifest."""


class Capacity(ResponseModel):
    bytes: int
    quota_bytes: int
    unfinished_jobs: int
    quota_jobs: int
    """How many of your jobs can run at once. The others wait in the queue."""
    max_upload_bytes: int
    job_workers: int
    """With none, jobs wait in the queue."""
    training_workers: int


def _build_job_response(task: Task) -> Job:
    spec = task.spec
    derived = {
        "options": Options(**spec["options"]).model_dump(exclude_defaults=True),
        "images": len(spec["images"]),
        "bytes": task.bytes,
    }
    return Job.model_validate(spec | derived | get_task_fields(task) | task.outcome)


async def resolve_stored_model(service: AppContext, name: str | None) -> Model:
    """Resolve `name` to a model, and store its file so that every worker can read it."""
    if name is None or "@" not in name:
        await service.catalog.apply_promotion(service.settings.deadline_s)  # in case it was promoted a moment ago
    if name is None and service.catalog.fallback_warning:
        raise Conflict(f"{service.catalog.fallback_warning} For a job, name the `model`, or have it rolled back.")
    model = await service.catalog.resolve_model(name)
    return await run_in_threadpool(store_model, service.store.files, model) if model.path.name else model


@router.post(
    "", summary="Survey a mosaic or a set of photos in the background", status_code=202, openapi_extra=_REQUEST
)
async def submit_job(
    actor: Caller,
    service: Service,
    request: Request,
    response: Response,
    idempotency_key: Annotated[
        str | None, Header(min_length=1, max_length=255, description="A repeat with this key gives the same job.")
    ] = None,
) -> Job:
    """Takes the body and options of `/v1/detect`, and `file` may repeat. `format` is the result's default format."""
    # The query is validated before the body is read, because an upload can take hours.
    query = parse_query(JobQuery, request.scope["query_string"])
    metadata, model, model_job = await _resolve_query(service, actor, query)
    declared_bytes = int(request.headers.get("content-length", 0))
    max_bytes = await run_in_threadpool(
        submission.get_upload_limit, service.store, actor, declared_bytes, idempotency_key
    )

    async with spool_form(request, _FILES, max_bytes) as form:
        form_fields = [(field.name, value) for field, value in form.options.items()]
        # The model may have been replaced and then deleted during the upload.
        if form_fields or not await run_in_threadpool(service.store.files.has_file, get_onnx_key(model)):
            await service.snapshot.refresh_state()
            query = parse_query(JobQuery, request.scope["query_string"], form_fields)
            metadata, model, model_job = await _resolve_query(service, actor, query)
        has_references = bool(query.source or query.object or query.upload)  # then an empty body is not an image
        job_submission = submission.JobSubmission(
            query.model_copy(update={"name": query.name and sanitize_display_name(query.name)}),
            metadata,
            model,
            model_job,
            files=[file for file in form.uploads if file.field == "file" and (file.size or not has_references)],
            plots=_get_optional_file(form, "plots"),
            heights=_get_optional_file(form, "heights"),
            idempotency_key=idempotency_key,
        )
        job = await run_in_threadpool(submission.create_job, service.store, actor, job_submission)
    response.headers["Location"] = f"jobs/{job.id}"
    return _build_job_response(job)


async def _resolve_query(
    service: AppContext, actor: Caller, query: JobQuery
) -> tuple[dict[str, str], Model, Task | None]:
    """Validate the query, and return its metadata, its model and the job that `model_of` names."""
    metadata = _parse_metadata(query.metadata)
    if query.webhook is not None:
        webhooks.check_webhook_url(service.settings, query.webhook)
    model_job = await run_in_threadpool(_get_model_job, service, actor, query.model_of) if query.model_of else None
    return metadata, await _resolve_model(service, query, model_job), model_job


def _parse_metadata(text: str) -> dict[str, str]:
    try:
        return _METADATA.validate_json(text)
    except ValidationError:
        raise BadInput(
            '`metadata` must be a JSON object of strings, as in {"flight": "7"}.', parameter="metadata"
        ) from None


def _get_model_job(service: AppContext, actor: Caller, job_id: str) -> Task:
    with service.store.database.open_session() as session:
        job = lifecycle.get_task(session, actor, "job", job_id)
    if not job.spec.get("own_model"):
        raise BadInput("`model_of` must name a job that was surveyed with an adapted model.")
    lifecycle.check_done(job)
    return job


async def _resolve_model(service: AppContext, query: DetectQuery, model_job: Task | None) -> Model:
    if model_job is None:
        return await resolve_stored_model(service, query.model)
    if query.model is not None:
        raise BadInput("Set `model` or `model_of`, not both.")
    return Model(**model_job.spec["model"])


def _get_optional_file(form: SpooledForm, field: str) -> SpooledFile | None:
    """Return the field's file, or None if it is blank. A browser sends the field even when no file was chosen."""
    upload = form.get_single_file(field)
    return upload if upload and (upload.size or upload.name) else None


@capacity_router.get("/capacity", summary="Your quota, and the workers that are running")
def read_capacity(actor: Caller, service: Service) -> Capacity:
    settings = service.settings
    with service.store.database.open_session() as session:
        usage, workers = QuotaUsage.query_usage(session, actor.id), lifecycle.list_live_workers(session, settings)
    return Capacity(
        bytes=usage.bytes,
        quota_bytes=settings.quota_bytes,
        unfinished_jobs=usage.unfinished_count,
        quota_jobs=settings.quota_jobs,
        max_upload_bytes=settings.max_upload_bytes,
        job_workers=sum(worker.jobs for worker in workers),
        training_workers=sum(worker.training for worker in workers),
    )


def _parse_job_filters(
    model: Annotated[str | None, Query(description="Only the jobs of this model: a name, or NAME@VERSION.")] = None,
    metadata: Annotated[
        str, Query(max_length=2000, description="Only the jobs whose metadata include this JSON object's items.")
    ] = "{}",
) -> list[ColumnElement[bool]]:
    return labels.build_filters(model, _parse_metadata(metadata))


add_task_routes(router, "job", Job, _build_job_response, _parse_job_filters)
