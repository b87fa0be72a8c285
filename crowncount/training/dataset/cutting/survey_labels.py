"""Reads a survey's GeoPackage as labels. Users edit its `trees` layer, so `crowns` only supplies the box sizes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataSourceError

from crowncount.errors import BadInput
from crowncount.survey.geo.vectors import VectorFeatures, read_features

LONLAT = "OGC:CRS84"


def is_survey(path: Path) -> bool:
    layers = _list_layers(path)
    return layers.get("trees") == "Point" and "crowns" in layers


def read_survey(path: Path) -> tuple[VectorFeatures, shapely.Geometry | None]:
    """Return the trees, each with an outline around its point, and the union of the checked patches, if any."""
    trees, crowns = read_features(path, layer="trees"), read_features(path, layer="crowns")
    points, outlines = shapely.centroid(trees.reproject_shapes(LONLAT)), crowns.reproject_shapes(LONLAT)
    if not len(outlines):
        raise BadInput(f"The survey {path.name} has no crown whose size its trees could take. Use `crowncount adapt`.")
    outline_centres = shapely.centroid(outlines)
    outline_indices = shapely.STRtree(outline_centres).query_nearest(points, all_matches=False)[1]
    added = ~shapely.intersects(points, outlines[outline_indices])
    unused_count = len(outlines) - len(np.unique(outline_indices[~added]))
    outline_indices[added] = np.argsort(shapely.area(outlines))[len(outlines) // 2]

    shifts = shapely.get_coordinates(points) - shapely.get_coordinates(outline_centres[outline_indices])
    shifts = np.repeat(shifts, shapely.get_num_coordinates(outlines[outline_indices]), axis=0)
    shapes = shapely.transform(outlines[outline_indices], lambda corners: corners + shifts)
    warnings = trees.warnings
    if added.any():
        warnings += (f"{path.name}: trees with no box of their own were given the median crown's ({added.sum()}).",)
    if unused_count:
        warnings += (f"{path.name}: boxes with no point in the trees layer were left out ({unused_count}).",)
    return replace(trees, shapes=shapes, crs=LONLAT, warnings=warnings), _read_checked_area(path)


def _read_checked_area(path: Path) -> shapely.Geometry | None:
    if "checks" not in _list_layers(path):
        return None
    patches = read_features(path, layer="checks")
    is_checked = np.array([value == 1 for value in patches.fields.get("checked", ())], bool)
    return shapely.union_all(patches.reproject_shapes(LONLAT)[is_checked]) if is_checked.any() else None


def _list_layers(path: Path) -> dict[str, str | None]:
    """Return the geometry type of each layer of a GeoPackage, or an empty dictionary for any other file."""
    if path.suffix.lower() != ".gpkg":
        return {}
    try:
        return dict(pyogrio.list_layers(path.resolve()))
    except DataSourceError:
        return {}  # reading its features reports the error
