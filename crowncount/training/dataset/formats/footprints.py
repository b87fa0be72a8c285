"""Reads and writes footprints.geojson, which stores each tile's ground polygon because a JPEG cannot."""

import json
from collections.abc import Sequence
from pathlib import Path

from shapely import Polygon
from shapely.geometry import mapping, shape

from crowncount.errors import BadInput
from crowncount.training.dataset.formats.annotations import read_text
from crowncount.training.dataset.samples import Sample

FILE_NAME = "footprints.geojson"


def write_footprints(directory: Path, samples: Sequence[Sample]) -> None:
    features = [
        {"type": "Feature", "properties": {"image": sample.image.stem}, "geometry": mapping(sample.footprint)}
        for sample in samples
        if sample.footprint
    ]
    if features:
        (directory / FILE_NAME).write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def read_footprints(directory: Path) -> dict[str, Polygon]:
    """Return the footprints, keyed by the stem of each image's file name."""
    path = directory / FILE_NAME
    if not path.exists():
        return {}
    try:
        features = json.loads(read_text(path))["features"]
        return {feature["properties"]["image"]: shape(feature["geometry"]) for feature in features}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"{path} is not as `crowncount dataset` wrote it ({error!r}). Restore or remove it.") from None
