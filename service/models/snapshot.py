"""Each HTTP process's cache of the model versions and the credentials, so that detection needs no query."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sqlalchemy import select

from crowncount.engines.model import Model
from crowncount.errors import Unavailable
from crowncount.service.models import versions
from crowncount.service.store.database import Database
from crowncount.service.store.tables import Credential, RevisionRow
from crowncount.service.telemetry.audit import Actor

_TIMEOUT_S = 4


class CachedCredential(NamedTuple):
    actor: Actor
    expires_at: float  # on time.time()
    scopes: list[str] | None = None  # None allows everything that the user may do


class CachedState(NamedTuple):
    revision: int
    keys: dict[str, CachedCredential]  # by digest
    sessions: dict[str, CachedCredential]
    versions: dict[str, Model]  # by NAME@VERSION
    promoted: list[Model]
    bundled_aliases: dict[str, str]  # see `RevisionRow`


class StateCache:
    def __init__(self, database: Database) -> None:
        self.state: CachedState | None = None
        self.read_at = -math.inf  # the start of the last successful read, on time.monotonic()
        self._database = database
        self._thread = ThreadPoolExecutor(1, "crowncount_snapshot")  # dedicated, because a query can hang
        self._reading: asyncio.Future[None] | None = None

    async def refresh_state(self) -> CachedState:
        """Read every change that was committed before this call. Concurrent callers share one query."""
        request_time = time.monotonic()
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                while self.state is None or self.read_at < request_time:
                    if self._reading is None or self._reading.done():
                        self._reading = asyncio.wrap_future(self._thread.submit(self._load_state))
                    await asyncio.shield(self._reading)
        except TimeoutError:
            raise Unavailable("The database does not respond.", 5) from None
        return self.state

    def _load_state(self) -> None:
        start_time = time.monotonic()
        with self._database.open_session() as session:
            revision = session.scalars(select(RevisionRow.number)).one()
            if self.state is None or self.state.revision != revision:
                by_kind: dict[str, dict[str, CachedCredential]] = {"key": {}, "session": {}, "setup": {}}
                for credential in session.scalars(select(Credential)):
                    if not credential.user.disabled:
                        by_kind[credential.kind][credential.digest] = _cache_credential(credential)
                stored = versions.list_versions(session)
                self.state = CachedState(
                    revision,
                    by_kind["key"],
                    by_kind["session"],
                    {model.reference: model for model in map(versions.load_version_model, stored)},
                    list(map(versions.load_version_model, versions.sort_promoted(stored))),
                    session.scalar(select(RevisionRow.bundled_aliases)) or {},
                )
        self.read_at = start_time


def _cache_credential(credential: Credential) -> CachedCredential:
    user, session_id = credential.user, credential.id if credential.kind == "session" else None
    expires_at = credential.expires_at.timestamp() if credential.expires_at else math.inf
    actor = Actor(user.id, user.name, user.role == "admin", session=session_id)
    return CachedCredential(actor, expires_at, credential.scopes)
