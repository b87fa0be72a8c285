"""Routes that adapt a model to a survey's checked patches."""

from fastapi import Response

from crowncount.errors import BadInput, Conflict, NotFound, TooMany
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
from crowncount.service.queries import Id
from crowncount.service.store.tables import Task
from crowncount.service.tasks.jobs import adaptation
from crowncount.service.tasks.jobs.spec import JobSpec, get_model_key

router = create_store_router("/v1/adaptations", "Checking")
job_router = create_store_router("/v1/jobs/{id}", "Checking")


class Adaptable(ResponseModel):
    possible: bool
    reason: str | None = None


class NewAdaptation(RequestModel):
    job: Id


class HeldOut(ResponseModel):
    """The checked patches that were held out from training."""

    patches: int
    trees: int
    before: int
    """The number of corrections that they need with the job's original model."""
    after: int
    crown_width_ratio: float | None = None
    """The median of the new width over the old, for crowns that both models detect. Null if there are too few."""
    counts: dict[str, dict[str, int]] | None = None
    """The trees by species: as `checked`, and as detected `before` and `after`."""


class AdaptationResponse(TaskResponse):
    adapted_from: str
    improved: bool | None = None
    cut_short: bool | None = None
    """Whether the time limit ended training before its last step."""
    message: str | None = None
    """A summary of the outcome, once the adaptation is done."""
    held_out: HeldOut | None = None
    job: str | None = None
    """The new survey, with the corrections kept. There is none if the adapted model did no better."""


def _build_adaptation_response(task: Task) -> AdaptationResponse:
    return AdaptationResponse(**get_task_fields(task), **task.outcome, adapted_from=task.spec["adapted_from"])


@job_router.get("/adaptable", summary="Whether a model can be adapted to this job now, and if not, why")
def read_adaptable(job: FinishedJob, actor: Caller, service: Service) -> Adaptable:
    try:
        adaptation.check_can_adapt(service.store, actor, job)
    except (BadInput, Conflict, TooMany) as error:
        return Adaptable(possible=False, reason=str(error))
    return Adaptable(possible=True)


@job_router.get(
    "/model",
    summary="Download a job's adapted model",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
def download_adapted_model(job: FinishedJob, service: Service) -> Response:
    spec = JobSpec(**job.spec)
    if not spec.own_model:
        raise NotFound("The job has no model of its own. It was surveyed with one of the service's.")
    content = service.store.files.read_bytes(get_model_key(job.id, spec))
    return Response(content, 200, build_attachment_header(f"{spec.model.name}.onnx"), "application/octet-stream")


@router.post("", summary="Adapt a job's model to its checked patches, and survey again", status_code=202)
def start_adaptation(body: NewAdaptation, actor: Caller, service: Service) -> AdaptationResponse:
    """The model and the new job are the caller's own. No other job or user is affected."""
    return _build_adaptation_response(adaptation.create_adaptation(service.store, actor, body.job))


add_task_routes(router, "adaptation", AdaptationResponse, _build_adaptation_response)
