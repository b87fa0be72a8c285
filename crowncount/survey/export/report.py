"""A report to send: one HTML file that opens offline and prints on A4."""

import math
from datetime import date
from importlib.metadata import version
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
import shapely

from crowncount.survey.export import numbers
from crowncount.survey.export.picture import get_label_colour
from crowncount.survey.export.report_maps import build_map
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.serialization import table_to_rows
from crowncount.survey.inventory.survey import Survey, format_path

_MAP_PX, _PLOT_MAP_PX, _SMALL_MAP_PX = 2400, 1400, 1000
_MAX_LARGE_PLOT_MAPS, _MAX_PLOT_PAGES, _MAX_REPLANTING_ROWS = 20, 200, 5000
_MAX_SIZE_CLASSES = 10


def to_html(survey: Survey) -> bytes:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "number": numbers.format_number,
        "bounds": numbers.format_bounds,
        "measurement": numbers.format_measurement,
        "percent": numbers.format_percent,
        "date": _format_date,
    }
    images = [_describe_image(result, survey.is_set, survey.comparison) for result in survey.results]
    name = survey.report.name or (f"{len(images):,} images" if survey.is_set else images[0]["name"])
    return (
        environment.get_template("report.html")
        .render(
            survey=survey,
            details=survey.report,
            title=survey.report.title or (f"Tree survey: {name}" if name else "Tree survey"),
            name=name,
            images=images,
            max_replanting_rows=_MAX_REPLANTING_ROWS,
            version=version("crowncount"),
        )
        .encode()
    )


def shrink_preview(result: Result) -> np.ndarray | None:
    """Return the preview at the size at which a set's report shows it, so that many fit in memory."""
    if result.preview is None or (scale := _SMALL_MAP_PX / max(result.preview.shape)) >= 1:
        return result.preview
    size = [max(round(side * scale), 1) for side in result.preview.shape[1::-1]]
    return cv2.resize(result.preview, size, interpolation=cv2.INTER_AREA)


def _describe_image(result: Result, in_set: bool, comparison: dict[str, Any] | None) -> dict[str, Any]:
    summary, replanting = result.to_summary(), _list_replanting_positions(result, comparison)
    plots = [pair for pair in zip(result.plots or (), summary.get("plots", ()), strict=True) if pair[0].imaged_ha]
    map_px = _PLOT_MAP_PX if len(plots) <= _MAX_LARGE_PLOT_MAPS else _SMALL_MAP_PX
    class_edges_m = _choose_size_classes(result.crowns_m)
    pages = [
        figures
        | {
            "map": build_map(result, map_px, plot),
            "size_classes": _count_size_classes(result.crowns_m, plot.trees, class_edges_m),
            "weak_trees": _list_weak_trees(result, plot.trees),
            "changes": next((row for row in comparison["plots"] if row["name"] == plot.name), None)
            if comparison
            else None,
            "replanting": [position for position in replanting if position["plot"] == plot.name],
        }
        for plot, figures in (plots if not in_set and len(plots) <= _MAX_PLOT_PAGES else ())
    ]
    rows = result.site_rows if summary["inventory"]["scope"]["within_plots"] else np.arange(result.count)
    return summary | {
        "result": result,
        "name": result.file and format_path(result.file.name),
        "map": build_map(result, _SMALL_MAP_PX if in_set else _MAP_PX),
        "colours": [bytes(get_label_colour(label)).hex() for label in range(len(result.classes))],
        "size_classes": _count_size_classes(result.crowns_m, rows, class_edges_m),
        "weak_trees": [] if pages else _list_weak_trees(result, rows),
        "plot_pages": pages,
        "replanting": replanting,
    }


def _list_replanting_positions(result: Result, comparison: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Number the gaps and the lost trees by plot, and within a plot from the top of the image to the bottom."""
    positions = table_to_rows(result.gaps.columns) if result.gaps else []
    gaps = shapely.STRtree(shapely.points(result.gaps.points) if result.gaps else [])
    for tree in comparison["trees"] if comparison else ():
        x, y, radius_px = tree["after_x"], tree["after_y"], (tree["crown_m"] or 1) / 2 / (result.ground.gsd_m or 1)
        if tree["status"] == "lost" and not len(gaps.query(shapely.Point(x, y), "dwithin", radius_px)):
            positions.append(tree | {"x": x, "y": y, "uncertain": False})
    plot_order = {plot.name: plot.index for plot in result.plots or ()}
    positions.sort(key=lambda gap: (plot_order.get(gap["plot"], math.inf), gap["y"], gap["x"]))
    return [gap | {"number": number} for number, gap in enumerate(positions, 1)]


def _list_weak_trees(result: Result, rows: np.ndarray) -> list[dict[str, Any]]:
    """Return the flagged trees among `rows`, the lowest ranked first."""
    if not (vigour := result.vigour):
        return []
    rows = rows[vigour.is_small[rows] | vigour.is_pale[rows]]
    return table_to_rows(result.get_columns(rows[np.argsort(vigour.size_ranks[rows] + vigour.vigour_ranks[rows])]))


def _choose_size_classes(crowns_m: np.ndarray | None) -> np.ndarray:
    """Return the round lower limits of the classes. All plots share them, so that their charts are comparable."""
    if crowns_m is None or not len(widths_m := crowns_m[crowns_m > 0]):
        return np.empty(0)
    low_m, high_m = np.quantile(widths_m, [0.01, 0.99])
    min_step_m = max(high_m - low_m, high_m / 2) / _MAX_SIZE_CLASSES
    power = 10.0 ** math.floor(math.log10(min_step_m))
    step_m = next(step * power for step in (1, 2, 5, 10) if step * power >= min_step_m)
    return np.unique([0, *np.arange(math.floor(low_m / step_m), math.floor(high_m / step_m) + 1) * step_m])


def _count_size_classes(crowns_m: np.ndarray | None, rows: np.ndarray, edges_m: np.ndarray) -> list[tuple[str, int]]:
    """Return the label and the tree count of each class of crown width. The last class has no upper limit."""
    if crowns_m is None or not len(widths_m := crowns_m[rows][crowns_m[rows] > 0]):
        return []
    labels = [f"{low:g}\u2013{high:g}" for low, high in pairwise(edges_m)] + [f"{edges_m[-1]:g}+"]
    counts = np.bincount(np.digitize(widths_m, edges_m) - 1, minlength=len(edges_m))
    return list(zip(labels, counts.tolist(), strict=True))


def _format_date(day: date) -> str:
    return f"{day.day} {day:%B %Y}"
