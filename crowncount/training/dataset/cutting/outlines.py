"""Reads crown outlines and their species from vector files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from crowncount.errors import BadInput
from crowncount.names import format_truncated_list, get_name_key
from crowncount.survey.geo.vectors import VectorFeatures, read_features
from crowncount.training.dataset.cutting.species_table import normalize_cell
from crowncount.training.dataset.cutting.survey_labels import LONLAT, is_survey, read_survey
from crowncount.training.dataset.species import ClassList, apply_rename_rules

DEFAULT_FIELD = "species"
UNNAMED_CLASS = "tree"


@dataclass(frozen=True)
class Outlines:
    shapes: np.ndarray  # in longitude and latitude
    labels: np.ndarray
    classes: list[str]
    warnings: list[str]
    labelled: shapely.Geometry | None = None  # the ground on which every crown is outlined, where that is known


def read_outlines(
    paths: Sequence[Path],
    field: str | None = None,
    table: Mapping[str, str] | None = None,
    unidentified: str | None = None,
    rules: Sequence[str] = (),
    labelled: Path | None = None,
) -> Outlines:
    """Read crowns from vector files or surveys.

    `field` holds each crown's species or, with a `table`, the id to look it up by. `labelled` is a file that outlines
    the labelled ground. Without it, that ground is the checked patches if every file is a survey that has some.
    """
    crowns: dict[tuple[shapely.Geometry, str], str] = {}
    unnamed, duplicate_count = [], 0
    warnings: list[str] = []
    checked_areas = []
    for path in paths:
        features, patches = read_survey(path) if is_survey(path) else (read_features(path), None)
        checked_areas.append(patches)
        warnings += features.warnings
        values = _read_field_values(features, field)
        if values is None:
            warnings.append(
                f"{path.name} has no {DEFAULT_FIELD!r} field, so its crowns are all {unidentified or UNNAMED_CLASS!r}. "
                f"To use one of its fields ({', '.join(features.fields)}), pass `field`."
            )
            values = [unidentified or UNNAMED_CLASS] * len(features.shapes)
        for number, shape, value in zip(features.numbers, features.reproject_shapes(LONLAT), values, strict=True):
            if not shape.envelope.area or shapely.get_dimensions(shape) < 2:
                raise BadInput(
                    f"{path.name}, feature {number} is a {shape.geom_type} with no area. "
                    "Crowns must be polygons: buffer points by the crown's radius first."
                )
            species = value if table is None else table.get(get_name_key(value or ""))
            if not species:
                unnamed.append(f"feature {number} of {path.name} ({value or 'blank'})")
            key = (shapely.normalize(shape), get_name_key(species or ""))
            duplicate_count += key in crowns
            crowns.setdefault(key, species or unidentified or "")
    if not crowns:
        raise BadInput(f"There are no crowns in {format_truncated_list(paths)}.")
    if unnamed:
        # If these crowns were skipped, they would be trained and scored as background.
        if not unidentified:
            raise BadInput(
                f"Some crowns have no species ({len(unnamed)}): {format_truncated_list(unnamed)}. "
                "Fill them in, or give them a class with `unidentified`."
            )
        warnings.append(
            f"Crowns with no species were named {unidentified!r} ({len(unnamed)}): {format_truncated_list(unnamed)}."
        )
    if duplicate_count:
        warnings.append(f"Repeated outlines were counted once ({duplicate_count}).")
    source_classes = ClassList()
    indices = source_classes.add_names(crowns.values())
    names = apply_rename_rules(source_classes.names, rules)
    classes = ClassList(sorted(names, key=get_name_key))
    shapes = np.array([shape for shape, _ in crowns], dtype=object)
    area = None
    if labelled:
        area = _read_area(labelled, warnings)
    elif None not in checked_areas:
        area = shapely.union_all(checked_areas)
        warnings.append("Only the checked patches were taken as labelled. To use more, outline it in `labelled`.")
    return Outlines(shapes, classes.add_names(names)[indices], classes.names, warnings, area)


def _read_area(path: Path, warnings: list[str]) -> shapely.Geometry:
    features = read_features(path)
    warnings += features.warnings
    area = shapely.union_all(shapely.make_valid(features.reproject_shapes(LONLAT)))
    if not area.area:
        raise BadInput(f"{path.name} has no polygon. `labelled` must outline the ground where every crown is labelled.")
    return area


def _read_field_values(features: VectorFeatures, field: str | None) -> list[str | None] | None:
    columns = {get_name_key(name): column for name, column in features.fields.items()}
    column = columns.get(get_name_key(field or DEFAULT_FIELD))
    if column is None and field and len(features.shapes):
        raise BadInput(f"{features.name} has no field {field!r}. Its fields are {', '.join(features.fields)}.")
    return None if column is None else [normalize_cell(value) for value in column]
