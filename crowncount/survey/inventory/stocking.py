"""A record's gaps (missing trees), for the whole image and for each plot.

A block is a plot, or the whole image if there are no plots. If a block's tree spacing is given, its gaps come from the
canopy grid (`planting.rows`). Otherwise they come from the pattern of the listed trees (`planting.lattice`).
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely

from crowncount.survey.planting.spacing import Spacing, read_spacing
from crowncount.survey.records.record import SurveyRecord

if TYPE_CHECKING:
    from crowncount.survey.planting.rows import Rows

ONLY_IN_PLOTS = "Gaps were sought only within the plots."
_FIGURES = "pattern", "spacing_m", "row_spacing_m", "count", "uncertain", "stocked_share", "reason"
_REMOVAL_RADIUS_M = 1.0  # at least; a gap moves slightly when the trees around it are edited


@dataclass(frozen=True)
class _PlantingBlock:
    """One block's gaps, in metres from the image's corner."""

    gaps: np.ndarray
    position_count: int = 0  # trees and gaps in the pattern
    pattern: str | None = None
    spacing_m: float | None = None
    row_spacing_m: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Gaps:
    points: np.ndarray  # the empty positions, in image pixels
    columns: dict[str, np.ndarray]  # one row per gap; `uncertain` marks a detection below the threshold there
    figures: dict[str, Any]
    plot_figures: dict[int, dict[str, Any]]  # by plot index

    @classmethod
    def from_record(cls, record: SurveyRecord) -> Gaps:
        from scipy.spatial import KDTree  # SciPy is slow to import

        gsd_m = np.array(record.ground.gsd_xy_m)
        is_corrected = np.isin(record.detections.ids, list(record.review.corrections))
        low_confidence = KDTree(record.detections[~record.counted & ~is_corrected].centres * gsd_m)
        removed = KDTree(np.reshape(record.review.removed_gaps, (-1, 2)) * gsd_m)
        blocks, figures, tables = _find_blocks(record), [], []
        plot_names: list[str | None] = [plot.name for plot in record.plots or ()]
        for block, name in zip(blocks, plot_names or [None], strict=False):
            radius_m = (block.spacing_m or 0) / 2
            gaps = block.gaps[removed.query(block.gaps)[0] > max(0.9 * radius_m, _REMOVAL_RADIUS_M)]
            is_uncertain = low_confidence.query(gaps)[0] < 1.2 * radius_m
            figures.append(_summarize_blocks([block], is_uncertain))
            tables.append((gaps, is_uncertain, np.full(len(gaps), name, object)))
        empty = np.empty((0, 2)), np.empty(0, bool), np.empty(0, object)
        gaps, is_uncertain, names = map(np.concatenate, zip(empty, *tables, strict=True))
        is_first = np.ones(len(gaps), bool)  # plots may overlap
        pairs = KDTree(gaps).query_pairs(_REMOVAL_RADIUS_M, output_type="ndarray")
        is_first[pairs[names[pairs[:, 0]] != names[pairs[:, 1]], 1]] = False

        points = gaps[is_first] / gsd_m
        columns = {"x": points[:, 0].round(1), "y": points[:, 1].round(1), "uncertain": is_uncertain[is_first]}
        if record.ground.to_lonlat:
            columns["lon"], columns["lat"] = record.ground.to_lonlat(points).round(8).T
        total = _summarize_blocks(blocks, is_uncertain[is_first])
        if record.plot_map:
            total["reason"] = " ".join(filter(None, [ONLY_IN_PLOTS, total["reason"]]))
        plot_figures = {plot.index: summary for plot, summary in zip(record.plots or (), figures, strict=False)}
        return cls(points, columns | {"plot": names[is_first]}, total, plot_figures)


def _summarize_blocks(blocks: list[_PlantingBlock], is_uncertain: np.ndarray) -> dict[str, Any]:
    """Return the stocking of `blocks` together. The pattern and spacings are those of the largest."""
    planted = [block for block in blocks if block.pattern]
    if len(blocks) == 1:
        reason = blocks[0].reason
    elif skipped_count := len(blocks) - len(planted):
        reason = f"No pattern was found in {skipped_count} of the {len(blocks)} plots."
    else:
        reason = None
    if not planted:
        return dict.fromkeys(_FIGURES) | {"reason": reason}
    largest, count = max(planted, key=lambda block: block.position_count), len(is_uncertain)
    stocked = round(1 - count / sum(block.position_count for block in planted), 4)
    values = largest.pattern, largest.spacing_m, largest.row_spacing_m, count, int(is_uncertain.sum()), stocked, reason
    return dict(zip(_FIGURES, values, strict=True))


def _find_blocks(record: SurveyRecord) -> list[_PlantingBlock]:
    from crowncount.survey.planting.lattice import Planting

    gsd_m = np.array(record.ground.gsd_xy_m)
    planting = Planting.from_trees(record.listed.centres * gsd_m, shapely.transform(record.site, lambda xy: xy * gsd_m))

    def find_block(shape: shapely.Geometry, trees: np.ndarray | slice, fields: dict[str, Any]) -> _PlantingBlock:
        spacing = read_spacing(record.options, fields)
        if spacing.problem:
            return _PlantingBlock(np.empty((0, 2)), reason=spacing.problem)
        rows = _find_rows(record, shape, spacing) if spacing.tree_m else None
        if rows and spacing.tree_m:
            return _build_row_block(record, rows, spacing.tree_m)
        planted = planting.planted[trees]
        if pattern := planting.classify_block(trees):
            gaps = planting.gaps[shapely.intersects_xy(shape, planting.gaps / gsd_m)]
            reason = _describe_irregular_part(planted.mean())
            if spacing.tree_m:
                reason = "No rows were found at the given spacing, so the gaps are those of the trees' own pattern."
            return _PlantingBlock(gaps, int(planted.sum()) + len(gaps), *pattern, reason)
        if spacing.tree_m:
            reason = "No rows were found at the given spacing."
            if record.canopy_grid is None:
                reason = "This survey has no map of its canopy. Survey the image again to use the spacing."
        elif rows := _find_rows(record, shape, Spacing(spacing.row_m, None)):
            reason = (
                f"The trees stand in rows {rows.row_spacing:.1f} m apart, in which single trees cannot be told apart. "
                "Set `tree_spacing_m`, or give the plot a field of that name."
            )
        else:
            has_few_trees = len(planted) < Planting.MIN_TREES
            reason = (
                "There are too few trees to show a pattern."
                if has_few_trees
                else "The trees stand in no regular pattern."
            )
        return _PlantingBlock(np.empty((0, 2)), reason=reason)

    if record.plot_map is None:
        return [find_block(record.imaged, slice(None), {})]
    shapes = shapely.intersection(record.plot_map.outlines, record.imaged)
    return [find_block(shapes[plot.index], plot.trees, plot.fields) for plot in record.plots or ()]


def _find_rows(record: SurveyRecord, shape: shapely.Geometry | None, spacing: Spacing) -> Rows | None:
    """Return the rows within `shape`, in metres. They do not depend on the review, so the grid caches them."""
    from crowncount.survey.planting.rows import find_rows

    if record.canopy_grid is None or shape is None or not shape.area:
        return None
    grid, key = record.canopy_grid, (shape.wkb, spacing)
    if key not in grid.cached_rows:
        gsd_m = np.array(record.ground.gsd_xy_m)
        shape_m, extent_m = shapely.transform(shape, lambda xy: xy * gsd_m), gsd_m * (record.width, record.height)
        grid.cached_rows[key] = find_rows(grid.scores, extent_m, shape_m, spacing.row_m, spacing.tree_m)
    return grid.cached_rows[key]


def _build_row_block(record: SurveyRecord, rows: Rows, tree_spacing_m: float) -> _PlantingBlock:
    """Discard the gaps that hold a tree that a user added, or a single crown that the model detected."""
    from scipy.spatial import KDTree

    assert record.crowns_m is not None
    is_added = np.isnan(record.crowns_m)
    centres_m, gaps = record.listed.centres * np.array(record.ground.gsd_xy_m), rows.gaps
    for trees, radius in ((is_added, 0.5), (record.crowns_m < 1.5 * tree_spacing_m, 0.3)):
        gaps = gaps[KDTree(centres_m[trees]).query(gaps)[0] > radius * tree_spacing_m]
    spacings = round(tree_spacing_m, 2), round(rows.row_spacing, 2)
    return _PlantingBlock(gaps, rows.position_count, "rows", *spacings, _describe_irregular_part(rows.canopy_fraction))


def _describe_irregular_part(regular_fraction: float) -> str | None:
    if regular_fraction >= 0.9:
        return None
    return f"{1 - regular_fraction:.0%} of the trees stand in no regular pattern, and no gaps are sought among them."
