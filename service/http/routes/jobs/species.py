"""Routes that name the species of a job's trees with a classifier."""

from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import StrictBool

from crowncount.errors import NotFound
from crowncount.service.http.context import AppContext
from crowncount.service.http.routes.access import (
    Caller,
    RequestModel,
    ResponseModel,
    Service,
    build_attachment_header,
    create_store_router,
)
from crowncount.service.http.routes.jobs.responses import FinishedJob
from crowncount.service.http.routes.task_routes import TaskResponse, add_task_routes, get_task_fields
from crowncount.service.http.routes.versions import SINGLE_FILE_REQUEST
from crowncount.service.http.schemas import Tree
from crowncount.service.http.spooling import spool_file
from crowncount.service.store.tables import Task
from crowncount.service.tasks.jobs import classification, results
from crowncount.survey.inventory.serialization import table_to_rows
from crowncount.survey.species.classifier import MAX_CLASSIFIER_BYTES, Classifier
from crowncount.survey.species.naming import count_examples, find_least_certain

router = create_store_router("/v1/classifications", "Species")
job_router = create_store_router("/v1/jobs/{id}/images/{image}", "Species")
_UNCERTAIN_TREE_COUNT = 12


class Classification(TaskResponse):
    job: str
    image: int


class NamingRequest(RequestModel):
    bundled: StrictBool = False
    """Whether to use the bundled classifier for `palm`, `banana` and `tree`, instead of fitting one to the examples."""


class SpeciesNaming(ResponseModel):
    revision: int
    examples: dict[str, int]
    """The number of detected trees that users have named, for each species."""
    classifier_species: list[str] | None
    """Null unless a classifier has named the trees."""
    least_certain: list[Tree]
    """The trees with the lowest `species_probability`. Naming them improves the classifier most."""
    task: Classification | None
    """The unfinished task that is naming the trees, if there is one."""


_QUEUED: dict[int | str, dict[str, Any]] = {202: {"model": SpeciesNaming, "description": "The `task` will name them."}}


def _to_response(task: Task) -> Classification:
    return Classification(**get_task_fields(task), job=task.spec["job"], image=task.spec["image"])


def _describe_naming(service: AppContext, job: Task, image: int, new_task: Task | None = None) -> dict[str, Any]:
    with service.store.database.open_session() as session:
        task = new_task or classification.find_unfinished_task(session, job, image)
        task_response = task and _to_response(task)
    revision = results.load_latest_revision(service.store, job.id)
    result = revision.get_result(image)
    return {
        "revision": revision.number,
        "examples": count_examples(result),
        "classifier_species": result.predictions and result.predictions.species,
        "least_certain": table_to_rows(result.get_columns(find_least_certain(result, _UNCERTAIN_TREE_COUNT))),
        "task": task_response,
    }


def _start_naming(
    service: AppContext, actor: Caller, job: Task, image: int, classifier: Classifier | None, response: Response
) -> dict[str, Any]:
    if task := classification.name_species(service.store, actor, job, image, classifier):
        response.status_code = 202
    return _describe_naming(service, job, image, task)


@job_router.get("/species", summary="The examples, and the least certain trees", response_model=SpeciesNaming)
def read_species(job: FinishedJob, image: int, service: Service) -> Any:
    return _describe_naming(service, job, image)


@job_router.post("/species", summary="Name every tree", response_model=SpeciesNaming, responses=_QUEUED)
def name_species(
    job: FinishedJob, image: int, body: NamingRequest, actor: Caller, service: Service, response: Response
) -> Any:
    """The examples are the trees that `edits` renamed, and they keep their names. The first call starts a task."""
    return _start_naming(service, actor, job, image, Classifier.load("bundled") if body.bundled else None, response)


@job_router.delete("/species", summary="Remove the classifier's names", response_model=SpeciesNaming)
def remove_species(job: FinishedJob, image: int, service: Service) -> Any:
    if results.load_revision(service.store, job).get_result(image).predictions:
        results.update_predictions(service.store, job, image, None)
    return _describe_naming(service, job, image)


@job_router.get(
    "/classifier",
    summary="Download the classifier that named the trees",
    response_class=Response,
    responses={200: {"content": {"application/json": {}}}},
)
def download_classifier(job: FinishedJob, image: int, service: Service) -> Response:
    if (predictions := results.load_revision(service.store, job).get_result(image).predictions) is None:
        raise NotFound("No classifier has named this image's trees.")
    return Response(predictions.classifier_json, 200, build_attachment_header("classifier.json"), "application/json")


@job_router.put(
    "/classifier",
    summary="Name every tree with a saved classifier",
    response_model=SpeciesNaming,
    responses=_QUEUED,
    openapi_extra=SINGLE_FILE_REQUEST,
)
async def upload_classifier(
    job: FinishedJob, image: int, actor: Caller, service: Service, request: Request, response: Response
) -> Any:
    async with spool_file(request, MAX_CLASSIFIER_BYTES) as upload:
        classifier = await run_in_threadpool(lambda: Classifier.from_bytes(upload.path.read_bytes()))
    return await run_in_threadpool(_start_naming, service, actor, job, image, classifier, response)


add_task_routes(router, "classification", Classification, _to_response)
