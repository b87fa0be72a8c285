"""A detection model: one ONNX file and its metadata."""

import ast
import hashlib
import unicodedata
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import onnx
from google.protobuf.message import DecodeError
from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from pydantic.dataclasses import dataclass
from pydantic.json_schema import SkipJsonSchema

from crowncount.engines.graph import widening
from crowncount.engines.graph.calibration import Calibration
from crowncount.errors import BadModel

BUNDLED_MODEL = Path(__file__).with_name("bundled") / "crowns.onnx"
_MODEL_HINT = "Supply an Ultralytics detection model (YOLOv8, YOLO11 or YOLO26) as an .onnx or .pt file."


def _parse_literal(text: str) -> object:
    """Ultralytics writes its metadata as Python literals."""
    try:
        return ast.literal_eval(text)
    except SyntaxError as error:
        raise ValueError(error.msg) from error


_Side = Annotated[int, Field(ge=32, le=8192)]


class _Metadata(BaseModel, allow_inf_nan=False, coerce_numbers_to_str=True):
    names: Annotated[dict[int, str], BeforeValidator(_parse_literal), Field(min_length=1)]
    imgsz: Annotated[tuple[_Side, _Side], BeforeValidator(_parse_literal)]
    name: str = ""
    model_version: str = "1"
    gsd_m: float | None = Field(None, gt=0)
    confidence: float = Field(0.25, gt=0, le=1)
    iou: float = Field(0.5, gt=0, le=1)
    crown_px: float | None = Field(None, gt=0)
    stride: int = widening.STRIDE
    wide: bool = True  # False restricts the model to its own input size


@dataclass(frozen=True)
class Model:
    """The metadata of a model file. Surveys and the service's tables store every field except `path`."""

    name: str
    version: str
    sha256: str
    classes: tuple[str, ...]
    width: int
    height: int
    gsd_m: float | None
    confidence: float
    iou: float
    crown_px: float | None  # the width of a large crown in the model's input
    wide: bool = False  # whether large images run in tiles that are wider than its input
    path: Annotated[SkipJsonSchema[Path], Field(exclude=True)] = Path()  # set only if the model was loaded from a file

    @classmethod
    def load(cls, path: str | Path) -> Model:
        path = Path(path)
        if path.suffix.lower() in {".engine", ".plan", ".trt"}:
            raise BadModel(
                f"{path.name} is a compiled TensorRT engine, which is tied to one GPU and version. {_MODEL_HINT}"
            )
        content = _read_file(path)
        proto = _parse_onnx(content, path)
        metadata = _read_metadata(proto, path)
        height, width = metadata.imgsz
        may_widen = metadata.wide and metadata.stride <= widening.STRIDE
        return cls(
            path=path.resolve(),
            name=metadata.name or path.stem,
            version=metadata.model_version,
            sha256=hashlib.sha256(content).hexdigest(),
            classes=_parse_classes(metadata.names, path),
            width=width,
            height=height,
            gsd_m=metadata.gsd_m,
            confidence=metadata.confidence,
            iou=metadata.iou,
            crown_px=metadata.crown_px,
            wide=may_widen and widening.can_widen(proto.graph, width, height, Calibration.read(proto).wide),
        )

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def reference(self) -> str:
        """The name and version, in the format of the `model` parameter."""
        return f"{self.name}@{self.version}"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields to store. `Model(**stored)` restores them."""
        return {name: value for name, value in asdict(self).items() if name != "path"}

    def read_graph(self) -> onnx.ModelProto:
        content = _read_file(self.path)
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise BadModel(f"{self.path} has changed since it was loaded. Restart to use the new file.")
        return _parse_onnx(content, self.path)


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadModel(f"Cannot read the model {path}: {error.strerror}.") from error


def _parse_onnx(content: bytes, path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError as error:
        raise BadModel(f"{path.name} is not an ONNX file, or is truncated. {_MODEL_HINT}") from error
    if not proto.graph.node:
        raise BadModel(f"{path.name} contains no network. {_MODEL_HINT}")
    return proto


def _read_metadata(proto: onnx.ModelProto, path: Path) -> _Metadata:
    entries = {entry.key: entry.value for entry in proto.metadata_props}
    if (task := entries.get("task", "detect")) != "detect":
        raise BadModel(f"{path.name} is a '{task}' model, not a detection model. {_MODEL_HINT}")
    try:
        return _Metadata.model_validate(entries)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise BadModel(
            f"{path.name} has no usable '{first_error['loc'][0]}' metadata ({first_error['msg']}). {_MODEL_HINT}"
        ) from error


def _parse_classes(names: dict[int, str], path: Path) -> tuple[str, ...]:
    if sorted(names) != list(range(len(names))):
        raise BadModel(f"The classes of {path.name} are not numbered from 0 to {len(names) - 1}.")
    classes = tuple(unicodedata.normalize("NFC", names[index].strip()) for index in range(len(names)))
    if repeated := [name for name in classes if classes.count(name) > 1]:
        raise BadModel(f"{path.name} has more than one class named '{repeated[0]}', so its counts would be ambiguous.")
    return classes
