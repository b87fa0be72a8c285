"""The user's stands or orchard blocks: their names, polygons and attribute fields."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from crowncount.errors import BadInput
from crowncount.names import deduplicate_names
from crowncount.survey.geo.placement import WGS84, Placement, get_outline
from crowncount.survey.geo.vectors import VectorFeatures, read_features
from crowncount.survey.remote import RemoteFile, resolve_file

_NAME_FIELDS = ("name", "plot", "stand", "block", "plot_id", "stand_id", "block_id", "label")
_MAX_SPAN_DEG = 30
FieldValue = str | int | float | bool | None


@dataclass(frozen=True)
class Plots:
    names: tuple[str, ...]
    shapes: np.ndarray  # in longitude and latitude; longitudes exceed 180 across the 180th meridian
    fields: dict[str, list[FieldValue]] = field(default_factory=dict)  # the file's attributes, except the name
    warnings: tuple[str, ...] = ()

    @classmethod
    def read(cls, file: str | Path | bytes | RemoteFile) -> Plots:
        """Read plots from a path, a URL or a file's content. A remote Shapefile must be zipped."""
        file = resolve_file(file) if isinstance(file, str) else file
        content = file.read_bytes() if isinstance(file, RemoteFile) else file
        return cls.from_features(read_features(content, "The plots file"))

    @classmethod
    def from_features(cls, features: VectorFeatures, names: list[Any] | None = None) -> Plots:
        """Convert polygon features to plots. If `names` is None, the names come from one of the fields."""
        if not len(features.shapes):
            raise BadInput(f"{features.name} has no features.")
        for number, shape in zip(features.numbers, features.shapes, strict=True):
            if not shapely.make_valid(shape).area:
                kind = f"is a {shape.geom_type} with no area"
                raise BadInput(f"{features.name}: feature {number} {kind}. Plots must be polygons.")
        shapes = np.array([_unwrap_longitudes(shape) for shape in features.reproject_shapes("EPSG:4326")])
        shapes = shapely.make_valid(shapes, method="structure", keep_collapsed=False)
        for number, (west, south, east, north) in zip(features.numbers, shapely.bounds(shapes), strict=True):
            if not max(east - west, north - south) <= _MAX_SPAN_DEG:  # a collapsed polygon has NaN bounds
                raise BadInput(
                    f"{features.name}: feature {number} spans over {_MAX_SPAN_DEG} degrees, which is too large for a "
                    "plot. Check the file's coordinate reference system."
                )
        name_field = None if names else _choose_name_field(features.fields)
        labels = features.fields[name_field] if name_field else names or [""] * len(shapes)
        names = deduplicate_names(
            [_normalize_text(name) or str(number) for number, name in zip(features.numbers, labels, strict=True)]
        )
        fields = {
            _normalize_text(name): list(map(_normalize_value, row))
            for name, row in features.fields.items()
            if name != name_field
        }
        fields = {name: values for name, values in fields.items() if name and any(cell is not None for cell in values)}
        return cls(tuple(names), shapely.orient_polygons(shapes), fields, features.warnings)

    @cached_property
    def areas_ha(self) -> list[float]:
        return [compute_area_ha(shape) for shape in self.shapes]

    def clip_to_image(self, placement: Placement, size: tuple[int, int]) -> np.ndarray:
        """Return each plot's part near the image, or None. The image's projection is invalid far from it."""
        corners = placement.to_lonlat(get_outline(size))
        corners[:, 0] = np.unwrap(corners[:, 0], period=360)
        low, high = corners.min(axis=0), corners.max(axis=0)
        low, high = low - (high - low) / 10, high + (high - low) / 10
        parts = np.full(len(self.shapes), None)
        for shift in np.array([[-360, 0], [360, 0], [0, 0]]):  # parts are returned on the image's side of 180
            bounds = shapely.box(*low + shift, *high + shift)
            shapely.prepare(bounds)
            intersecting = shapely.intersects(bounds, self.shapes)
            parts[intersecting] = shapely.transform(
                shapely.intersection(self.shapes[intersecting], bounds), partial(np.add, -shift)
            )
        return parts

    def project_to_pixels(self, placement: Placement, size: tuple[int, int]) -> np.ndarray:
        """Return each plot in an image's pixels, or None for a plot that is far from the image."""
        return project_shapes(self.clip_to_image(placement, size), placement)


def project_shapes(shapes: np.ndarray, placement: Placement) -> np.ndarray:
    return shapely.make_valid(shapely.transform(shapes, placement.to_pixels), method="structure", keep_collapsed=False)


def compute_area_ha(shape: shapely.Geometry) -> float:
    """Return the ellipsoidal area of a shape in longitude and latitude."""
    return abs(WGS84.geometry_area_perimeter(shapely.orient_polygons(shape))[0]) / 1e4 if shape.area else 0.0


def _unwrap_longitudes(shape: shapely.Geometry) -> shapely.Geometry:
    """Shift negative longitudes by 360 if the shape crosses the 180th meridian, which makes it over 180 wide."""
    west, _, east, _ = shape.bounds
    if east - west <= 180:
        return shape
    return shapely.transform(shape, lambda points: np.column_stack([points[:, 0] % 360, points[:, 1]]))


def _choose_name_field(fields: dict[str, list[Any]]) -> str | None:
    """Return the first field in `_NAME_FIELDS`, else the first with unique text values, else `id`."""
    populated = {name.strip().lower(): name for name, values in fields.items() if any(map(_normalize_text, values))}
    for name in _NAME_FIELDS:
        if name in populated:
            return populated[name]
    for name, values in fields.items():
        if all(isinstance(value, str) for value in values) and len(set(values)) == len(values):
            return name
    return populated.get("id")


def _normalize_text(value: object) -> str:
    if value is None or value != value:  # a missing number is read as NaN
        return ""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return re.sub(r"[\s\x00-\x1f\ud800-\udfff\ufffe\uffff]+", " ", text).strip()  # valid in every format


def _normalize_value(value: object) -> FieldValue:
    """Return `value` as a number if every output format can store it, and otherwise as text."""
    if isinstance(value, int | float) and abs(value) < 2**53 and math.isfinite(value):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    return _normalize_text(value) or None
