"""Reopening a survey's GeoPackage, and converting the edits made to its layers into corrections."""

import getpass
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from pydantic import ValidationError

from crowncount.errors import BadInput
from crowncount.names import get_name_key
from crowncount.survey.export import tables
from crowncount.survey.export.geopackage import STORED_TABLE, LayerData, read_layer
from crowncount.survey.geo.plots import Plots
from crowncount.survey.geo.vectors import VectorFeatures
from crowncount.survey.inventory import stored
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.survey import Survey, get_file_name
from crowncount.survey.records.edits import Change, normalize_species
from crowncount.survey.records.review import PatchState


class NotASurvey(BadInput):
    """A file that holds no stored survey."""


def open_survey(path: str | Path) -> Survey:
    """Open the survey in a GeoPackage that crowncount wrote, or in a job's stored result.

    Differences between the stored survey and the layers `trees`, `checks`, `gaps` and `plots` become corrections.
    """
    import pyogrio

    path = Path(path)
    survey = read_stored_survey(path)
    if path.suffix.lower() != ".gpkg":
        return survey
    author, trees = getpass.getuser(), read_layer(path, "trees", ["id", "species", "file"])
    files = trees.fields.get("file") if survey.is_set else None
    if survey.is_set and (files is None or set(files) - {get_file_name(result) for result in survey.results}):
        raise BadInput(f"{path.name} is of several images, so each point of `trees` must name its image in 'file'.")

    layer_names = pyogrio.list_layers(path.resolve())[:, 0]
    gap_layer = read_layer(path, "gaps", []) if "gaps" in layer_names else None
    warnings = (*trees.warnings, *_describe_ignored_edits(path, survey, layer_names))

    def apply_layer_edits(result: Result) -> Result:
        rows = [row for row in range(len(trees.shapes)) if files is None or files[row] == get_file_name(result)]
        if result.ground.placement and result.gaps and gap_layer:
            result = result.without_gaps(_find_deleted_gaps(result, gap_layer))
        if result.ground.placement:
            result = result.corrected(_diff_trees(result, trees, rows), author)
        if result.review.patches and not survey.is_set:
            result = _apply_patch_states(result, path, author)
        return replace(result, file_warnings=warnings)

    survey = survey.map_results(apply_layer_edits)
    if survey.is_set or "plots" not in layer_names:
        return survey
    layer = read_layer(path, "plots")
    plots = _parse_plots(replace(layer, warnings=()), has_prefixes=survey.plots is not None)
    result = survey.result if are_plots_equal(plots, survey.plots) else survey.result.with_plots(plots)
    return replace(survey, results=[replace(result, file_warnings=warnings + layer.warnings)])


def read_stored_survey(path: Path) -> Survey:
    """Read the survey as it was last saved, ignoring later edits to the layers."""
    try:
        if not path.is_file():
            raise BadInput(f"There is no file {path}.")
        if path.suffix.lower() == ".npz":
            return stored.from_bytes(path.read_bytes())
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            types = database.execute("SELECT type FROM sqlite_master WHERE name = ?", [STORED_TABLE]).fetchall()
            if types != [("table",)]:
                raise KeyError(STORED_TABLE)
            return stored.from_bytes(database.execute(f"SELECT content FROM {STORED_TABLE}").fetchone()[0])
    except (sqlite3.Error, KeyError, TypeError, ValueError, OSError) as error:
        raise NotASurvey(
            f"{path.name} holds no survey that can be opened again. Use the .gpkg that `crowncount detect` wrote, "
            "edited in place: a copy of its layers is not enough."
        ) from error


def _diff_trees(result: Result, layer: VectorFeatures, rows: list[int]) -> list[Change]:
    """Return the changes that turn the listed trees into these `rows` of the layer.

    Of several points with one id, the nearest to the tree's position is the tree, and the others are added trees.
    """
    assert result.lonlat is not None and result.ground.to_pixels
    lonlat = shapely.get_coordinates(shapely.centroid(layer.shapes[rows]))
    ids = np.array(layer.fields.get("id") or [None] * len(layer.shapes), float)[rows]
    species = np.array(layer.fields.get("species") or [None] * len(layer.shapes), object)[rows]
    matched = np.flatnonzero(np.isin(ids, result.ids))
    rows_in_result = np.searchsorted(result.ids, ids[matched])
    shifts = np.abs(lonlat[matched] - result.lonlat[rows_in_result]).max(axis=1)
    nearest_first = np.argsort(shifts, kind="stable")
    originals = nearest_first[np.unique(rows_in_result[nearest_first], return_index=True)[1]]
    matched, rows_in_result, shifts = matched[originals], rows_in_result[originals], shifts[originals]
    added, moved = np.setdiff1d(np.arange(len(rows)), matched), shifts > LayerData.TOLERANCE_DEG
    names = np.array(result.classes, object)[result.labels[rows_in_result]]

    changes: list[dict[str, Any]] = [
        {"op": "remove", "id": id} for id in np.delete(result.ids, rows_in_result).tolist()
    ]
    for id, (x, y) in zip(
        result.ids[rows_in_result[moved]], result.ground.to_pixels(lonlat[matched[moved]]).tolist(), strict=True
    ):
        changes.append({"op": "move", "id": id, "x": x, "y": y})
    for index in np.flatnonzero(species[matched] != names).tolist():
        if get_name_key(name := normalize_species(str(species[matched[index]] or ""))) != get_name_key(names[index]):
            changes.append({"op": "rename", "id": result.ids[rows_in_result[index]], "species": name})
    for row, (x, y) in zip(added, result.ground.to_pixels(lonlat[added]).tolist(), strict=True):
        changes.append({"op": "add", "x": x, "y": y, "species": normalize_species(str(species[row] or ""))})
    try:
        return [Change(**change) for change in changes]
    except ValidationError as error:
        raise BadInput(
            f"A point of the layer 'trees' has a {error.errors()[0]['loc'][0]} that cannot be used."
        ) from None


def _describe_ignored_edits(path: Path, survey: Survey, layer_names: Collection[str]) -> Iterator[str]:
    """Yield a warning for each layer that has been edited in a way that does not change the survey."""
    import pyogrio

    box_count = sum(np.isfinite(result.confidences).sum() for result in survey.select_georeferenced().results)
    if "crowns" in layer_names and pyogrio.read_info(path.resolve(), "crowns")["features"] < box_count:
        yield "Rows were deleted from the layer 'crowns', which is not read. To remove a tree, delete it from 'trees'."
    if survey.is_set and survey.plots and "plots" in layer_names:
        shapes, stored_shapes = read_layer(path, "plots", []).shapes, survey.plots.shapes
        rows, indexes = shapely.STRtree(stored_shapes).query(shapes)
        is_equal = shapely.equals(shapes[rows], stored_shapes[indexes])
        if len(set(rows[is_equal])) < len(shapes) or len(set(indexes[is_equal])) < len(stored_shapes):
            yield "Edits to the layer 'plots' are not read for a set of images. Give the new outlines as `plots`."


def _find_deleted_gaps(result: Result, layer: VectorFeatures) -> list[tuple[float, float]]:
    """Return the positions of the result's gaps that have no point of `layer` within about a metre."""
    assert result.gaps
    gaps = shapely.points(result.gaps.columns["lon"], result.gaps.columns["lat"])
    present = shapely.STRtree(layer.shapes).query(gaps, "dwithin", 100 * LayerData.TOLERANCE_DEG)[0]
    return np.delete(result.gaps.points, present, axis=0).tolist()


def _apply_patch_states(result: Result, path: Path, author: str) -> Result:
    """Copy the patches' states from the layer. A deleted patch counts as skipped."""
    if not (table := tables.build_patch_table(result)[0]):
        return result
    layer, to_lonlat = read_layer(path, "checks"), result.ground.to_lonlat
    shapes = {patch.id: shapely.transform(patch.shape, to_lonlat) for patch in result.review.patches}
    states: dict[int, PatchState] = dict.fromkeys(table["id"], "skipped")
    unset: list[Any] = [None] * len(layer.shapes)
    ids, checked, skipped = (layer.fields.get(name) or unset for name in ("id", "checked", "skipped"))
    for id, shape, is_checked, is_skipped in zip(ids, layer.shapes, checked, skipped, strict=True):
        if (
            id not in shapes
            or Counter(ids)[id] > 1
            or shape.hausdorff_distance(shapes[id]) > 10 * LayerData.TOLERANCE_DEG
        ):
            raise BadInput(
                "A patch of the layer 'checks' was added, moved or reshaped. Only patches as they were drawn at random "
                "give an unbiased estimate: undo that, or delete it."
            )
        states[id] = "checked" if is_checked == 1 else "skipped" if is_skipped == 1 else "open"
    for state in set(states.values()):
        changed = [patch.id for patch in result.review.patches if states.get(patch.id) == state != patch.state]
        result = result.marked(changed, state, author)
    return result


def _parse_plots(layer: VectorFeatures, has_prefixes: bool) -> Plots | None:
    """Read the plots of a layer. In one that crowncount wrote, the fields of the plots file have a prefix."""
    if not len(layer.shapes):
        return None
    if not has_prefixes:
        return Plots.from_features(layer)
    prefix = tables.PLOT_FIELD_PREFIX
    fields = {name.removeprefix(prefix): values for name, values in layer.fields.items() if name.startswith(prefix)}
    return Plots.from_features(replace(layer, fields=fields), layer.fields.get("plot"))


def are_plots_equal(first: Plots | None, second: Plots | None) -> bool:
    if first is None or second is None:
        return first is second

    def format_fields(plots: Plots) -> list[list[str]]:  # a field of mixed types comes back from a GeoPackage as text
        return [[str(value).lower() for value in values] for values in plots.fields.values()]

    alike = first.names == second.names and format_fields(first) == format_fields(second)
    return alike and bool(shapely.equals(first.shapes, second.shapes).all())
