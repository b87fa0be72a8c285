"""Open Inference Protocol requests and responses, in JSON and with the binary tensor data extension."""

import base64
import math
import struct
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import orjson
from pydantic import BaseModel, Field, ValidationError

from crowncount.errors import BadInput
from crowncount.survey.inventory.result import Result

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_LENGTH = struct.Struct("<I")
_DTYPES = {"INT64": "<i8", "FP32": "<f4"}
_MAX_JSON_VALUES = 1000
_IGNORED_PARAMETERS = {
    "binary_data_output",
    "priority",
    "timeout",
    "content_type",
    "headers",
}  # clients add these themselves
_USAGE_HINT = "Send one image file (JPEG, PNG, WebP, BMP or TIFF) as the BYTES input 'image' of shape [1]."


class OutputTensor(NamedTuple):
    datatype: str
    shape: list[int]
    read: Callable[[Result], Any]


OUTPUTS = {
    "count": OutputTensor("INT64", [1], lambda result: [result.count]),
    "boxes": OutputTensor("FP32", [-1, 4], lambda result: result.boxes),
    "confidences": OutputTensor("FP32", [-1], lambda result: result.confidences),
    "labels": OutputTensor("INT64", [-1], lambda result: result.labels),
    "species": OutputTensor("BYTES", [-1], lambda result: [result.model.classes[label] for label in result.labels]),
    "warnings": OutputTensor("BYTES", [-1], lambda result: result.warnings),
    "result": OutputTensor("BYTES", [1], lambda result: [orjson.dumps(result.to_dict()).decode()]),
}


class _InputParameters(BaseModel):
    binary_data_size: int | None = Field(None, ge=0)


class _Input(BaseModel):
    name: Literal["image", "plots"]
    datatype: Literal["BYTES"]
    shape: Annotated[list[int], Field(max_length=2)]
    parameters: _InputParameters | None = None
    data: Annotated[list[str] | list[list[str]] | None, Field(description="The file, in base64.")] = None


class _OutputParameters(BaseModel, extra="forbid"):
    binary_data: bool | None = None


class _RequestedOutput(BaseModel):
    name: Annotated[str, Field(json_schema_extra={"enum": list(OUTPUTS)})]
    parameters: _OutputParameters | None = None


class V2InferRequest(BaseModel, title="InferenceRequest"):
    id: Annotated[str | None, Field(max_length=1000)] = None
    parameters: dict[str, str | bool | int | float] | None = None
    inputs: list[_Input]
    outputs: list[_RequestedOutput] | None = None


def build_request_schema() -> dict[str, Any]:
    """Return the request schema with references inlined, because OpenAPI resolves them from its own root."""
    schema = V2InferRequest.model_json_schema()
    definitions = schema.pop("$defs")

    def inline_references(node: Any) -> Any:
        if isinstance(node, dict) and "$ref" in node:
            return inline_references(definitions[node["$ref"].rpartition("/")[2]])
        if isinstance(node, dict):
            return {name: inline_references(value) for name, value in node.items()}
        return list(map(inline_references, node)) if isinstance(node, list) else node

    return inline_references(schema)


class InferCall(NamedTuple):
    id: str | None
    files: dict[str, bytes]
    options: tuple[tuple[str, bytes], ...]
    outputs: dict[str, bool]  # maps each requested output to whether it is sent as binary data


def decode_request(body: bytes, json_length: str | None) -> InferCall:
    if json_length is not None and not (json_length.isdecimal() and len(json_length) < 20):
        raise BadInput(f"{JSON_LENGTH_HEADER} is not a number of bytes.")
    offset = len(body) if json_length is None else int(json_length)
    if json_length is not None and offset == 0:  # a raw binary request: the body is the image, and outputs are binary
        return InferCall(None, {"image": body}, (), dict.fromkeys(OUTPUTS, True))
    request = _parse_json_header(body[:offset])
    files: dict[str, bytes] = {}
    for tensor in request.inputs:
        if math.prod(tensor.shape) != 1 or tensor.name in files:
            raise BadInput(f"The input '{tensor.name}' takes one file for each request. {_USAGE_HINT}")
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        files[tensor.name] = (
            _decode_base64_input(tensor) if size is None else _decode_binary_input(tensor.name, body, offset, size)
        )
        offset += size or 0
    if offset != len(body):
        raise BadInput(f"The body has {len(body):,} bytes, and its JSON and binary inputs add up to {offset:,}.")
    if "image" not in files:
        raise BadInput(f"There is no input named 'image'. {_USAGE_HINT}")

    parameters = request.parameters or {}
    binary = parameters.get("binary_data_output") is True
    outputs = {} if request.outputs else dict.fromkeys(OUTPUTS, binary)
    for requested in request.outputs or ():
        if requested.name not in OUTPUTS:
            raise BadInput(f"There is no output '{requested.name[:100]}'. The outputs are {', '.join(OUTPUTS)}.")
        binary_override = requested.parameters.binary_data if requested.parameters else None
        outputs[requested.name] = binary if binary_override is None else binary_override
    options = tuple(
        (name[:100], str(value).encode()) for name, value in parameters.items() if name not in _IGNORED_PARAMETERS
    )
    return InferCall(request.id, files, options, outputs)


def _parse_json_header(text: bytes) -> V2InferRequest:
    if text.count(b",") > _MAX_JSON_VALUES:  # a parsed array of pixels would take many times its size in memory
        raise BadInput(f"The request is not JSON, or holds over {_MAX_JSON_VALUES} values. {_USAGE_HINT}")
    try:
        return V2InferRequest.model_validate_json(text)
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ".".join(map(str, first_error["loc"]))[:100] or "The request"
        raise BadInput(f"{location}: {first_error['msg']}. {_USAGE_HINT}") from None


def _decode_base64_input(tensor: _Input) -> bytes:
    match tensor.data:
        case [str(text)] | [[str(text)]]:
            try:
                return base64.b64decode(text.replace("\n", ""), validate=True)
            except ValueError:
                raise BadInput(f"The data of '{tensor.name}' is not base64, which a file in JSON must be.") from None
    raise BadInput(f"The input '{tensor.name}' needs `data` with one base64 string, or a binary_data_size.")


def _decode_binary_input(name: str, body: bytes, offset: int, size: int) -> bytes:
    if size < _LENGTH.size or offset + size > len(body):
        raise BadInput(f"The binary data of '{name}' is cut short, or {JSON_LENGTH_HEADER} is missing.")
    if _LENGTH.unpack_from(body, offset)[0] != size - _LENGTH.size:
        raise BadInput(f"The binary data of '{name}' must be one element: a 4-byte length, then the file.")
    return body[offset + _LENGTH.size : offset + size]


def encode_response(call: InferCall, result: Result) -> tuple[bytes, bytes | None]:
    """Return the JSON header, and the binary data that follows it if any output was requested as binary."""
    tensors, blobs = [], []
    for name, binary in call.outputs.items():
        datatype, shape, read = OUTPUTS[name]
        values = read(result)
        tensor: dict[str, Any] = {"name": name, "datatype": datatype, "shape": [len(values), *shape[1:]]}
        if datatype != "BYTES":
            values = np.ascontiguousarray(values, _DTYPES[datatype]).ravel()
        if binary:
            blobs.append(_encode_bytes_tensor(values) if datatype == "BYTES" else values.tobytes())
            tensor["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            tensor["data"] = values
        tensors.append(tensor)
    response: dict[str, Any] = {"model_name": result.model.name, "model_version": result.model.version}
    if call.id is not None:
        response["id"] = call.id
    if result.warnings:  # a client that requests only `count` must still receive them
        response["parameters"] = {"warnings": " ".join(result.warnings)}
    text = orjson.dumps(response | {"outputs": tensors}, option=orjson.OPT_SERIALIZE_NUMPY)
    return text, b"".join(blobs) if blobs else None


def _encode_bytes_tensor(texts: list[str]) -> bytes:
    return b"".join(_LENGTH.pack(len(encoded)) + encoded for encoded in map(str.encode, texts))
