"""The storage keys of a model's files, through which every worker can load it."""

import hashlib
from dataclasses import replace

from crowncount.engines.model import Model
from crowncount.errors import CrowncountError
from crowncount.service.store.storage import Storage


def get_model_prefix(model: Model) -> str:
    return f"models/{model.sha256}"


def get_onnx_key(model: Model) -> str:
    return f"{get_model_prefix(model)}/model.onnx"


def get_weights_key(model: Model) -> str:
    """Return the key of the PyTorch checkpoint, which only some versions have."""
    return f"{get_model_prefix(model)}/model.pt"


def get_training_digests_key(model: Model) -> str:
    """Return the key of the training images' digests, which only models trained by the service have."""
    return f"{get_model_prefix(model)}/learned.txt"


def fetch_model(files: Storage, model: Model) -> Model:
    """Return `model` with `path` set to a local copy of its ONNX file."""
    return replace(model, path=files.get_local_path(get_onnx_key(model)))


def read_training_digests(files: Storage, model: Model) -> set[str]:
    """Return the SHA-256 digests of the images that `model` is known to have been trained on."""
    key = get_training_digests_key(model)
    return set(files.read_bytes(key).decode().split()) if files.has_file(key) else set()


def store_model(files: Storage, model: Model) -> Model:
    """Copy a model's ONNX file into storage, so that jobs can use it after a restart with other models."""
    if not files.has_file(get_onnx_key(model)):
        content = model.path.read_bytes() if model.path.is_file() else b""
        if hashlib.sha256(content).hexdigest() != model.sha256:
            raise CrowncountError(
                f"The file of {model.reference} has changed since it was loaded. Restart the service."
            )
        files.write_bytes(get_onnx_key(model), content)
    return model
