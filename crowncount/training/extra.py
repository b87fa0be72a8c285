"""Checks for the `train` extra, so that a missing package gives an installation hint instead of an ImportError."""

from importlib.util import find_spec

from crowncount.errors import CrowncountError


def require_train_extra(purpose: str) -> None:
    if missing := [name for name in ("torch", "ultralytics", "onnxslim", "onnxruntime") if find_spec(name) is None]:
        raise CrowncountError(
            f"{purpose} needs the `train` extra ({missing[0]} is missing). "
            "Install it from the repository's root: pip install -e '.[train]'"
        )
