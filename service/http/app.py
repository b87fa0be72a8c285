"""The FastAPI application of one HTTP process."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi_offline import FastAPIOffline

from crowncount.errors import Unavailable
from crowncount.service.http import openapi, problems
from crowncount.service.http.admission import AdmissionController
from crowncount.service.http.auth import Authenticator
from crowncount.service.http.connections import HttpConnection
from crowncount.service.http.context import AppContext
from crowncount.service.http.fast_path import DetectFastPath
from crowncount.service.http.parameters import reject_unknown_parameters
from crowncount.service.http.routes import (
    accounts,
    console,
    detect,
    inference_protocol,
    jobs,
    logs,
    session,
    status,
    training,
    tus,
    versions,
    webhooks,
)
from crowncount.service.http.tracking import RequestTracking
from crowncount.service.models.catalog import ModelCatalog
from crowncount.service.models.snapshot import StateCache
from crowncount.service.processes.engine_client import EngineClient
from crowncount.service.processes.topology import Topology
from crowncount.service.store.state import Store
from crowncount.service.telemetry import metrics, tracing
from crowncount.service.telemetry.history import DetectionHistory
from crowncount.service.telemetry.store_metrics import JobCollector

log = logging.getLogger("crowncount.service")
_FINAL_FLUSH_TIMEOUT_S = 3
_ROUTERS = [
    status.router,
    inference_protocol.router,
    *jobs.routers,
    tus.router,
    webhooks.router,
    session.router,
    accounts.router,
    versions.router,
    logs.router,
    *training.routers,
]


def create_app(topology: Topology, is_draining: Callable[[], bool], on_started: Callable[[], None]) -> FastAPI:
    settings, engine, store = topology.settings, EngineClient(topology), Store(topology.settings)
    snapshot, history = StateCache(store.database), DetectionHistory(store.database)
    catalog = ModelCatalog(topology, engine, snapshot, store.files)

    @asynccontextmanager
    async def run_lifespan(_: FastAPI) -> AsyncIterator[None]:
        with suppress(Unavailable):
            await snapshot.refresh_state()
        coroutines = [
            engine.maintain_connections(),
            _run_periodically(snapshot.refresh_state, interval_s=1),
            _run_periodically(catalog.apply_promotion, interval_s=0.25),
            _run_periodically(history.flush_rows, interval_s=1),
            _run_periodically(HttpConnection.close_expired, interval_s=1),
        ]
        background_tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        gc.freeze()  # otherwise each full collection scans every imported library and blocks requests
        on_started()
        yield
        for task in background_tasks:
            task.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(history.flush_rows(), _FINAL_FLUSH_TIMEOUT_S)

    # FastAPIOffline serves Swagger UI's files itself, so that /docs loads nothing from other hosts.
    app: FastAPI = FastAPIOffline(
        title="crowncount",
        version=version("crowncount"),
        summary="Finds, names and counts tree crowns in drone imagery.",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        lifespan=run_lifespan,
        generate_unique_id_function=lambda route: route.name,  # generated clients name their methods after it
        telemetry=tracing.build_telemetry_config(),
    )
    scrape = metrics.create_scraper(
        topology.gpus, lambda: engine.ready and bool(catalog.models) and not is_draining(), JobCollector(store)
    )
    authenticator, admission = Authenticator(settings, snapshot), AdmissionController(topology)
    app.state.context = AppContext(
        settings, store, snapshot, catalog, engine, authenticator, admission, is_draining, scrape
    )
    app.add_middleware(tus.TusHeaders)
    app.add_middleware(DetectFastPath)  # /v1/detect runs only the middleware added after this one
    app.add_middleware(RequestTracking, history=history if settings.history else None)
    problems.install_error_handlers(app)
    openapi.install_openapi(app)
    # Routes are matched in order, so detection comes first. It validates its own parameters, which is cheaper.
    app.include_router(detect.router)
    for router in _ROUTERS:
        app.include_router(router, dependencies=[Depends(reject_unknown_parameters)])
    console.mount_console(app)
    return app


async def _run_periodically(action: Callable[[], Awaitable[object]], interval_s: float) -> None:
    while True:
        try:
            await action()
        except Unavailable:
            pass  # the outage was logged where it was raised
        except Exception:
            log.exception("A periodic task failed and will be retried.")
        await asyncio.sleep(interval_s)
