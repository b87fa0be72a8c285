"""The objects that the routes of one HTTP process share."""

from collections.abc import Callable
from dataclasses import dataclass

from fastapi import Request

from crowncount.service.http.admission import AdmissionController
from crowncount.service.http.auth import Authenticator
from crowncount.service.models.catalog import ModelCatalog
from crowncount.service.models.snapshot import StateCache
from crowncount.service.processes.engine_client import EngineClient
from crowncount.service.settings import Settings
from crowncount.service.store.state import Store


@dataclass(frozen=True)
class AppContext:
    settings: Settings
    store: Store
    snapshot: StateCache
    catalog: ModelCatalog
    engine: EngineClient
    authenticator: Authenticator
    admission: AdmissionController
    is_draining: Callable[[], bool]
    scrape_metrics: Callable[[], bytes]


def get_context(request: Request) -> AppContext:
    context: AppContext = request.app.state.context
    return context
