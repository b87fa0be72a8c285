"""Routes for a finished job's pictures, and for the layers drawn over them."""

import asyncio
import math
from typing import Annotated, Any

import numpy as np
import shapely
from fastapi import Query, Response
from fastapi.concurrency import run_in_threadpool

from crowncount.errors import BadInput, NotFound
from crowncount.service.http.routes.access import Service, create_store_router
from crowncount.service.http.routes.jobs import schemas
from crowncount.service.http.routes.jobs.responses import (
    NOT_MODIFIED,
    FinishedJob,
    PixelBounds,
    Responder,
    parse_bounds,
)
from crowncount.service.tasks.jobs import results
from crowncount.service.tasks.jobs.images import MAX_PICTURE_PX, JobImages
from crowncount.service.tasks.jobs.spec import JobSpec, get_picture_key
from crowncount.survey.export.picture import get_label_colour
from crowncount.survey.inventory.result import Result

_DECODE_SEMAPHORE = asyncio.Semaphore(2)  # cropping a photo decodes all of it
router = create_store_router("/v1/jobs/{id}/images/{image}", "Jobs")
# Without Vary, the browser's cache would serve these to its next user.
_CACHE_HEADERS = {"Cache-Control": "private, max-age=3600", "Vary": "Cookie, Authorization"}


def list_species_colours(result: Result) -> list[dict[str, str]]:
    return [
        {"name": name, "colour": f"#{bytes(get_label_colour(index)).hex()}"}
        for index, name in enumerate(result.classes)
    ]


@router.get(
    "/layers",
    summary="What to draw over an image, including low-confidence trees",
    response_model=schemas.Layers,
    responses=NOT_MODIFIED,
)
def read_layers(
    job: FinishedJob, image: int, responder: Responder, service: Service, corrected: bool = True
) -> Response:
    """At any threshold, the result lists the trees whose `confidences` reach it or are null."""
    revision = results.load_revision(service.store, job)
    result = results.apply_view(revision, revision.get_result(image).min_confidence, corrected).get_result(image)
    confidences = result.confidences.astype(np.float32)
    if result.review.edits or result.review.patches:
        confidences[np.isin(result.ids, result.with_confidence(1).ids)] = np.nan
    return responder.build_json(
        {
            "revision": revision.number,
            "width": result.width,
            "height": result.height,
            "details": result.pictures,
            "ids": result.ids,
            "boxes": result.boxes.round(1).ravel(),
            "confidences": confidences,
            "labels": result.labels,
            "crowns_m": None if result.crowns_m is None else result.crowns_m.round(1),
            "heights_m": None if result.heights_m is None else result.heights_m.round(1),
            "weaknesses": _list_weaknesses(result, results.apply_view(revision, None, corrected).get_result(image)),
            "species": list_species_colours(result),
            "plots": _build_plot_outlines(result),
        }
    )


def _list_weaknesses(result: Result, counted: Result) -> list[str | None] | None:
    """Return the weakness in `counted` of each tree of `result`, which also lists the trees below the threshold."""
    if not counted.vigour:
        return None
    weaknesses = np.full(result.count, None)
    weaknesses[np.isin(result.ids, counted.ids)] = counted.vigour.get_weaknesses()
    return weaknesses.tolist()


def _build_plot_outlines(result: Result) -> list[dict[str, Any]]:
    if (plot_map := result.plot_map) is None:
        return []
    outlines = []
    for index in np.flatnonzero(plot_map.imaged_ha).tolist():
        outline = plot_map.outlines[index]
        in_view = outline.intersection(shapely.box(0, 0, result.width, result.height))
        largest = max(shapely.get_parts(in_view), key=shapely.area)
        radius = shapely.maximum_inscribed_circle(largest, math.sqrt(largest.area) / 50)
        rings = shapely.get_rings(shapely.get_parts(outline))
        outlines.append(
            {
                "name": plot_map.plots.names[index],
                "rings": [shapely.get_coordinates(ring).round(1).tolist() for ring in rings],
                "label": np.round(radius.coords[0], 1).tolist(),
                "label_radius": round(radius.length, 1),
            }
        )
    return outlines


@router.get(
    "/picture",
    summary="An image's overview, one of its detailed pictures, or any part of it",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": {}}}},
)
async def read_picture(
    job: FinishedJob,
    image: int,
    service: Service,
    detail: Annotated[int | None, Query(description="The number of one of the layers' `details`.")] = None,
    box: Annotated[
        PixelBounds | None,
        Query(description=f"Left, top, right and bottom, in pixels. At full detail, up to {MAX_PICTURE_PX} a side."),
    ] = None,
) -> Response:
    result = (await run_in_threadpool(results.load_revision, service.store, job)).get_result(image)
    images = JobImages(service.store, job.id, JobSpec(**job.spec))
    if box is not None:
        if detail is not None:
            raise BadInput("Pass `box` or `detail`, not both.")
        left, top, right, bottom = parse_bounds(box)
        whole_pixels = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
        async with _DECODE_SEMAPHORE:
            content = await run_in_threadpool(images.crop_jpeg, image, whole_pixels)
    elif detail is None:
        async with _DECODE_SEMAPHORE:
            content = await run_in_threadpool(images.read_overview_jpeg, image)
    elif any(index == detail for index, *_ in result.pictures):
        content = await run_in_threadpool(service.store.files.read_bytes, get_picture_key(job.id, image, detail))
    else:
        raise NotFound(f"The image has no detailed picture {detail}.")
    return Response(content, 200, _CACHE_HEADERS, "image/jpeg")
