"""Results as tables on the terminal."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Table

from crowncount.cli.terminal import escape_control_characters, print_error, stdout_console
from crowncount.names import format_truncated_list
from crowncount.survey.export.numbers import (
    format_bounds,
    format_interval,
    format_measurement,
    format_number,
    format_percent,
)
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.survey import Survey

if TYPE_CHECKING:
    from crowncount.survey.comparison.comparison import Comparison


def print_survey(survey: Survey) -> None:
    if survey.is_set:
        species = _select_species(survey.results)
        rows = [
            (
                result.file,
                result.count,
                result.plausible_range and "{low:,} to {high:,}".format(**result.plausible_range),
                *map(result.counts.get, species),
                *_format_area_and_density(result),
            )
            for result in survey.results
        ]
        _print_table(("Image", "Trees", "Plausible", *species, "Area (ha)", "Per ha"), rows)
    else:
        _print_species(survey.result)
    for result in survey.results:
        _print_plots(result, named=survey.is_set)
        _print_gaps(result, named=survey.is_set)
    for basis in dict.fromkeys(result.basis for result in survey.results):
        stdout_console.print(basis, soft_wrap=True)
    if not survey.is_set and survey.result.range_note:
        stdout_console.print(survey.result.range_note, soft_wrap=True)


def print_comparison(comparison: Comparison) -> None:
    rows = [
        (
            figures.get("name", "Whole site"),
            *figures["counts"].values(),
            *(None if figures[name] is None else f"{figures[name]:+.2f}" for name in comparison.changes),
        )
        for figures in (*comparison.plots, comparison.to_summary())
    ]
    _print_table(("Plot", "Matched", "Lost", "New", "Uncertain", "Crown (m)", "Area (m²)", "Height (m)"), rows)
    stdout_console.print(
        "The later survey lies {east} m east and {north} m north of the earlier.".format(**comparison.shift_m)
    )
    if any(comparison.not_compared.values()):
        message = "Not compared, as only one flight imaged them whole: {before:,} earlier and {after:,} later trees."
        stdout_console.print(message.format(**comparison.not_compared), soft_wrap=True)


def print_warnings(survey: Survey) -> None:
    files = defaultdict(list)
    for result in survey.results:
        for warning in result.warnings:
            files[warning].append(result.file)
    for warning, names in files.items():
        print_error(
            f"Warning ({format_truncated_list(names, 1)}): {warning}" if survey.is_set else f"Warning: {warning}",
            "yellow",
        )
    for warning in survey.warnings if survey.results else ():
        print_error(warning, "yellow")


def _print_species(result: Result) -> None:
    inventory, present = result.inventory(), _select_species([result])
    scope = inventory["scope"]
    figures = {name: row for name, row in inventory["species"].items() if name in present}
    total: dict[str, Any] = inventory | {"count": scope["count"], "estimate": result.estimate, "share": None}
    rows = [
        (
            name,
            row["count"],
            _format_estimate(row),
            _format_percent(row["share"]),
            _format_density(row),
            _format_mean(row["crown_m"]),
        )
        for name, row in (*figures.items(), ("Total in the plots" if scope["within_plots"] else "Total", total))
    ]
    _print_table(
        ("Species", "Listed" if result.estimate else "Trees", "Estimate", "Share", "Per ha", "Mean crown (m)"), rows
    )
    if (result.area_ha or result.area_range_ha) and result.ground.gsd_m:
        area, resolution = _format_area_and_density(result)[0], format_measurement(result.ground.gsd_m * 100)
        within = (
            f", of which {format_measurement(scope['area_ha'])} ha are in the plots" if scope["within_plots"] else ""
        )
        stdout_console.print(f"Surveyed: {area} ha at {resolution} cm/px{within}")
    if (vigour := inventory.get("vigour")) and vigour["mean_index"] is not None:
        stdout_console.print(
            f"Canopy cover {format_percent(inventory['canopy_cover'])}, mean {vigour['index']} {vigour['mean_index']}; "
            f"{vigour['small']:,} small and {vigour['pale']:,} pale trees"
        )
    if heights := inventory.get("height_m"):
        stdout_console.print(f"Mean height {heights['mean']} m, top height {heights['top']} m")


def _print_plots(result: Result, named: bool) -> None:
    plots = result.plot_summaries()
    has_estimates = bool(result.plot_count_vectors)
    species = [] if has_estimates else _select_species([result])  # a terminal is too narrow for both
    rows = [
        (
            plot["name"],
            plot["count"],
            _format_estimate(plot),
            plot["checked_patches"] if result.review.checked else None,
            *map(plot["counts"].get, species),
            format_measurement(plot["area_ha"]),
            _format_percent(plot["imaged_share"]),
            _format_density(plot),
            _format_mean(plot.get("height_m")),
        )
        for plot in plots
    ]
    header = (
        "Listed" if has_estimates else "Trees",
        "Estimate",
        "Patches",
        *species,
        "Area (ha)",
        "Imaged",
        "Per ha",
        "Height (m)",
    )
    _print_table((f"Plot in {result.file}" if named else "Plot", *header), rows)
    if result.plots_note:
        stdout_console.print(result.plots_note, soft_wrap=True)


def _print_gaps(result: Result, named: bool) -> None:
    if result.gaps:
        blocks = [(plot.name, result.gaps.plot_figures[plot.index]) for plot in result.plots or () if plot.imaged_ha]
        rows = [
            (
                name,
                gaps["pattern"],
                _format_measurement(gaps["spacing_m"]),
                gaps["count"],
                gaps["uncertain"],
                _format_percent(gaps["stocked_share"], 1),
                gaps["reason"],
            )
            for name, gaps in (*blocks, (result.file if named else "All", result.gaps.figures))
        ]
        _print_table(("Block", "Pattern", "Spacing (m)", "Gaps", "Uncertain", "Stocked", "Note"), rows)


def _select_species(results: Sequence[Result]) -> list[str]:
    """Return every class if there are at most six, and otherwise the classes that have trees."""
    classes = dict.fromkeys(name for result in results for name in result.classes)
    present = {name for result in results for name, count in result.counts.items() if count}
    return [name for name in classes if name in present or len(classes) <= 6]


def _format_density(figures: dict[str, Any]) -> str | None:
    return format_bounds(figures.get("trees_per_ha_range")) or _format_measurement(figures["trees_per_ha"])


def _format_area_and_density(result: Result) -> tuple[str | None, str | None]:
    if result.area_range_ha:
        summary = result.to_summary()
        return format_bounds(summary["image"]["area_range_ha"]), format_bounds(
            summary["inventory"]["trees_per_ha_range"]
        )
    if not result.area_ha:
        return None, None
    prefix = "~" * result.ground.estimated
    return prefix + format_measurement(result.area_ha), prefix + format_measurement(result.inventory()["trees_per_ha"])


def _format_mean(sizes: dict[str, float] | None) -> str | None:
    return format_number(sizes["mean"], 1) if sizes else None


def _format_measurement(value: float | None) -> str | None:
    return None if value is None else format_measurement(value)


def _format_percent(fraction: float | None, digits: int = 0) -> str | None:
    return None if fraction is None else format_percent(fraction, digits)


def _format_estimate(figures: dict[str, Any]) -> str | None:
    if figures["estimate"]:
        return format_interval(figures["estimate"])
    return None if figures["estimated_count"] is None else format_number(figures["estimated_count"])


def _print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table, omitting the columns whose values are all None."""
    if not rows:
        return
    column_indexes = [index for index in range(len(header)) if any(row[index] is not None for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for index in column_indexes:
        table.add_column(
            escape_control_characters(header[index]), justify="right" if index else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(
            *("" if row[index] is None else escape_control_characters(row[index]) for index in column_indexes)
        )
    stdout_console.print(table)
