"""Comparing a finished job's survey with an earlier one of the same site."""

from functools import lru_cache, partial
from typing import Annotated, Any, Literal

from fastapi import Query, Response

from crowncount.service.http.routes.access import (
    Caller,
    ResponseModel,
    Service,
    build_attachment_header,
    create_store_router,
)
from crowncount.service.http.routes.jobs.responses import FinishedJob
from crowncount.service.queries import Id
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Task
from crowncount.service.tasks.jobs import results
from crowncount.service.tasks.jobs.images import JobImages
from crowncount.service.tasks.jobs.spec import JobSpec
from crowncount.survey.comparison.comparison import Comparison, compare_results
from crowncount.survey.export.comparisons import render_comparison
from crowncount.survey.export.formats import FORMATS

router = create_store_router("/v1/jobs/{id}", "Jobs")


class StatusCounts(ResponseModel):
    matched: int
    lost: int
    new: int
    uncertain: int


class _MeasurementChanges(ResponseModel):
    """The later value minus the earlier. For a site or a plot, the mean over the trees that both surveys list."""

    change_crown_m: float | None
    change_crown_area_m2: float | None
    change_height_m: float | None


class ComparedPlot(_MeasurementChanges):
    name: str
    counts: StatusCounts


class ComparedTree(_MeasurementChanges):
    id: int
    """The tree's id in the earlier survey, or one that the earlier survey does not use."""
    status: Literal["matched", "lost", "new", "uncertain"]
    evidence: Literal["both_surveys", "low_confidence", "imagery", "scores", "user"] | None
    species: str
    plot: str | None
    lon: float
    lat: float
    before_id: int | None
    after_id: int | None
    before_x: float
    """Where the tree is, or would be, in the earlier image's pixels."""
    before_y: float
    after_x: float
    after_y: float
    crown_m: float | None
    crown_area_m2: float | None
    height_m: float | None


class SurveyShift(ResponseModel):
    """How far the later survey lies from the earlier: the median east and north, and the largest distance."""

    east: float
    north: float
    max: float


class SurveyComparison(_MeasurementChanges):
    counts: StatusCounts
    shift_m: SurveyShift
    not_compared: dict[str, int]
    """How many trees of `before` and `after` are outside the ground that both imaged."""
    plots: list[ComparedPlot]
    warnings: list[str]
    trees: list[ComparedTree]


def compare_jobs(store: Store, actor: Caller, before_id: str, after: Task) -> Comparison:
    """Compare the current revisions of two finished jobs, using their images if both kept them."""
    before = results.get_finished_job(store, actor, before_id)
    return _compare_revisions(store, _JobRevision(store, before), _JobRevision(store, after))


class _JobRevision:
    """A job's current result and its images. Two are equal if they are the same revision of the same job."""

    def __init__(self, store: Store, job: Task) -> None:
        revision, spec = results.load_revision(store, job), JobSpec(**job.spec)
        self.key, self.result = (job.id, revision.number), revision.survey.result
        self.open_image = partial(JobImages(store, job.id, spec).open_source, 0) if spec.has_images else None

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _JobRevision) and self.key == other.key


@lru_cache(maxsize=1)  # the console asks for the figures and then for each download
def _compare_revisions(store: Store, before: _JobRevision, after: _JobRevision) -> Comparison:
    return compare_results(before.result, after.result, before.open_image, after.open_image)


@router.get(
    "/comparison",
    summary="The trees that are matched, lost, new or uncertain since an earlier survey",
    response_model=SurveyComparison,
    responses={200: {"content": {"text/csv": {}, "application/geo+json": {}}}},
)
def read_comparison(
    job: FinishedJob,
    before: Annotated[Id, Query(description="The id of the earlier job.")],
    actor: Caller,
    service: Service,
    format: Literal["json", "geojson", "csv", "plots_csv"] = "json",
) -> Any:
    """To reject a loss, add the tree to this job at `after_x`, `after_y`. To confirm it, add it and then remove it."""
    comparison = compare_jobs(service.store, actor, before, job)
    headers = build_attachment_header(f"{job.name}.changes{FORMATS[format].suffixes[0]}")
    return Response(render_comparison(comparison, format), 200, headers, FORMATS[format].media_type)
