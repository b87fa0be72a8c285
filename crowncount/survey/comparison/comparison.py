"""The comparison of two surveys, as a table of trees and as figures for the site and each plot."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from crowncount.errors import BadInput
from crowncount.survey.comparison.changes import ImageOpener, LocalFrame, LocatedSurvey, classify_trees
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.serialization import table_to_rows

STATUSES = "matched", "lost", "new", "uncertain"
_MEASUREMENTS = {"crown_m": 2, "crown_area_m2": 2, "height_m": 1}  # the decimals of each column that is compared


@dataclass(frozen=True)
class Comparison:
    columns: dict[str, np.ndarray]  # one row for each tree
    shift_m: dict[str, float]
    plots: list[dict[str, Any]]
    changes: dict[str, float | None]  # the mean change of each measurement, over the trees that both surveys list
    not_compared: dict[str, int]  # each survey's listed trees outside the common ground, or cut by its edge
    warnings: list[str]

    @property
    def counts(self) -> dict[str, int]:
        return _count_statuses(self.columns["status"])

    @property
    def trees(self) -> list[dict[str, Any]]:
        return table_to_rows(self.columns)

    def to_summary(self) -> dict[str, Any]:
        return {
            "counts": self.counts,
            "shift_m": self.shift_m,
            **self.changes,
            "not_compared": self.not_compared,
            "plots": self.plots,
            "warnings": self.warnings,
        }

    def to_dict(self) -> dict[str, Any]:
        return self.to_summary() | {"trees": self.trees}


def compare_results(
    before: Result, after: Result, open_before: ImageOpener | None = None, open_after: ImageOpener | None = None
) -> Comparison:
    """Compare two surveys of one site. Positions are those of `after`, and plots are its own, or else `before`'s."""
    for name, result in (("earlier", before), ("later", after)):
        if result.ground.placement is None:
            raise BadInput(f"The {name} survey cannot be compared: {result.ground.why_unmapped}.")
    assert before.ground.to_lonlat
    frame = LocalFrame(before.ground.to_lonlat(np.array([[before.width / 2, before.height / 2]]))[0])
    earlier, later = LocatedSurvey(before, frame), LocatedSurvey(after, frame)
    openers = (open_before, open_after) if open_before and open_after else None
    changes = classify_trees(earlier, later, openers)

    old, new = before.get_columns(), after.get_columns()
    old_rows, new_rows = changes.before_rows, changes.after_rows
    ids = _take_rows(old["id"], old_rows)
    first_unused_id = max(len(before.detections), before.review.edit_state.max_tree_id) + 1
    ids[old_rows < 0] = range(first_unused_id, first_unused_id + np.count_nonzero(old_rows < 0))
    lonlat = frame.to_lonlat(changes.after_points).round(8)
    columns = {
        "id": ids.astype(np.int64),
        "status": changes.statuses,
        "evidence": changes.evidence,
        "species": np.where(new_rows >= 0, _take_rows(new["species"], new_rows), _take_rows(old["species"], old_rows)),
        "lon": lonlat[:, 0],
        "lat": lonlat[:, 1],
        "before_id": _take_rows(old["id"], old_rows),
        "after_id": _take_rows(new["id"], new_rows),
    }
    for name, survey, points in (("before", earlier, changes.before_points), ("after", later, changes.after_points)):
        columns[f"{name}_x"], columns[f"{name}_y"] = survey.to_pixels(points).round(1).T
    for name, decimals in _MEASUREMENTS.items():
        first, second = (
            _take_rows(table[name], rows).astype(float) if name in table else np.full(len(ids), np.nan)
            for table, rows in ((old, old_rows), (new, new_rows))
        )
        columns[name], columns[f"change_{name}"] = (
            np.where(new_rows >= 0, second, first),
            (second - first).round(decimals),
        )

    plots, columns["plot"] = [], np.full(len(ids), None)
    survey, points = (later, changes.after_points) if after.plot_map else (earlier, changes.before_points)
    if plot_map := survey.result.plot_map:
        for plot in reversed(
            plot_map.group_by_plot(plot_map.assign_points(survey.to_pixels(points)), imaged_only=True)
        ):
            columns["plot"][plot.trees] = plot.name
            counts = _count_statuses(changes.statuses[plot.trees])
            plots.append({"name": plot.name, "counts": counts, **_average_changes(columns, plot.trees)})

    shifts = changes.field.shifts
    east, north = np.median(shifts, axis=0).round(2).tolist()
    warnings = _list_missing_inputs(before, after, has_images=openers is not None)
    if not (earlier.has_outline and later.has_outline):
        warnings.append("A survey did not keep the outline of its imaged ground, so the area around its trees is used.")
    if changes.field.is_ambiguous:
        warnings.append(
            "The trees fit a shift by another row as well as the smallest shift, which was used. If the flights "
            "differ by more than half a row, trees are matched to their neighbours."
        )
    order = np.argsort(columns["id"])
    return Comparison(
        columns={name: column[order] for name, column in columns.items()},
        shift_m={"east": east, "north": north, "max": round(float(np.linalg.norm(shifts, axis=1).max()), 2)},
        plots=plots[::-1],
        changes=_average_changes(columns, order),
        not_compared={
            "before": before.count - int((old_rows >= 0).sum()),
            "after": after.count - int((new_rows >= 0).sum()),
        },
        warnings=warnings,
    )


def _take_rows(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Index a column, with None for the row -1."""
    return np.append(column.astype(object), np.array([None]))[rows]


def _count_statuses(statuses: np.ndarray) -> dict[str, int]:
    return {status: int(np.count_nonzero(statuses == status)) for status in STATUSES}


def _average_changes(columns: dict[str, np.ndarray], rows: np.ndarray) -> dict[str, float | None]:
    changes = {f"change_{name}": columns[f"change_{name}"][rows] for name in _MEASUREMENTS}
    return {
        name: round(float(np.nanmean(values)), 2) if np.isfinite(values).any() else None
        for name, values in changes.items()
    }


def _list_missing_inputs(before: Result, after: Result, has_images: bool) -> list[str]:
    """Return a warning for each thing that the comparison could have used, but that a survey lacks."""
    warnings = []
    if not has_images:
        warnings.append(
            "Without both images, more trees are uncertain, and a tree that the model missed may be called lost."
        )
    if before.model.sha256 != after.model.sha256:
        warnings.append("The surveys were made by different models, so a change in crown size may not be growth.")
    no_rows = np.empty(0, np.intp)
    for name, result, other in (("earlier", before, after), ("later", after, before)):
        if result.min_confidence >= result.options["confidence"]:
            warnings.append(f"The {name} survey kept no detections below its threshold, which would show missed trees.")
        for column, label in (("crown_area_m2", "crown areas"), ("height_m", "heights")):
            if column in other.get_columns(no_rows) and column not in result.get_columns(no_rows):
                warnings.append(f"The {name} survey has no {label}, so their change is not given.")
    return warnings
