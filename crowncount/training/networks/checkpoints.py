"""Reads and writes trainable networks, without executing any code that is pickled in a file."""

import base64
import io
import pickle
import re
import shutil
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import torch
from ultralytics.nn.modules import Detect, v10Detect
from ultralytics.nn.tasks import DetectionModel, torch_safe_load

from crowncount.engines.model import Model
from crowncount.errors import BadModel
from crowncount.files import replace_atomically
from crowncount.training.architectures import Architecture
from crowncount.training.networks import embedding
from crowncount.training.networks.network import DetectionNetwork

FORMAT_KEY = "crowncount"
EMBEDDED_KEY = "checkpoint"  # in the metadata of an ONNX file
HEADS = (Detect, v10Detect)


@dataclass
class Checkpoint:
    network: Any  # a DetectionNetwork, or a DetectionModel as Ultralytics pickled it
    imgsz: tuple[int, int]  # height, width
    metadata: dict[str, str] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)  # the state that is needed to resume a run

    @property
    def classes(self) -> list[str]:
        names = self.network.names
        return [str(names[index]) for index in range(len(names))]

    @property
    def gsd_m(self) -> float | None:
        return float(self.metadata["gsd_m"]) if "gsd_m" in self.metadata else None

    def save(self, path: Path) -> None:
        """Write tensors and plain values only, which any version can read back safely."""
        with replace_atomically(path) as temp_path:
            torch.save(self._to_dict(), temp_path)

    def build_onnx_metadata(self, graph: onnx.ModelProto) -> dict[str, str]:
        """Return the metadata that makes `graph` loadable as a checkpoint; none for an Ultralytics network."""
        if not isinstance(self.network, DetectionNetwork):
            return {}
        file = io.BytesIO()
        torch.save(self._to_dict() | {"weights": embedding.extract_residual(self.network, graph), "training": {}}, file)
        return {EMBEDDED_KEY: base64.b64encode(file.getvalue()).decode()}

    def _to_dict(self) -> dict[str, Any]:
        return {
            FORMAT_KEY: 2,
            "stock": self.network.architecture.stock,
            "parts": self.network.architecture.parts,
            "activation": self.network.activation,
            "classes": self.classes,
            "weights": self.network.state_dict(),
            "imgsz": self.imgsz,
            "metadata": self.metadata,
            "training": self.training,
        }


def load_checkpoint(path: Path) -> Checkpoint:
    """Read a crowncount checkpoint, an ONNX file that was exported from one, or an Ultralytics detection model."""
    try:
        if path.suffix.lower() == ".onnx":
            return _load_embedded(path)
        content = _unpickle_safely(path)
        return _load_native(content) if FORMAT_KEY in content else _load_ultralytics(content, path)
    except (AttributeError, EOFError, LookupError, pickle.PickleError, RuntimeError, TypeError, ValueError) as error:
        raise BadModel(f"{path.name} is not a complete detection checkpoint ({type(error).__name__}).") from error


def _unpickle_safely(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise BadModel(f"The weights file {path} does not exist.")
    if not hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):
        # Without that function Ultralytics falls back, silently, to an unrestricted load.
        raise BadModel(f"PyTorch {torch.__version__} cannot read .pt files safely. Install 2.6 or later.")
    try:
        # Ultralytics rewrites some paths (apostrophes, "yolov5") and then looks for them online: give it a plain one.
        with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
            return dict(torch_safe_load(shutil.copyfile(path, f"{directory}/weights.pt"), safe_only=True)[0])
    except PermissionError as error:
        raise BadModel(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise BadModel(
            f"{path.name} is not an Ultralytics or crowncount .pt checkpoint: it is damaged, or holds code or custom "
            "layers, which are never loaded. If you trust it, export it to ONNX where it was trained."
        ) from error


def _load_embedded(path: Path) -> Checkpoint:
    graph = Model.load(path).read_graph()
    text = next((entry.value for entry in graph.metadata_props if entry.key == EMBEDDED_KEY), None)
    if text is None:
        raise BadModel(f"{path.name} can be served, but not trained further. Supply the .pt file that it came from.")
    return _load_native(torch.load(io.BytesIO(base64.b64decode(text)), "cpu", weights_only=True), graph)


def _load_native(content: dict[str, Any], graph: onnx.ModelProto | None = None) -> Checkpoint:
    architecture = Architecture(Architecture.from_name(content["stock"]).stock, tuple(content["parts"]))
    network = DetectionNetwork(architecture, content["classes"], content.get("activation", "silu"))  # format 1 has none
    weights = content["weights"]
    network.load_state_dict(embedding.restore_weights(network, weights, graph) if graph else weights)
    return Checkpoint(network, content["imgsz"], dict(content["metadata"]), content["training"])


def _load_ultralytics(content: dict[str, Any], path: Path) -> Checkpoint:
    network: Any = content.get("ema") or content.get("model")
    if type(network) is not DetectionModel or type(list(network.get_submodule("model").children())[-1]) not in HEADS:
        kind = f"a {type(network).__name__}" if isinstance(network, torch.nn.Module) else "no network"
        raise BadModel(f"{path.name} holds {kind}. Supply a YOLOv8, YOLO11 or YOLO26 detection model.")
    size = (content.get("train_args") or {}).get("imgsz", 640)
    stride = int(network.stride.max())
    sides = [-(-int(side) // stride) * stride for side in (size if isinstance(size, list | tuple) else [size])]
    if not all(32 <= side <= 4096 for side in sides):
        raise BadModel(f"{path.name} was trained at {size} px; models of 32 to 4096 px can be served.")
    return Checkpoint(network.float(), (sides[0], sides[-1]), _infer_architecture(network))


def _infer_architecture(network: Any) -> dict[str, str]:
    """Return the `architecture` metadata of an Ultralytics network, if the name of its YAML file identifies it."""
    layout = network.yaml
    match = re.fullmatch(r"(yolov8|yolo11|yolo26)([nsmlx]?)", Path(str(layout.get("yaml_file", ""))).stem)
    return {"architecture": match[1] + (match[2] or layout.get("scale") or "n")} if match else {}
