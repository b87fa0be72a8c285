"""The Open Inference Protocol v2 over HTTP, for KServe and Triton clients."""

import asyncio
import time
from importlib.metadata import version as installed_version
from typing import Any

from fastapi import APIRouter, Request, Response

from crowncount.engines.model import Model
from crowncount.errors import BadInput, UnsupportedFormat
from crowncount.service.http import tensors
from crowncount.service.http.admission import RequestLease
from crowncount.service.http.bodies import read_fields
from crowncount.service.http.context import get_context
from crowncount.service.http.disconnects import CancelOnDisconnect
from crowncount.service.http.parameters import describe_query
from crowncount.service.http.problems import describe_protocol_errors
from crowncount.service.http.routes import status
from crowncount.service.http.routes.detect import IMAGE_PROBLEMS, INLINE_MAX_TREES, parse_detect_query, run_detection
from crowncount.service.queries import DetectQuery
from crowncount.service.telemetry.tracing import StageTimer
from crowncount.survey.geo.plots import Plots
from crowncount.survey.pipeline import DetectionRequest, run_in_thread_if

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
_RECEIVE, _RENDER = StageTimer("receive"), StageTimer("render")
_INLINE_MAX_BYTES = 1 << 20  # a larger request is decoded in a thread
_KEY_SECURITY: dict[str, Any] = {"security": [{"key": []}]}
_NOT_READY = {503: "Not ready."}
_NO_MODEL = {
    401: "A key is needed.",
    403: "The key lacks the scope `detect`.",
    404: "There is no such model or version.",
} | _NOT_READY
_INFER_REQUEST = {
    "parameters": describe_query(DetectQuery, exclude=("model", "format")),
    "requestBody": {"required": True, "content": {"application/json": {"schema": tensors.build_request_schema()}}},
}
_INFER_RESPONSES = {
    200: {"description": "The output tensors.", "content": {"application/octet-stream": {}}}
} | describe_protocol_errors({int(code): problem["description"] for code, problem in IMAGE_PROBLEMS.items()})


def _add_model_routes(
    operation_id: str, method: str, suffix: str, summary: str, extra: dict[str, Any], **options: Any
) -> Any:
    """Return a decorator that registers an endpoint under a model's path, with and without a version."""

    def register_endpoint(endpoint: Any) -> Any:
        for path in ("/models/{name}", "/models/{name}/versions/{version}"):
            parameters = [
                {"name": part, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
                for part in ("name", "version")
                if part in path
            ]
            described = _KEY_SECURITY | extra | {"parameters": parameters + extra.get("parameters", [])}
            name = operation_id + ("_of_version" if "version" in path else "")
            router.add_api_route(
                path + suffix,
                endpoint,
                methods=[method],
                name=name,
                summary=summary,
                openapi_extra=described,
                **options,
            )
        return endpoint

    return register_endpoint


async def _resolve_path_model(request: Request) -> Model:
    context = get_context(request)
    await context.authenticator.authorize_detection(request)
    name, version = request.path_params["name"], request.path_params.get("version")
    return await context.catalog.get_ready_model(f"{name}@{version}" if version else name)


@router.get("", name="server_metadata", summary="Server metadata")
async def get_server_metadata() -> dict[str, Any]:
    return {"name": "crowncount", "version": installed_version("crowncount"), "extensions": ["binary_tensor_data"]}


@router.get(
    "/health/live",
    name="server_live",
    summary="Server liveness",
    responses=describe_protocol_errors({503: "Every engine is lost."}),
)
async def check_server_live(request: Request) -> dict[str, bool]:
    await status.check_liveness(request)
    return {"live": True}


@router.get(
    "/health/ready", name="server_ready", summary="Server readiness", responses=describe_protocol_errors(_NOT_READY)
)
async def check_server_ready(request: Request) -> dict[str, bool]:
    await status.check_readiness(request)
    return {"ready": True}


@_add_model_routes("model_ready", "GET", "/ready", "Model readiness", {}, responses=describe_protocol_errors(_NO_MODEL))
async def check_model_ready(request: Request) -> dict[str, Any]:
    return {"name": (await _resolve_path_model(request)).name} | await check_server_ready(request)


@_add_model_routes("model_metadata", "GET", "", "Model metadata", {}, responses=describe_protocol_errors(_NO_MODEL))
async def get_model_metadata(request: Request) -> dict[str, Any]:
    model = await _resolve_path_model(request)
    return {
        "name": model.name,
        "versions": [other.version for other in get_context(request).catalog.list_models() if other.name == model.name],
        "platform": {"tensorrt": "tensorrt_plan", "openvino": "openvino"}[get_context(request).engine.backend],
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [1]}],
        "outputs": [
            {"name": name, "datatype": output.datatype, "shape": output.shape}
            for name, output in tensors.OUTPUTS.items()
        ],
    }


@_add_model_routes("infer", "POST", "/infer", "Find the trees in an image", _INFER_REQUEST, responses=_INFER_RESPONSES)
async def run_inference(request: Request) -> Response:
    """The input `image` is an image file: in base64, or as binary data after the JSON.

    With `Inference-Header-Content-Length: 0`, the whole body is the image. The options of `/v1/detect` can be sent as
    the request's `parameters` or in the query.
    """
    request.scope["detection"] = True
    context, start_time = get_context(request), time.perf_counter()
    model = await _resolve_path_model(request)
    if request.headers.get("content-encoding", "identity") != "identity":
        raise UnsupportedFormat("Content-Encoding is not supported. Disable compression: images gain little by it.")
    with RequestLease(context.admission) as lease:
        fields = await read_fields(request, lease, context.admission.max_body_bytes, context.settings.upload_timeout_s)
        _RECEIVE.record_duration(time.perf_counter() - start_time)
        is_slow = len(fields.get("file", b"")) > _INLINE_MAX_BYTES
        call = await run_in_thread_if(
            is_slow, tensors.decode_request, fields.pop("file", b""), request.headers.get(tensors.JSON_LENGTH_HEADER)
        )
        query, options = parse_detect_query(request.scope["query_string"], call.options)
        if query.model or query.format != "json":
            raise BadInput("The path selects the model and `outputs` the response. Omit `model` and `format`.")
        image, plots_file = call.files["image"], call.files.get("plots")
        with CancelOnDisconnect(request):
            await lease.acquire_slot(image, plots_file)
            plots = None if plots_file is None else await asyncio.to_thread(Plots.read, plots_file)
            deadline = time.monotonic() + context.settings.deadline_s
            result = await run_detection(request, DetectionRequest(image, model, options, plots, deadline=deadline))
            start_time = time.perf_counter()
            text, binary = await run_in_thread_if(
                result.count > INLINE_MAX_TREES, tensors.encode_response, call, result
            )
    _RENDER.record_duration(time.perf_counter() - start_time)
    if binary is None:
        return Response(text, media_type="application/json")
    return Response(text + binary, 200, {tensors.JSON_LENGTH_HEADER: str(len(text))}, "application/octet-stream")
