"""Routes that read a finished job's trees. Figures, pages and downloads use the same view, so they always agree."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, BinaryIO

from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, StreamingResponse
from pydantic import Field

from crowncount.errors import BadInput
from crowncount.service.http.context import AppContext
from crowncount.service.http.disconnects import CancelOnDisconnect
from crowncount.service.http.routes.access import (
    Caller,
    RequestModel,
    Service,
    build_attachment_header,
    create_store_router,
)
from crowncount.service.http.routes.detect import RESULT_CONTENT, build_warnings_header
from crowncount.service.http.routes.jobs import schemas
from crowncount.service.http.routes.jobs.comparison import compare_jobs
from crowncount.service.http.routes.jobs.responses import (
    NOT_MODIFIED,
    DegreeBounds,
    FinishedJob,
    PixelBounds,
    Responder,
    parse_bounds,
)
from crowncount.service.http.routes.versions import SINGLE_FILE_REQUEST
from crowncount.service.http.schemas import Detection
from crowncount.service.http.spooling import spool_file
from crowncount.service.queries import Id
from crowncount.service.store.tables import Task
from crowncount.service.tasks import lifecycle
from crowncount.service.tasks.jobs import export_process, pagination, results
from crowncount.service.tasks.jobs.images import JobImages
from crowncount.service.tasks.jobs.spec import JobSpec
from crowncount.survey.export import formats
from crowncount.survey.inventory.report_details import MAX_LOGO_BYTES, ReportDetails, ReportOptions
from crowncount.survey.inventory.serialization import table_to_rows
from crowncount.survey.inventory.survey import Survey, get_file_name
from crowncount.survey.options import FormatName

router = create_store_router("/v1/jobs/{id}", "Jobs")
_CHUNK_BYTES = 1 << 20
_MAX_WARNINGS = 10


class ResultQuery(RequestModel):
    confidence: Annotated[float | None, Field(ge=0, le=1)] = None
    """The confidence threshold. The default is the job's, and the minimum is half of that."""
    image: Annotated[int | None, Field(ge=0)] = None
    """One image of a set, numbered from 0 in the order sent."""
    corrected: bool = True
    """False gives the model's own result, without users' corrections and checks."""


class Download(ResultQuery):
    format: FormatName | None = None
    """Default: the job's."""


class ReportQuery(ResultQuery, ReportOptions):
    before: Id | None = None
    """The id of an earlier job of the same site, to add the change since then."""


class Page(ResultQuery):
    limit: Annotated[int, Field(ge=1, le=10_000)] = 1000
    after: Annotated[str | None, Field(pattern=r"^[0-9]{1,9}-[0-9]{1,12}$")] = None
    """The previous page's `next`."""
    plot: str | None = None
    species: str | None = None
    bbox: DegreeBounds | None = None
    """West, south, east and north, in degrees, joined by commas."""
    box: PixelBounds | None = None
    """Left, top, right and bottom, in the image's pixels, joined by commas."""


def _load_view(service: AppContext, job: Task, query: ResultQuery) -> results.SurveyRevision:
    return results.apply_view(results.load_revision(service.store, job), query.confidence, query.corrected)


def _get_set_warnings(survey: Survey) -> list[str]:
    if not survey.failures:
        return survey.warnings
    failed, total = len(survey.failures), len(survey.failures) + len(survey.results)
    return [f"{failed} of {total} images could not be surveyed, and their trees are left out.", *survey.warnings]


@router.get(
    "/result",
    summary="The trees, in any format",
    response_model=Detection | schemas.SetResult,
    responses={200: {"content": RESULT_CONTENT}} | NOT_MODIFIED,
)
async def download_result(
    job: FinishedJob,
    query: Annotated[Download, Query()],
    responder: Responder,
    actor: Caller,
    service: Service,
    request: Request,
) -> Response:
    """For one image, this is the response of `/v1/detect`. For a set, it is the output of `crowncount detect`."""
    format = query.format or job.spec["format"]
    return await _send_result(job, query, format, ReportDetails(), responder, actor, service, request)


@router.post(
    "/report",
    summary="A report to send, with a title, a client, an author, a date and a logo",
    response_class=HTMLResponse,
    openapi_extra={"requestBody": SINGLE_FILE_REQUEST["requestBody"] | {"required": False}},
)
async def create_report(
    job: FinishedJob,
    query: Annotated[ReportQuery, Query()],
    responder: Responder,
    actor: Caller,
    service: Service,
    request: Request,
) -> Response:
    """The body is empty, or is the logo: a PNG, JPEG, WebP, GIF or SVG image of up to 5 MB. Nothing is stored."""
    options = query.model_dump(include=set(ReportOptions.model_fields))
    async with spool_file(request, 2 * MAX_LOGO_BYTES) as upload:
        logo = upload.path if upload.size else None
        details = await run_in_threadpool(lambda: ReportDetails().with_options(logo, **options))
    return await _send_result(job, query, "html", details, replace(responder, headers={}), actor, service, request)


async def _send_result(
    job: Task,
    query: ResultQuery,
    format: str,
    details: ReportDetails,
    responder: Responder,
    actor: Caller,
    service: AppContext,
    request: Request,
) -> Response:
    media_type = formats.FORMATS[format].media_type
    survey, headers, tree_count = await run_in_threadpool(_prepare_download, service, job, query, format, details)
    if isinstance(query, ReportQuery) and query.before:
        comparison = await run_in_threadpool(compare_jobs, service.store, actor, query.before, job)
        survey = replace(survey, comparison=await run_in_threadpool(comparison.to_dict))
    if tree_count <= export_process.MAX_IN_PROCESS_TREES:
        response = await run_in_threadpool(
            lambda: responder.build_bytes(formats.render_survey(survey, format), media_type, headers)
        )
    else:
        if compress := responder.should_compress(media_type):
            headers["Content-Encoding"] = "gzip"
        with CancelOnDisconnect(request):
            file = await export_process.export_survey_async(service.store.disk, survey, format, compress)
        headers["Content-Length"] = str(os.fstat(file.fileno()).st_size)
        response = StreamingResponse(_read_chunks(file), 200, responder.headers | headers, media_type)
    await run_in_threadpool(_log_download, service, actor, job, format)
    return response


def _prepare_download(
    service: AppContext, job: Task, query: ResultQuery, format: str, details: ReportDetails
) -> tuple[Survey, dict[str, str], int]:
    """Return the survey to render, the response headers and the number of trees."""
    revision, output_format = _load_view(service, job, query), formats.FORMATS[format]
    survey, name = revision.survey, job.name
    if query.image is not None:
        survey = Survey([revision.get_result(query.image)])
        name = get_file_name(survey.result) or name
    survey = replace(survey, report=details.model_copy(update={"name": name, "counted_on": job.created_at.date()}))
    if survey.is_set and format == "jpeg":
        raise BadInput("A picture shows one image. Choose it with `image`, from 0.")
    formats.prepare_survey(survey, format)
    warnings = _get_set_warnings(survey.select_georeferenced() if output_format.is_map else survey)
    warnings += [warning for result in survey.results for warning in result.warnings]
    headers = build_attachment_header(
        f"{name}.confidence-{survey.results[0].options['confidence']:g}{output_format.suffixes[0]}"
    )
    headers |= build_warnings_header(list(dict.fromkeys(warnings))[:_MAX_WARNINGS])
    headers["Content-Security-Policy"] = "sandbox"  # a report holds users' text, and comes from the console's origin
    images = JobImages(service.store, job.id, JobSpec(**job.spec))
    return images.prepare_export(survey, format), headers, sum(result.count for result in survey.results)


def _read_chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def _log_download(service: AppContext, actor: Caller, job: Task, format: str) -> None:
    service.store.disk.release_reserve()  # users download their results before they delete them
    with service.store.database.open_session() as session:
        actor.record_action(session, "job.export", lifecycle.format_task_label(job), format)


@router.get(
    "/summary",
    summary="The counts of every image, and the figures of one, without the trees",
    response_model=schemas.Summary,
    responses=NOT_MODIFIED,
)
def read_summary(
    job: FinishedJob, query: Annotated[ResultQuery, Query()], responder: Responder, service: Service
) -> Response:
    revision = _load_view(service, job, query)
    survey, selected = revision.survey, revision.get_result(query.image)
    thresholds = {
        "used": selected.options["confidence"],
        "job": results.load_revision(service.store, job).get_result(query.image).options["confidence"],
        "least": selected.min_confidence,
        "model": selected.model.confidence,
    }
    images = [
        {
            "image": result.image_index or 0,
            "file": get_file_name(result),
            "count": result.count,
            "counts": result.counts,
            "estimate": result.estimate,
            "plausible_range": result.plausible_range,
            "warnings": len(result.warnings),
            "mapped": result.ground.placement is not None,
        }
        for result in survey.results
    ]
    return responder.build_json(
        {
            "revision": revision.number,
            "confidence": thresholds,
            "images": images,
            "failures": [{"file": file, "error": reason} for file, reason in survey.failures or ()],
            "warnings": _get_set_warnings(survey),
            "image": selected.image_index or 0,
            "result": selected.to_summary(),
            "gaps": table_to_rows(selected.gaps.columns) if selected.gaps else None,
        }
    )


@router.get("/trees", summary="The trees, a page at a time", response_model=schemas.TreePage, responses=NOT_MODIFIED)
def list_trees(job: FinishedJob, query: Annotated[Page, Query()], responder: Responder, service: Service) -> Response:
    """Trees are ordered by image and id. Repeat the request with `after` set to `next`, until `next` is null."""
    revision = _load_view(service, job, query)
    survey = revision.survey
    box, bbox = (parse_bounds(text) if text else None for text in (query.box, query.bbox))
    filters = pagination.TreeFilter(query.plot, query.species, box, bbox)
    filters.validate_names(survey)
    if query.image is not None:
        survey = replace(survey, results=[revision.get_result(query.image)])
    return responder.build_json(
        pagination.get_tree_page(survey, filters, query.after, query.limit) | {"revision": revision.number}
    )
