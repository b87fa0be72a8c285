"""The models that an HTTP process serves, and the switch to a newly promoted default."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path

from fastapi.concurrency import run_in_threadpool

from crowncount.engines.model import Model
from crowncount.errors import BadModel, CrowncountError, NotFound, Unavailable
from crowncount.service.models.self_check import run_self_check
from crowncount.service.models.snapshot import StateCache
from crowncount.service.models.storage import fetch_model
from crowncount.service.processes.engine_client import EngineClient
from crowncount.service.processes.topology import Topology
from crowncount.service.store.storage import Storage

log = logging.getLogger("crowncount.service")
_RETRY_FAILED_S = 60


class ModelCatalog:
    def __init__(self, topology: Topology, engine: EngineClient, snapshot: StateCache, files: Storage) -> None:
        self._configured_models, self.pinned = topology.models, topology.pinned
        # The first is the default; empty until it is loaded.
        self.models = list(self._configured_models) if self.pinned else []
        self.fallback_warning: str | None = None  # set when the promoted model failed to load
        self._engine, self._snapshot, self._files = engine, snapshot, files
        self._deadline_s = topology.settings.deadline_s
        self._checks: dict[str, asyncio.Task[Path]] = {}

    @property
    def startup_models(self) -> tuple[Model, ...]:
        """The models from the command line, or else the bundled one."""
        first, state = self._configured_models[0], self._snapshot.state
        if not self.pinned and state and (alias := state.bundled_aliases.get(first.reference)):
            return (replace(first, version=alias),)
        return self._configured_models

    async def get_ready_model(self, name: str | None) -> Model:
        """Resolve `name`, and return the model once it has passed its self-check on the engines."""
        model = await self.resolve_model(name)
        if model.path.name:
            return model
        try:
            return await self.wait_for_self_check(model, self._deadline_s)
        except BadModel, Unavailable:
            raise
        except CrowncountError:
            await self._snapshot.refresh_state()
            await self.resolve_model(name)  # raises NotFound if the version was just deleted
            raise

    async def resolve_model(self, name: str | None) -> Model:
        """Return the served model or stored version for `name`. A stored version has no `path` until checked."""
        if not self.models:
            raise Unavailable("The default model is being loaded.", 5)
        for model in self.models:
            if name in (None, model.name):
                return model
        for model in (*self.models, *self.startup_models):
            if name == model.reference:
                return model
        state = self._snapshot.state
        for promoted in state.promoted if state else ():  # names that were promoted earlier keep resolving
            if name == promoted.name:
                return promoted
        if name and "@" in name and not (state and name in state.versions):
            state = await self._snapshot.refresh_state()  # another process may have just stored it
        if name and state and name in state.versions:
            return state.versions[name]
        raise NotFound(f"There is no model '{name}'. Served: {', '.join(model.name for model in self.models)}.")

    def list_models(self) -> list[Model]:
        """Return every model that a NAME@VERSION resolves to: the default, the other served ones, then stored ones."""
        stored = self._snapshot.state.versions.values() if self._snapshot.state else ()
        models: dict[str, Model] = {}
        for model in (*self.models, *self.startup_models, *stored):
            models.setdefault(model.reference, model)
        return list(models.values())

    def check_name_available(self, name: str) -> None:
        """Raise BadModel if a `--model` file has this name, because it would shadow the new version."""
        if self.pinned and name in [model.name for model in self.startup_models]:
            raise BadModel(f"A model from the command line is named '{name}'. Give this one another `name`.")

    async def wait_for_self_check(self, model: Model, timeout_s: float | None) -> Model:
        """Return `model` once it has passed its self-check. The check continues after `timeout_s` expires."""
        if model.sha256 not in self._checks or _is_file_missing(self._checks[model.sha256]):
            self._checks[model.sha256] = asyncio.create_task(self._run_check(model))
        try:
            return replace(model, path=await asyncio.wait_for(asyncio.shield(self._checks[model.sha256]), timeout_s))
        except TimeoutError:
            detail = f"The engine for {model.reference} is still being built, which takes minutes on a GPU. Try again."
            raise Unavailable(detail, 30) from None

    async def apply_promotion(self, timeout_s: float | None = None) -> None:
        """Make the promoted model the default. The previous default is served until the self-check passes."""
        if (state := self._snapshot.state) is None or self.pinned:
            return
        promoted, fallback_warning = await self._find_working_model(state.promoted, timeout_s)
        if self._snapshot.state and self._snapshot.state.promoted != state.promoted:
            return  # the promotion changed during the self-check, and the next call applies it
        models = list(self.startup_models)
        if promoted:
            models = [promoted, *(model for model in models if model.name != promoted.name)]
        if self.models and models[0] != self.models[0]:
            log.info("Now serving %s.", models[0].reference)
        self.models, self.fallback_warning = models, fallback_warning

    async def _find_working_model(
        self, promoted_models: list[Model], timeout_s: float | None
    ) -> tuple[Model | None, str | None]:
        """Return the first model that passes its self-check, and a warning if it is not the latest promoted."""
        fallback_warning = None
        for model in promoted_models:
            try:
                return await self.wait_for_self_check(model, timeout_s), fallback_warning
            except Unavailable:
                raise
            except CrowncountError:
                fallback_warning = (
                    f"The promoted model, {promoted_models[0].reference}, cannot run here, so an earlier one is in use."
                )
        return None, fallback_warning

    async def _run_check(self, stored: Model) -> Path:
        try:
            model = await run_in_threadpool(fetch_model, self._files, stored)
            await run_self_check(self._engine, model)
        except Unavailable:
            del self._checks[stored.sha256]
            raise
        except Exception as error:
            log.error("%s", error, exc_info=not isinstance(error, CrowncountError))
            asyncio.get_running_loop().call_later(_RETRY_FAILED_S, self._checks.pop, stored.sha256)
            if isinstance(error, CrowncountError):
                raise
            raise CrowncountError(f"{stored.reference} cannot be loaded. The service's log says why.") from error
        return model.path


def _is_file_missing(check: asyncio.Task[Path]) -> bool:
    """Return whether a model passed its self-check but its local file was since deleted with its version."""
    return check.done() and not check.exception() and not check.result().exists()
