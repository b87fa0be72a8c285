"""The model list, the probes and the metrics."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from crowncount.errors import Unavailable
from crowncount.service.http.context import get_context
from crowncount.service.http.problems import describe_problems
from crowncount.service.http.schemas import ServedModel, ServedModels, Status

router = APIRouter()
_REFRESH_TIMEOUT_S = 1  # during a database outage, the cached list is returned


@router.get(
    "/v1/models",
    tags=["Detection"],
    summary="List every model version that a request can name",
    responses=describe_problems({401: "A key is needed.", 503: "The default model is being loaded."}),
    openapi_extra={"security": [{"key": []}]},
)
async def list_models(request: Request) -> ServedModels:
    context = get_context(request)
    await context.authenticator.authorize_detection(request)
    with suppress(Unavailable):  # another process may have promoted a model since this one last polled
        await context.snapshot.refresh_state()
        await context.catalog.apply_promotion(context.settings.deadline_s)
    await context.catalog.get_ready_model(None)  # raises until the default is known
    with suppress(Unavailable, TimeoutError):  # another process may have just stored a version
        await asyncio.wait_for(context.snapshot.refresh_state(), _REFRESH_TIMEOUT_S)
    return ServedModels(
        models=[
            ServedModel(
                name=model.name,
                version=model.version,
                sha256=model.sha256,
                backend=context.engine.backend,  # type: ignore[arg-type]
                precision=await context.engine.get_precision(model) if model in context.catalog.models else None,
                reference=model.reference,
                default=index == 0,
                classes=list(model.classes),
                input_width=model.width,
                input_height=model.height,
                gsd_m=model.gsd_m,
                confidence=model.confidence,
                iou=model.iou,
            )
            for index, model in enumerate(context.catalog.list_models())
        ]
    )


@router.get(
    "/healthz",
    tags=["Operations"],
    name="liveness",
    summary="Liveness",
    responses=describe_problems({503: "Every engine is lost."}),
)
async def check_liveness(request: Request) -> Status:
    """Succeeds from startup, including while an engine is being built."""
    if get_context(request).engine.disconnected:
        raise Unavailable("The engine stopped, and is being restarted.", 5)
    return Status()


@router.get(
    "/readyz",
    tags=["Operations"],
    name="readiness",
    summary="Readiness",
    responses=describe_problems({503: "Not ready."}),
)
async def check_readiness(request: Request) -> Status:
    """Succeeds once an engine is built, checked and warmed up, and fails again when shutdown begins."""
    context = get_context(request)
    if context.is_draining():
        raise Unavailable("The service is shutting down.")
    if not context.engine.ready:
        raise Unavailable("No engine is ready.", 5)
    await context.catalog.get_ready_model(None)
    return Status()


@router.get(
    "/metrics",
    tags=["Operations"],
    summary="Prometheus metrics, summed over all processes",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}},
)
async def read_metrics(request: Request) -> Response:
    return Response(await asyncio.to_thread(get_context(request).scrape_metrics), media_type=CONTENT_TYPE_LATEST)
