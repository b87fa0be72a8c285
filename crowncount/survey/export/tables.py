"""A survey as tables of arrays, from which the spreadsheet and map formats are written."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import shapely

from crowncount.names import deduplicate_names
from crowncount.survey.checking.sampling import list_pending_patches
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.serialization import column_to_list
from crowncount.survey.inventory.survey import OVERLAP_NOTE, Survey, get_file_name

Table = dict[str, np.ndarray]
_BOX_COLUMNS = "left", "top", "right", "bottom"
_FIXED_COLUMNS = "tree", "species", "confidence", *_BOX_COLUMNS, "lon", "lat", "crown_m"
PLOT_FIELD_PREFIX = "plot: "  # distinguishes the fields of the plots file from computed columns


def build_tree_table(survey: Survey) -> Table:
    """Return one row per tree. `tree` numbers the rows of each image, and `id` is the tree's stable id."""
    tables = []
    for result in survey.results:
        columns = result.get_columns() | {"tree": np.arange(1, result.count + 1)}
        columns |= zip(_BOX_COLUMNS, columns.pop("box").T, strict=True)
        table = {name: columns.pop(name, np.full(result.count, np.nan)) for name in _FIXED_COLUMNS}
        if "plot" in columns:
            table["plot"] = columns.pop("plot")
        if survey.is_set:
            table["file"] = np.full(result.count, get_file_name(result), object)
        for name in survey.plots.fields if survey.plots else ():
            columns[PLOT_FIELD_PREFIX + name] = result.broadcast_plot_values(
                [plot.fields[name] for plot in result.plots or ()]
            )
        tables.append(table | columns)
    return _concatenate_tables(tables)


def build_plot_table(survey: Survey) -> tuple[Table, np.ndarray]:
    """Return a row for each plot in each image that covers it, or one row if none does, and each row's outline."""
    if (plots := survey.plots) is None:
        return {}, np.empty(0, object)
    rows, indexes = [], []
    for result in survey.results:
        for plot, summary in zip(result.plots or (), result.plot_summaries(), strict=True):
            rows.append(_build_plot_row(summary, result, survey.is_set))
            indexes.append(plot.index)
    for index in survey.unimaged_plots if survey.is_set else ():
        area = {"area_ha": round(plots.areas_ha[index], 6), "imaged_ha": 0.0, "imaged_share": 0.0, "count": None}
        rows.append({"plot": plots.names[index], **area})
        indexes.append(index)
    user_fields = {PLOT_FIELD_PREFIX + name: np.array(values, object)[indexes] for name, values in plots.fields.items()}
    return rows_to_table(rows) | user_fields, plots.shapes[indexes]


def _build_plot_row(plot: dict[str, Any], result: Result, in_set: bool) -> dict[str, Any]:
    row = {"plot": plot["name"]}
    row |= {name: plot[name] for name in ("area_ha", "imaged_ha", "imaged_share", "count", "trees_per_ha")}
    row["mean_crown_m"] = plot["crown_m"] and plot["crown_m"]["mean"]
    row |= {f"count: {species}": count for species, count in plot["counts"].items()}
    if in_set:
        row["file"] = get_file_name(result)
    row |= _build_estimate_columns(plot, checked=bool(result.plot_count_vectors))
    row["basis"] = plot["basis"]
    row |= _build_range_columns(result.get_plausible_range(plot["count"]) if plot["imaged_ha"] else None)
    return row | _build_optional_columns(plot)


def build_image_table(survey: Survey) -> Table:
    overlap = [OVERLAP_NOTE] if len(survey.results) > 1 else []
    rows: list[dict[str, Any]] = []
    for result in survey.results:
        summary = result.inventory() | {"estimate": result.estimate}
        row: dict[str, Any] = {
            "file": get_file_name(result),
            "model": f"{result.model.name} {result.model.version}",
            "count": result.count,
        }
        row |= {"area_ha": result.area_ha, "warnings": " ".join([*result.warnings, *overlap]), "basis": result.basis}
        rows.append(
            row
            | _build_estimate_columns(summary, checked=result.estimate is not None)
            | _build_range_columns(result.plausible_range)
            | _build_optional_columns(summary)
        )
    rows += [{"file": file, "warnings": f"Not counted. {reason}"} for file, reason in survey.failures or ()]
    return rows_to_table(rows)


def build_gap_table(survey: Survey) -> Table:
    tables = [result.gaps.columns for result in survey.results if result.gaps]
    return _concatenate_tables(tables) if tables else {}


def build_patch_table(result: Result) -> tuple[Table, np.ndarray]:
    """Return a row and an outline for each patch, except the open ones that a change of plots has made obsolete."""
    pending_ids = {patch.id for patch in list_pending_patches(result)}
    patches = [patch for patch in result.review.patches if patch.state != "open" or patch.id in pending_ids]
    rows = [
        {"id": patch.id, "checked": patch.state == "checked", "skipped": patch.state == "skipped"} for patch in patches
    ]
    return rows_to_table(rows), shapely.transform(
        np.array([patch.shape for patch in patches], object), result.ground.to_lonlat
    )


def _build_estimate_columns(summary: dict[str, Any], checked: bool) -> dict[str, Any]:
    figures_by_suffix, row = {"": summary}, {}
    if checked:
        figures_by_suffix |= {f": {name}": species for name, species in summary["species"].items()}
    for suffix, figures in figures_by_suffix.items():
        row[f"estimate{suffix}"] = figures["estimated_count"]
        row |= {limit + suffix: figures["estimate"] and figures["estimate"][limit] for limit in ("low", "high")}
    return row


def _build_range_columns(limits: dict[str, int] | None) -> dict[str, int | None]:
    return {f"plausible_{limit}": limits[limit] if limits else None for limit in ("low", "high")}


def _build_optional_columns(summary: dict[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    if "height_m" in summary:
        row |= {f"{name}_height_m": summary["height_m"] and summary["height_m"][name] for name in ("mean", "top")}
    if vigour := summary.get("vigour"):
        row |= {"canopy_cover": summary["canopy_cover"], "mean_crown_area_m2": vigour["mean_crown_area_m2"]}
        row |= {"vegetation_index_name": vigour["index"], "mean_vegetation_index": vigour["mean_index"]}
        row |= {"small_trees": vigour["small"], "pale_trees": vigour["pale"]}
        row |= {f"crowns_from_{size['min_m2']}_m2": size["count"] for size in summary["size_classes"]}
    if gaps := summary.get("gaps"):
        row |= {name: gaps[name] for name in ("pattern", "spacing_m", "stocked_share")} | {"gaps": gaps["count"]}
    return row


def build_point_features(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Convert rows to GeoJSON features. Their `lon` and `lat` are moved into the geometry."""
    return [
        {"type": "Feature", "geometry": {"type": "Point", "coordinates": (row.pop("lon"), row.pop("lat"))}}
        | {"properties": row}
        for row in rows
    ]


def rows_to_table(rows: Sequence[dict[str, Any]]) -> Table:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name) for row in rows], object) for name in names}


def _concatenate_tables(tables: list[Table]) -> Table:
    """Join the rows of `tables`. A column that only some of them have is empty for the others."""
    if len(tables) == 1:
        return tables[0]
    fills = {name: None if column.dtype == object else np.nan for table in tables for name, column in table.items()}
    lengths = [len(next(iter(table.values()))) for table in tables]
    return {
        name: np.concatenate(
            [table[name] if name in table else np.full(n, fill) for table, n in zip(tables, lengths, strict=True)]
        )
        for name, fill in fills.items()
    }


def deduplicate_columns(table: Table) -> Table:
    """Rename the columns whose names differ only in case, which SQLite treats as equal."""
    return dict(zip(deduplicate_names(list(table), str.lower), table.values(), strict=True))


def to_csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    """Write CSV that a spreadsheet opens safely: text is never parsed as a formula, and Excel detects UTF-8."""

    def escape_csv_formula(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(escape_csv_formula, header))
    writer.writerows(map(escape_csv_formula, row) for row in rows)
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")


def table_to_csv(table: Table) -> bytes:
    return to_csv(table, zip(*map(column_to_list, table.values()), strict=True))
