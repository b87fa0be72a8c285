"""Locates, downloads and verifies the weights of DINOv2-S."""

import hashlib
from pathlib import Path

import numpy as np
import safetensors.numpy

from crowncount.engines.settings import EngineSettings
from crowncount.errors import BadModel, EngineError

_REPOSITORY = "facebook/dinov2-small"
_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
_FILE_NAME = "model.safetensors"
_SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"


def load_weights(settings: EngineSettings) -> dict[str, np.ndarray]:
    """Read `settings.backbone_file` if it is set, and otherwise the copy in the data directory, downloading it once."""
    path = settings.backbone_file or download_weights(settings.data_dir / "backbone")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadModel(f"Cannot read the backbone's weights, {path}: {error.strerror}.") from error
    if hashlib.sha256(content).hexdigest() != _SHA256:
        raise BadModel(
            f"{path} is damaged, or is not {_FILE_NAME} of {_REPOSITORY}: its SHA-256 must be {_SHA256}. "
            "Delete it and download it again."
        )
    return safetensors.numpy.load(content)


def download_weights(directory: Path) -> Path:
    """Return the path of the weights in `directory`. If they are absent, download them with a progress bar."""
    if (path := directory / _FILE_NAME).exists():
        return path
    from huggingface_hub import hf_hub_download  # The import is slow, and is needed only once.

    try:
        return Path(hf_hub_download(_REPOSITORY, _FILE_NAME, revision=_REVISION, local_dir=directory))
    except Exception as error:  # The client raises its own errors, its HTTP library's and the file system's.
        raise EngineError(
            f"Naming species needs {_FILE_NAME} (88 MB) of {_REPOSITORY} on Hugging Face, which could not be "
            f"downloaded to {directory} ({type(error).__name__}). Without a network connection, copy the file to "
            "this machine and set CROWNCOUNT_BACKBONE_FILE to its path."
        ) from error
