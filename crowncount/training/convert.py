"""Converts a .pt detector to ONNX. It runs as a child process, so that serving never imports PyTorch."""

import argparse
import sys
from pathlib import Path

from crowncount.errors import BadInput, BadModel, CrowncountError
from crowncount.training.extra import require_train_extra


def convert(source: Path, target: Path) -> None:
    if target.suffix.lower() != ".onnx":
        raise BadInput(f"The output must be an .onnx file, not {target.name}.")
    require_train_extra("Converting a .pt file")
    from crowncount.training.networks.checkpoints import load_checkpoint
    from crowncount.training.networks.export import to_onnx, write_model

    checkpoint = load_checkpoint(source)
    try:
        write_model(to_onnx(checkpoint), checkpoint, target)
    except (AttributeError, LookupError, RuntimeError, TypeError) as error:
        raise BadModel(f"{source.name} cannot be exported as an RGB detector: {error}") from error


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m crowncount.training.convert", description="Convert a .pt detector to ONNX."
    )
    parser.add_argument("source", type=Path, metavar="IN.pt")
    parser.add_argument("target", type=Path, metavar="OUT.onnx")
    arguments = parser.parse_args()
    try:
        convert(arguments.source, arguments.target)
    except (CrowncountError, OSError) as error:
        print(" ".join(str(error).split()), file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
