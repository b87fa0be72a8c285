"""Converts PyTorch checkpoints to ONNX on demand, so that every `model` option accepts a .pt file."""

import hashlib
import importlib.util
from pathlib import Path

from crowncount.engines.settings import EngineSettings
from crowncount.errors import BadModel
from crowncount.subprocesses import ChildProcessFailed, run_module

_TIMEOUT_S = 600


def ensure_onnx(path: Path, data_dir: Path | None = None) -> Path:
    """The file itself, or for a .pt its ONNX export, made once in a child process so that this one needs no PyTorch."""
    if path.suffix.lower() != ".pt":
        return path
    try:
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError as error:
        raise BadModel(f"Cannot read the model {path}: {error.strerror}.") from error
    converted = EngineSettings.resolve(data_dir=data_dir).data_dir / "converted" / digest[:20] / f"{path.stem}.onnx"
    if not converted.exists():
        if not importlib.util.find_spec("ultralytics"):
            raise BadModel(f"{path.name} needs the train extra (pip install '.[train]'). Or supply its ONNX export.")
        _run_converter(path.absolute(), converted.absolute())
    return converted


def _run_converter(source: Path, target: Path) -> None:
    try:
        run_module(["crowncount.training.convert", source, target], timeout_s=_TIMEOUT_S)
    except TimeoutError:
        raise BadModel(f"Converting {source.name} was stopped after {_TIMEOUT_S} s. Supply its ONNX export.") from None
    except ChildProcessFailed as error:
        raise BadModel(str(error)) from None
