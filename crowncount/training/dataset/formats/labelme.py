"""labelme's labels: a JSON file per image, with named shapes in pixels."""

import math
from pathlib import Path, PureWindowsPath
from typing import Any

from crowncount.errors import BadInput
from crowncount.training.dataset.formats.annotations import (
    Box,
    CrownAnnotation,
    ImageIndex,
    SampleCollector,
    check_size,
    compute_bounds,
    infer_split,
    parse_number,
)

_NOT_CROWNS = ("__ignore__", "_background_")
_NO_AREA = ("point", "points", "line", "linestrip")


def read_labelme(
    document: dict[str, Any], file: Path, root: Path, images: ImageIndex, collector: SampleCollector
) -> None:
    image = images.claim_for_labels(file, Path(PureWindowsPath(document.get("imagePath") or "").name))
    width, height = (parse_number(document.get(side) or 0, str(file)) for side in ("imageWidth", "imageHeight"))
    check_size(image, (width, height), str(file))
    crowns: dict[object, CrownAnnotation] = {}
    for index, shape in enumerate(document["shapes"], 1):
        location, species = f"{file}, shape {index}", str(shape["label"] or "")
        if species in _NOT_CROWNS:
            collector.add_warning("Shapes that labelme marks as no object were left out", location)
            continue
        # Shapes of one species with one group id are parts of one crown.
        key = index if shape.get("group_id") is None else (species, shape["group_id"])
        box = _parse_box(shape, location)
        if key in crowns:
            box = compute_bounds([*box, *crowns[key].box])
        crowns[key] = CrownAnnotation(species, box, location)
    collector.add_sample(infer_split(image.path.relative_to(root).parent.parts), image, crowns.values())


def _parse_box(shape: dict[str, Any], location: str) -> Box:
    kind = shape.get("shape_type") or "polygon"
    if kind in _NO_AREA:
        raise BadInput(f"{location}: a {kind} has no area. Draw each crown as a rectangle, a circle or a polygon.")
    coordinates = [parse_number(value, location) for point in shape["points"] for value in point]
    if kind == "circle":
        x, y, rim_x, rim_y = coordinates
        radius = math.hypot(rim_x - x, rim_y - y)
        return x - radius, y - radius, x + radius, y + radius
    return compute_bounds(coordinates)
