"""Routes that check sample patches, correct trees and replace plots."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from crowncount.errors import Conflict, NotFound
from crowncount.service.http.context import AppContext
from crowncount.service.http.routes.access import Caller, RequestModel, Service, create_store_router
from crowncount.service.http.routes.jobs import schemas
from crowncount.service.http.routes.jobs.responses import FinishedJob
from crowncount.service.http.routes.jobs.viewing import list_species_colours
from crowncount.service.http.routes.versions import SINGLE_FILE_REQUEST
from crowncount.service.http.spooling import spool_file
from crowncount.service.store.tables import Task
from crowncount.service.tasks.jobs import pagination, results
from crowncount.service.tasks.jobs.images import IMAGES_NOT_STORED
from crowncount.survey.checking.planning import MAX_PRECISION_PERCENT, MIN_PRECISION_PERCENT
from crowncount.survey.checking.sampling import MAX_PATCHES, list_pending_patches
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.serialization import table_to_rows
from crowncount.survey.records.edits import Change
from crowncount.survey.records.review import PatchState, SamplePatch

router = create_store_router("/v1/jobs/{id}", "Checking")
_MAX_BATCH_EDITS = 500
_MARGIN_FRACTION = 0.25  # of a patch's side, shown beyond each of its edges
_BaseRevision = Annotated[int, Query(ge=0, description="The job's revision as the caller last saw it.")]


class Revised(RequestModel):
    revision: Annotated[int, Field(ge=0)]
    """The job's revision as the caller last saw it. If it has since changed, the request fails with 409."""


class NewPatches(RequestModel):
    count: Annotated[int, Field(ge=1, le=MAX_PATCHES)] = 20
    plots: list[str] = Field(default_factory=list)
    """The names of plots, in each of which `count` patches are drawn. Default: they are drawn from the whole site."""


class CheckTarget(RequestModel):
    precision_percent: Annotated[float | None, Field(ge=MIN_PRECISION_PERCENT, le=MAX_PRECISION_PERCENT)] = None
    """How close to the estimate both limits of the interval must be. Default: any interval."""
    plots: list[str] = Field(default_factory=list)
    """The names of the plots that must each meet the target. Default: the whole site must."""


class Verdict(Revised):
    state: PatchState
    """`checked` says that the trees now listed in the patch are all of its trees."""


class Changes(Revised):
    edits: Annotated[list[Change], Field(min_length=1, max_length=_MAX_BATCH_EDITS)]


class Undo(Revised):
    count: Annotated[int, Field(ge=1, le=_MAX_BATCH_EDITS)] = 1
    """How many of your last edits to undo. Either all of them are undone, or none."""


def _require_images(job: Task) -> None:
    if not job.spec["has_images"]:
        raise Conflict(IMAGES_NOT_STORED)


def _serialize_patch(patch: SamplePatch) -> dict[str, Any]:
    return patch.model_dump(exclude={"cell", "confidence"}) | {"box": patch.box}


def _summarize_review(revision: results.SurveyRevision, image: int, actor: Caller) -> dict[str, Any]:
    result = revision.get_result(image)
    active_edits = result.review.get_active_edits().values()
    return {
        "revision": revision.number,
        "count": result.count,
        "model_count": np.count_nonzero(result.counted),
        "counts": result.counts,
        "estimate": result.estimate,
        "basis": result.basis,
        "warnings": result.estimates.warnings,
        "species": list_species_colours(result),
        "patches": list(map(_serialize_patch, result.review.patches)),
        "pending_patches": [patch.id for patch in list_pending_patches(result)],
        "edits": len(result.review.edits),
        "can_undo": any(edit.author == actor.name for edit in reversed(active_edits)),
    }


class GapChange(Revised):
    op: Literal["remove", "restore"]
    x: Annotated[float, Field(allow_inf_nan=False)]
    y: Annotated[float, Field(allow_inf_nan=False)]


def _update_review(
    service: AppContext,
    actor: Caller,
    job: Task,
    image: int,
    base_revision: int | None,
    transform: Callable[[Result], Result],
) -> dict[str, Any]:
    return _summarize_review(results.update_review(service.store, job, image, base_revision, transform), image, actor)


@router.get("/images/{image}/review", summary="The patches, and the estimate so far", response_model=schemas.Standing)
def read_review(job: FinishedJob, image: int, actor: Caller, service: Service) -> Any:
    return _summarize_review(results.load_revision(service.store, job), image, actor)


@router.post("/images/{image}/patches", summary="Draw more patches to check", response_model=schemas.Standing)
def draw_patches(job: FinishedJob, image: int, body: NewPatches, actor: Caller, service: Service) -> Any:
    """They are drawn at random from the imaged ground, within the plots if there are any."""
    _require_images(job)
    return _update_review(
        service, actor, job, image, None, lambda result: result.with_patches(body.count, plots=body.plots)
    )


@router.get(
    "/images/{image}/plan", summary="How many more patches a precision needs, and where", response_model=schemas.Plan
)
def read_plan(job: FinishedJob, image: int, target: Annotated[CheckTarget, Query()], service: Service) -> Any:
    result = results.load_revision(service.store, job).get_result(image)
    plan = result.plan_checks(target.precision_percent, plots=target.plots)
    return {name: getattr(plan, name) for name in schemas.Plan.model_fields}


@router.post("/images/{image}/plan", summary="Draw the patches that a precision needs", response_model=schemas.Standing)
def draw_planned_patches(job: FinishedJob, image: int, body: CheckTarget, actor: Caller, service: Service) -> Any:
    _require_images(job)

    def add_planned_patches(result: Result) -> Result:
        return result.with_planned_patches(body.precision_percent, plots=body.plots)

    return _update_review(service, actor, job, image, None, add_planned_patches)


@router.get("/images/{image}/patches/{patch}", summary="One patch, with its trees", response_model=schemas.PatchInView)
def read_patch(job: FinishedJob, image: int, patch: int, service: Service) -> Any:
    """Its picture is `picture?box=` and the four numbers of `view`."""
    revision = results.load_revision(service.store, job)
    result = revision.get_result(image)
    sample_patch = result.review.get_patch(patch)
    left, top, right, bottom = sample_patch.box
    side = max(result.review.grid.cell_size) if result.review.grid else 0
    margin = _MARGIN_FRACTION * side
    view = (
        max(math.floor(left - margin), 0),
        max(math.floor(top - margin), 0),
        min(math.ceil(right + margin), result.width),
        min(math.ceil(bottom + margin), result.height),
    )
    # One pixel more, for a tree on the image's very edge.
    visible_rows = np.flatnonzero(
        pagination.TreeFilter(box=(view[0], view[1], view[2] + 1, view[3] + 1)).compute_mask(result)
    )
    inside = np.isin(
        np.arange(len(visible_rows)),
        result.review.find_points_in_patches([sample_patch], result.listed.centres[visible_rows])[0],
    )
    trees = table_to_rows(result.get_columns(visible_rows) | {"inside": inside})
    return _serialize_patch(sample_patch) | {"revision": revision.number, "view": view, "trees": trees}


@router.put(
    "/images/{image}/patches/{patch}",
    summary="Mark a patch as checked, skipped or open",
    response_model=schemas.Standing,
)
def mark_patch(job: FinishedJob, image: int, patch: int, body: Verdict, actor: Caller, service: Service) -> Any:
    return _update_review(
        service, actor, job, image, body.revision, lambda result: result.marked([patch], body.state, actor.name)
    )


@router.post("/images/{image}/edits", summary="Add, remove, move or rename trees", response_model=schemas.Edited)
def edit_trees(job: FinishedJob, image: int, body: Changes, actor: Caller, service: Service) -> Any:
    """All of the edits are made, or none. Positions are in the image's pixels, and a species may be a new one."""
    revision = results.update_review(
        service.store, job, image, body.revision, lambda result: result.corrected(body.edits, actor.name)
    )
    new_edits = revision.get_result(image).review.edits[-len(body.edits) :]
    return _summarize_review(revision, image, actor) | {"ids": [edit.id for edit in new_edits]}


@router.post("/images/{image}/gaps", summary="Delete a gap, or restore one", response_model=schemas.Standing)
def change_gap(job: FinishedJob, image: int, body: GapChange, actor: Caller, service: Service) -> Any:
    """`x` and `y` are the gap's, as the result lists them. A deleted gap stays deleted when trees or plots change."""

    def apply_change(result: Result) -> Result:
        point = body.x, body.y
        if body.op == "restore":
            return result.with_gap_restored(point)
        if not result.gaps or not (np.abs(result.gaps.points - point).max(axis=1) <= 1).any():
            raise NotFound(f"There is no gap at {body.x:g}, {body.y:g}.")
        return result.without_gaps([point])

    return _update_review(service, actor, job, image, body.revision, apply_change)


@router.get("/images/{image}/edits", summary="Every edit, with its author", response_model=schemas.EditLog)
def list_edits(job: FinishedJob, image: int, service: Service) -> Any:
    revision = results.load_revision(service.store, job)
    return {"revision": revision.number, "edits": revision.get_result(image).review.edits}


@router.post("/images/{image}/undo", summary="Undo your last edits", response_model=schemas.Standing)
def undo_edit(job: FinishedJob, image: int, body: Undo, actor: Caller, service: Service) -> Any:
    def undo_edits(result: Result) -> Result:
        for _ in range(body.count):
            result = result.undo_last_edit(actor.name)
        return result

    return _update_review(service, actor, job, image, body.revision, undo_edits)


@router.put("/plots", summary="Count by other plots", openapi_extra=SINGLE_FILE_REQUEST)
async def replace_plots(
    job: FinishedJob, revision: _BaseRevision, actor: Caller, service: Service, request: Request
) -> schemas.Changed:
    """The images are not surveyed again, and the corrections stay."""
    async with spool_file(request, service.settings.max_body_bytes) as upload:
        content = await run_in_threadpool(upload.path.read_bytes)
    number = await run_in_threadpool(results.update_plots, service.store, actor, job, revision, content)
    return schemas.Changed(revision=number)


@router.delete("/plots", summary="Count without plots")
def remove_plots(job: FinishedJob, revision: _BaseRevision, actor: Caller, service: Service) -> schemas.Changed:
    return schemas.Changed(revision=results.update_plots(service.store, actor, job, revision, None))
