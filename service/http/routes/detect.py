"""POST /v1/detect."""

import asyncio
import json
import time
from functools import lru_cache
from typing import Any

from fastapi import APIRouter, Request, Response

from crowncount.errors import BadInput, TooLarge, TooLargeForMemory
from crowncount.service.errors import BodyTooLarge
from crowncount.service.http.admission import RequestLease
from crowncount.service.http.bodies import read_fields
from crowncount.service.http.context import get_context
from crowncount.service.http.disconnects import CancelOnDisconnect
from crowncount.service.http.parameters import FormFields, describe_query, parse_query
from crowncount.service.http.problems import describe_problems
from crowncount.service.http.schemas import Detection
from crowncount.service.queries import DetectQuery
from crowncount.service.telemetry import metrics
from crowncount.service.telemetry.tracing import StageTimer
from crowncount.survey import pipeline
from crowncount.survey.export import formats
from crowncount.survey.geo.plots import Plots
from crowncount.survey.imagery.height_model import CanopyHeightModel
from crowncount.survey.inventory.result import Result
from crowncount.survey.options import Options
from crowncount.survey.pipeline import DetectionRequest, run_in_thread_if

PATH = "/v1/detect"
router = APIRouter(tags=["Detection"])
_RECEIVE, _SURVEY, _RENDER = map(StageTimer, ("receive", "survey", "render"))
INLINE_MAX_TREES = 500  # a result with more trees is rendered in a thread
_PHOTO_TYPES = {"image/jpeg", "image/png", "image/webp", "image/bmp"}
_BINARY = {"type": "string", "format": "binary"}

# Declared explicitly, because FastAPI's request parsing would cost more than the rest of a tile's handling.
IMAGE_REQUEST: dict[str, Any] = {
    "security": [{"key": []}],
    "parameters": describe_query(DetectQuery),
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {
                "schema": {
                    "type": "object",
                    "required": ["file"],
                    "properties": {
                        "file": _BINARY | {"description": "A JPEG, PNG, WebP, BMP or (Geo)TIFF."},
                        "plots": _BINARY | {"description": "Polygons: GeoJSON, GeoPackage or a zipped Shapefile."},
                        "heights": _BINARY | {"description": "A canopy height model, as a GeoTIFF."},
                    },
                }
            },
            "application/octet-stream": {"schema": _BINARY},
        },
    },
}
IMAGE_PROBLEMS = describe_problems(
    {
        400: "The image or the form is empty, cut short or damaged.",
        401: "A key is needed.",
        403: "The key lacks the scope `detect`.",
        404: "There is no such model.",
        408: "The upload stalled.",
        413: "The body or the image is over a limit.",
        415: "The file is not in a supported format.",
        422: "An option or the plots cannot be used, or the format needs coordinates that the image lacks.",
        503: "The service is starting or overloaded. Retry-After says when to try again.",
    }
)
RESULT_CONTENT: dict[str, Any] = {
    output_format.media_type.partition(";")[0]: {} for name, output_format in formats.FORMATS.items() if name != "json"
}


@router.post(
    PATH,
    summary="Find, name and count the trees in an image",
    response_model=Detection,
    responses={200: {"description": "The trees, in the requested format.", "content": RESULT_CONTENT}} | IMAGE_PROBLEMS,
    openapi_extra=IMAGE_REQUEST,
)
async def detect_trees(request: Request) -> Response:
    """Send the image as the raw body, or as the multipart field `file`. Each option can also be a form field.

    An image larger than the model's input is resampled to the model's ground resolution, tiled and merged.
    """
    request.scope["detection"] = True
    context = get_context(request)
    await context.authenticator.authorize_detection(request)
    start_time, settings = time.perf_counter(), context.settings
    query, options = parse_detect_query(request.scope["query_string"])
    try:
        with RequestLease(context.admission) as lease:
            fields = await read_fields(request, lease, context.admission.max_body_bytes, settings.upload_timeout_s)
            _RECEIVE.record_duration(time.perf_counter() - start_time)
            if "file" not in fields:
                message = f"The form has no field named 'file'. It has: {', '.join(fields) or 'none'}."
                raise BadInput(message, parameter="file")
            # A browser sends a file input that was left blank as an empty field.
            image, plots_file, heights_file = fields.pop("file"), fields.pop("plots", None), fields.pop("heights", None)
            if fields:
                query, options = parse_detect_query(request.scope["query_string"], fields.items())
            with CancelOnDisconnect(request):
                await lease.acquire_slot(image, plots_file, heights_file)
                plots = await asyncio.to_thread(Plots.read, plots_file) if plots_file else None
                heights = None
                if heights_file:
                    heights = await asyncio.to_thread(CanopyHeightModel, heights_file, options.heights_unit)
                model = await context.catalog.get_ready_model(query.model)
                deadline = time.monotonic() + settings.deadline_s
                detection = DetectionRequest(image, model, options, plots, (query.format,), deadline, heights=heights)
                return await render_response(await run_detection(request, detection), query.format)
    except TooLargeForMemory as error:
        raise TooLarge(f"{error} POST /v1/jobs accepts a raster of this size.") from error
    except BodyTooLarge as error:
        if error.size > settings.max_upload_bytes or request.headers.get("content-type") in _PHOTO_TYPES:
            raise  # a job would reject it too
        raise TooLarge(f"{error} If it is a TIFF or a JPEG 2000, send it to POST /v1/jobs.") from error


def parse_detect_query(query_string: bytes, form_fields: FormFields = ()) -> tuple[DetectQuery, Options]:
    """Parse the options through a cache, because most clients repeat the same ones."""
    return _parse_cached(query_string, tuple((name, value[:200]) for name, value in form_fields))


@lru_cache(maxsize=256)
def _parse_cached(query_string: bytes, form_fields: FormFields) -> tuple[DetectQuery, Options]:
    query = parse_query(DetectQuery, query_string, form_fields)
    return query, query.to_options()


async def run_detection(request: Request, detection: DetectionRequest) -> Result:
    """Run the pipeline, and record the model and the tree counts for the logs and the metrics."""
    context, start_time = get_context(request), time.perf_counter()
    request.scope["model"] = detection.model.reference
    result = await pipeline.detect_trees(detection, context.engine, context.settings)
    _SURVEY.record_duration(time.perf_counter() - start_time)
    if (warning := context.catalog.fallback_warning) and detection.model == context.catalog.models[0]:
        result = result.with_warning(warning)
    request.scope["trees"] = result.count
    for species, count in result.counts.items():
        if count:
            metrics.get_tree_counter(result.model.name, species).inc(count)
    return result


async def render_response(result: Result, format: str) -> Response:
    start_time = time.perf_counter()
    is_slow = format not in ("json", "csv") or result.count > INLINE_MAX_TREES
    content = await run_in_thread_if(is_slow, formats.render_survey, result, format)
    _RENDER.record_duration(time.perf_counter() - start_time)
    headers = build_warnings_header(result.warnings) if format != "json" else {}
    if format == "html":  # a download, so that it cannot run in the console's origin
        headers["Content-Disposition"] = 'attachment; filename="report.html"'
    return Response(content, headers=headers, media_type=formats.FORMATS[format].media_type)


def build_warnings_header(warnings: list[str]) -> dict[str, str]:
    """Return a header with the warnings, for formats that cannot contain them."""
    return {"X-Crowncount-Warnings": json.dumps(warnings)} if warnings else {}
