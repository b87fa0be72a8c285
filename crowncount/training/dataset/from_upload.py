"""Rewrites an uploaded directory as a split YOLO dataset. The service runs this module as a child process."""

import argparse
import sys
from pathlib import Path
from typing import Any

import orjson

from crowncount.errors import BadInput, CrowncountError
from crowncount.training.dataset import load
from crowncount.training.dataset.formats.annotations import list_files
from crowncount.training.dataset.samples import count_crowns
from crowncount.training.dataset.splitting import split_dataset
from crowncount.training.dataset.summary import collect_warnings, get_leak_warnings
from crowncount.training.dataset.writing import write_dataset

_RESPLIT_WARNING = "The upload had no val split, so its images were split 8:1:1, keeping related ones together."


def import_dataset(upload: Path, output_directory: Path, gsd_m: float | None = None) -> dict[str, Any]:
    """Write the dataset to `output_directory` and return its summary. No file outside `upload` is read."""
    manifests = [file for file in list_files(upload) if file.name.lower() in ("data.yaml", "data.yml")]
    dataset = load(manifests[0].parent if len(manifests) == 1 else upload, within=upload).with_default_gsd(gsd_m)
    if not any(len(sample.labels) for sample in dataset.samples):
        raise BadInput("The upload has no labelled crowns: every label file is empty. Export it again with its labels.")
    if "val" in dataset.splits or list(dataset.splits) == ["test"]:
        warnings = get_leak_warnings(dataset)
    else:
        dataset, warnings = split_dataset(dataset), [_RESPLIT_WARNING]
    dataset = write_dataset(dataset, output_directory)
    splits = {
        name: {"images": len(samples), "crowns": count_crowns(samples, len(dataset.classes)).sum(axis=0).tolist()}
        for name, samples in dataset.splits.items()
    }
    warnings = collect_warnings(dataset) + warnings
    return {"classes": dataset.classes, "splits": splits, "gsd_m": dataset.gsd_m, "warnings": warnings}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m crowncount.training.dataset.from_upload", description="Check and rewrite a dataset."
    )
    for name in ("upload", "out", "summary"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--gsd-m", type=float)
    arguments = parser.parse_args()
    try:
        summary = orjson.dumps(import_dataset(arguments.upload, arguments.out, arguments.gsd_m))
    except CrowncountError as error:
        print(" ".join(str(error).split()), file=sys.stderr)
        return 2
    arguments.summary.write_bytes(summary.replace(orjson.dumps(f"{arguments.upload}/")[1:-1], b""))
    return 0


if __name__ == "__main__":
    sys.exit(main())
