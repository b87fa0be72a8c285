"""Datasets, training runs and evaluations."""

from pathlib import PurePath
from typing import Annotated, Any

from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from crowncount.engines.model import Model
from crowncount.errors import Conflict
from crowncount.service.http.routes.access import (
    Admin,
    RequestModel,
    Service,
    build_attachment_header,
    create_store_router,
)
from crowncount.service.http.routes.jobs import resolve_stored_model
from crowncount.service.http.routes.task_routes import TaskResponse, add_task_routes, get_task_fields
from crowncount.service.http.routes.versions import SINGLE_FILE_REQUEST
from crowncount.service.http.spooling import sanitize_display_name, spool_file
from crowncount.service.queries import Id
from crowncount.service.store.tables import Task
from crowncount.service.tasks import lifecycle
from crowncount.service.tasks.training import datasets, evaluations, runs

routers = dataset_router, run_router, evaluation_router = [
    create_store_router(f"/v1/{name}", "Model management") for name in ("datasets", "runs", "evaluations")
]


class _TaskWithWarnings(TaskResponse):
    warnings: list[str] = Field(default_factory=list)


class DatasetResponse(_TaskWithWarnings):
    classes: list[str] = Field(default_factory=list)
    splits: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """For each split, its number of `images` and its `crowns` by class."""
    gsd_m: float | None = None


class RunResponse(_TaskWithWarnings):
    dataset: str
    dataset_name: str
    hyperparameters: dict[str, Any]
    start_from: str | None
    from_bundled: bool = False
    """Whether it started from the bundled model. With neither this nor `start_from`, it trained from scratch."""
    planned_epochs: int | None = None
    epochs: list[dict[str, Any]] = Field(default_factory=list)
    """The completed epochs: `epoch`, `seconds`, `losses`, and `val` for those that were validated."""
    model: str | None = None
    """The model version that the finished run produced."""


class EvaluationResponse(_TaskWithWarnings):
    model: str
    dataset: str
    dataset_name: str
    split: str
    any_species: bool
    images: int | None = None
    scores: dict[str, dict[str, float | None]] | None = None
    """Each score's `value`, and the `low` and `high` ends of its 95% interval."""
    species: dict[str, dict[str, dict[str, float | None]]] | None = None


class NewEvaluation(RequestModel):
    model: Annotated[str, Field(max_length=200)]
    """NAME@VERSION."""
    dataset: Id
    any_species: bool = False
    """Score the crowns only, ignoring their species."""


def _get_model_reference(task: Task) -> str | None:
    return task.spec["model"] and Model(**task.spec["model"]).reference


def _describe_dataset(task: Task) -> DatasetResponse:
    return DatasetResponse(**get_task_fields(task), **task.outcome)


def _describe_run(task: Task) -> RunResponse:
    return RunResponse.model_validate(
        get_task_fields(task) | task.spec | {"start_from": _get_model_reference(task), "model": None} | task.outcome
    )


def _describe_evaluation(task: Task) -> EvaluationResponse:
    return EvaluationResponse.model_validate(
        get_task_fields(task) | task.spec | {"model": _get_model_reference(task)} | task.outcome
    )


@dataset_router.post("", summary="Upload a dataset, to be checked", status_code=202, openapi_extra=SINGLE_FILE_REQUEST)
async def upload_dataset(
    actor: Admin,
    service: Service,
    request: Request,
    name: Annotated[str | None, Query(max_length=100, description="Default: the file's.")] = None,
    gsd_m: Annotated[float | None, Query(ge=1e-4, le=100, description="For images that do not state it.")] = None,
) -> DatasetResponse:
    """The body is a zip of images with YOLO, Pascal VOC or COCO labels. Without a val split, it is split 8:1:1."""
    async with spool_file(request, service.settings.max_upload_bytes) as upload:
        name = sanitize_display_name(name or "") or PurePath(upload.name or "").stem or "dataset"
        return _describe_dataset(
            await run_in_threadpool(datasets.create_dataset, service.store, actor, upload.path, name, gsd_m)
        )


@run_router.post("", summary="Start a training run", status_code=202)
def start_run(request_body: runs.NewRun, actor: Admin, service: Service) -> RunResponse:
    """Its model becomes a new version, which is scored on the dataset's test split and is not promoted."""
    service.catalog.check_name_available(request_body.name)
    return _describe_run(runs.create_run(service.store, actor, request_body))


@evaluation_router.post("", summary="Score a model on a dataset", status_code=202)
async def start_evaluation(request_body: NewEvaluation, actor: Admin, service: Service) -> EvaluationResponse:
    model = await resolve_stored_model(service, request_body.model)

    def add_evaluation() -> Task:
        with service.store.database.open_exclusive_session() as session:
            return evaluations.add_evaluation(session, actor, model, request_body.dataset, request_body.any_species)

    return _describe_evaluation(await run_in_threadpool(add_evaluation))


@evaluation_router.get(
    "/{id}/report",
    summary="Download the full report, with the confusion matrix and the curves",
    response_class=Response,
    responses={200: {"content": {"text/html": {}}}},
)
def download_report(id: Id, actor: Admin, service: Service) -> Response:
    with service.store.database.open_session() as session:
        task = lifecycle.get_task(session, actor, "evaluation", id)
    if task.state != "done":
        raise Conflict(f"The evaluation has no report: its state is {task.state}.")
    headers = build_attachment_header(f"{task.name}.html") | {"Content-Security-Policy": "sandbox"}
    return Response(service.store.files.read_bytes(evaluations.get_report_key(id)), 200, headers, "text/html")


add_task_routes(dataset_router, "dataset", DatasetResponse, _describe_dataset)
add_task_routes(run_router, "run", RunResponse, _describe_run)
add_task_routes(evaluation_router, "evaluation", EvaluationResponse, _describe_evaluation)
