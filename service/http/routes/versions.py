"""Model versions: uploading, promoting, rolling back and deleting."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import PurePath
from typing import Annotated, Literal

import onnx
from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from crowncount.conversion import ensure_onnx
from crowncount.engines.graph import canonical
from crowncount.engines.model import Model
from crowncount.errors import BadModel, Conflict, Unavailable
from crowncount.service.http.context import AppContext
from crowncount.service.http.routes.access import (
    BINARY_SCHEMA,
    Admin,
    ResponseModel,
    Service,
    build_attachment_header,
    create_store_router,
)
from crowncount.service.http.spooling import spool_file
from crowncount.service.models import versions
from crowncount.service.models.storage import get_onnx_key
from crowncount.service.queries import Id
from crowncount.service.store.spooled_file import SpooledFile
from crowncount.service.store.tables import Version
from crowncount.service.telemetry.audit import Actor

router = create_store_router("/v1/versions", "Model management")
SINGLE_FILE_REQUEST = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {
                "schema": {"type": "object", "required": ["file"], "properties": {"file": BINARY_SCHEMA}}
            },
            "application/octet-stream": {"schema": BINARY_SCHEMA},
        },
    }
}
_MAX_MODEL_BYTES = 1 << 30
_MAX_BUILD_TIMEOUT_S = 50  # below the 60 s timeout of common proxies
_ENGINE_SUFFIXES = ".engine", ".plan", ".trt"


class ModelVersion(ResponseModel):
    id: str | None
    """None for a model that is not stored: the bundled one, or one from the command line."""
    reference: str
    """The value to pass as `model`."""
    source: Literal["upload", "run", "bundled", "command line"]
    model: Model
    promoted: bool = False
    has_weights: bool = False
    """Whether a run can start from it."""
    created_at: datetime | None = None


class ModelVersions(ResponseModel):
    versions: list[ModelVersion]
    default: str
    """The default model. Every replica switches to it within seconds."""
    pinned: bool
    """Whether `--model` overrides the promoted version on this replica."""
    rolls_back_to: str | None
    earlier: list[str]
    """The target of each successive rollback, starting with `rolls_back_to`."""


def _describe_version(version: Version, promoted: bool = False) -> ModelVersion:
    model = versions.load_version_model(version)
    return ModelVersion(
        id=version.id,
        reference=model.reference,
        source="run" if version.run_id else "upload",
        model=model,
        promoted=promoted,
        has_weights=version.has_weights,
        created_at=version.created_at,
    )


def _load_versions(service: AppContext) -> list[Version]:
    with service.store.database.open_session() as session:
        return versions.list_versions(session)


def _load_model(service: AppContext, version_id: str) -> Model:
    with service.store.database.open_session() as session:
        return versions.load_version_model(versions.get_version(session, version_id))


@router.get("", summary="List every version, the newest first")
def list_versions(_: Admin, service: Service) -> ModelVersions:
    stored, pinned = _load_versions(service), service.catalog.pinned
    promotions = versions.sort_promoted(stored)
    startup_versions = [
        ModelVersion(id=None, reference=model.reference, source="command line" if pinned else "bundled", model=model)
        for model in service.catalog.startup_models
    ]
    references = [
        *(versions.load_version_model(version).reference for version in promotions),
        startup_versions[0].reference,
    ]
    return ModelVersions(
        versions=[_describe_version(version, version in promotions[:1]) for version in stored] + startup_versions,
        default=references[-1 if pinned else 0],
        pinned=pinned,
        rolls_back_to=references[1] if promotions else None,
        earlier=references[1:],
    )


@router.post("", summary="Upload a model as a new version", status_code=201, openapi_extra=SINGLE_FILE_REQUEST)
async def upload_version(
    actor: Admin,
    service: Service,
    request: Request,
    name: Annotated[versions.ModelName | None, Query(description="Default: the model's own, or its file's.")] = None,
    gsd_m: Annotated[float | None, Query(ge=1e-4, le=100, description="The resolution it was trained at.")] = None,
    confidence: Annotated[float | None, Query(gt=0, le=1, description="Its default score threshold.")] = None,
) -> ModelVersion:
    """The body is an ONNX file, or a .pt file if the `train` extra is installed.

    A model that fails its self-check is rejected. The new version is not the default until it is promoted.
    """
    metadata = {key: str(value) for key, value in {"gsd_m": gsd_m, "confidence": confidence}.items() if value}
    async with spool_file(request, _MAX_MODEL_BYTES) as upload:
        model, has_weights = await run_in_threadpool(_import_model, service, upload, name, metadata)
    try:
        with suppress(Unavailable):  # a GPU build takes minutes; promotion waits for the self-check instead
            await _check_model(service, actor, model, service.settings.deadline_s)
    except BadModel:
        await run_in_threadpool(versions.delete_unused_files, service.store, model)
        raise
    return await run_in_threadpool(_register_version, service, actor, model, has_weights)


def _import_model(
    service: AppContext, upload: SpooledFile, name: str | None, metadata: dict[str, str]
) -> tuple[Model, bool]:
    """Store the uploaded files. Return the model under its new name, and whether PyTorch weights were uploaded."""
    file_name = PurePath(upload.name or "model")
    with upload.path.open("rb") as stream:
        weights = stream.read(4) == b"PK\3\4"  # PyTorch saves a zip
    suffix = ".pt" if weights else ".onnx"
    if file_name.suffix.lower() in _ENGINE_SUFFIXES:
        suffix = file_name.suffix  # so that the error message identifies the file as an engine
    file = upload.path.rename(upload.path.with_name(_sanitize_model_name(file_name.stem) + suffix))
    model = Model.load(ensure_onnx(file, file.parent))
    canonical.canonicalize_model(model)  # rejects graphs that would make a runtime open other files
    if metadata:
        model = _override_metadata(model, metadata)
    name = name or _sanitize_model_name(model.name)
    service.catalog.check_name_available(name)
    versions.store_files(service.store.files, model, file if weights else None)
    return replace(model, name=name), weights


def _override_metadata(model: Model, metadata: dict[str, str]) -> Model:
    """Write `metadata` into the uploaded ONNX file, so that a download counts as the stored version does."""
    graph = model.read_graph()
    onnx.helper.set_model_props(graph, {entry.key: entry.value for entry in graph.metadata_props} | metadata)
    model.path.write_bytes(graph.SerializeToString())
    return Model.load(model.path)


def _register_version(service: AppContext, actor: Actor, model: Model, has_weights: bool) -> ModelVersion:
    with service.store.database.open_exclusive_session() as session:
        response = _describe_version(versions.add_version(session, model, model.name, has_weights))
        actor.record_action(session, "model.upload", response.reference, f"SHA-256 {model.sha256}")
    return response


def _sanitize_model_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text)[:50].strip(".-") or "model"


@router.post("/rollback", summary="Return to the model that was served before the last promotion")
async def roll_back_version(
    actor: Admin,
    service: Service,
    to: Annotated[str | None, Query(max_length=200, description="Refuse unless it returns to this version.")] = None,
) -> ModelVersions:
    if not (promotions := versions.sort_promoted(await run_in_threadpool(_load_versions, service))):
        raise Conflict("No model is promoted, so there is nothing to roll back.")
    earlier = versions.load_version_model(promotions[1]) if len(promotions) > 1 else service.catalog.startup_models[0]
    if to not in (None, earlier.reference):
        raise Conflict(f"Nothing was rolled back: the version to return to is now {earlier.reference}, not {to}.")
    if len(promotions) > 1:
        await _check_model(service, actor, earlier, _get_build_timeout(service))
    await run_in_threadpool(versions.roll_back_promotion, service.store, actor, promotions)
    return await _apply_promotion(service, actor)


@router.post("/{id}/promote", summary="Make a version the default, on every replica")
async def promote_version(id: Id, actor: Admin, service: Service) -> ModelVersions:
    """The version must pass its self-check. While its engine is being built, the response is 503 with no change."""
    await _check_model(service, actor, await run_in_threadpool(_load_model, service, id), _get_build_timeout(service))
    await run_in_threadpool(versions.promote_version, service.store, actor, id)
    return await _apply_promotion(service, actor)


def _get_build_timeout(service: AppContext) -> float:
    """Return how long a promotion or rollback waits for an engine to be built."""
    return min(5 * service.settings.deadline_s, _MAX_BUILD_TIMEOUT_S)


async def _check_model(service: AppContext, actor: Actor, model: Model, timeout_s: float) -> None:
    """Wait for a model's self-check, and log a failure."""

    def record_failure(error: BadModel) -> None:
        with service.store.database.open_session() as session:
            actor.record_action(session, "model.refused", model.reference, str(error))

    try:
        await service.catalog.wait_for_self_check(model, timeout_s)
    except BadModel as error:
        await run_in_threadpool(record_failure, error)
        raise


async def _apply_promotion(service: AppContext, actor: Actor) -> ModelVersions:
    await service.snapshot.refresh_state()
    await service.catalog.apply_promotion(_get_build_timeout(service))
    return await run_in_threadpool(list_versions, actor, service)


@router.get(
    "/{id}/file",
    summary="Download a version's ONNX file",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
def download_version(id: Id, _: Admin, service: Service) -> Response:
    model = _load_model(service, id)
    headers = build_attachment_header(f"{model.name}-{model.version}.onnx")
    return Response(service.store.files.read_bytes(get_onnx_key(model)), 200, headers, "application/octet-stream")


@router.delete("/{id}", summary="Delete a version", status_code=204)
def delete_version(id: Id, actor: Admin, service: Service) -> None:
    """The results of jobs that used it are kept."""
    versions.delete_version(service.store, actor, id)
