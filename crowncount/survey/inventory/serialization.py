"""A result's trees and figures as plain data, in the schema of the HTTP response."""

from dataclasses import asdict
from typing import Any

import numpy as np

from crowncount.survey.checking.estimate import CountEstimate
from crowncount.survey.inventory.statistics import SurveyStatistics
from crowncount.survey.records.plot_map import PlotCount

_TOP_TREES_PER_HA = 100


def build_tree_columns(record: SurveyStatistics, rows: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return the known fields of `Tree` as arrays. Every output format is written from these columns."""
    trees = record.listed if rows is None else record.listed[rows]
    table = {
        "id": trees.ids,
        "species": np.array(record.classes, object)[trees.labels],
        "confidence": trees.confidences.round(4),
        "box": trees.boxes.round(2),
    }
    if record.ground.to_lonlat:
        table["lon"], table["lat"] = record.ground.to_lonlat(trees.centres).round(8).T
    if (widths_m := record.measure_widths_m(trees.boxes)) is not None:
        table["crown_m"] = widths_m.round(2)
    if record.heights_m is not None:
        table["height_m"] = trees.heights_m.round(1)
    if record.plot_map:
        table["plot"] = record.plot_names if rows is None else record.plot_names[rows]
    if (probabilities := record.species_probabilities) is not None:
        table["species_probability"] = (probabilities if rows is None else probabilities[rows]).round(3)
    if vigour := record.vigour:
        selection = slice(None) if rows is None else rows
        table["crown_area_m2"] = trees.crown_areas_m2.round(2)
        table["vegetation_index"] = trees.vegetation_indexes.round(3)
        table["size_rank"], table["vigour_rank"] = vigour.size_ranks[selection], vigour.vigour_ranks[selection]
        table["weakness"] = vigour.get_weaknesses(selection)
    return table


def summarize_result(result: SurveyStatistics) -> dict[str, Any]:
    model, ground = result.model, result.ground
    summary: dict[str, Any] = {
        "model": {
            "name": model.name,
            "version": model.version,
            "sha256": model.sha256,
            "backend": result.backend,
            "precision": result.precision,
        },
        "options": result.options,
        "image": {
            "width": result.width,
            "height": result.height,
            "gsd_m": ground.gsd_m and float(f"{ground.gsd_m:.4g}" if ground.source != "option" else ground.gsd_m),
            "gsd_source": ground.source,
            "estimated": ground.estimated,
            "crs": ground.crs,
            "area_ha": result.area_ha and float(f"{result.area_ha:.6g}"),
        },
        "count": result.count,
        "counts": result.counts,
        "estimate": result.estimate,
        "plausible_range": result.plausible_range,
        "basis": result.basis,
        "inventory": summarize_inventory(result, None),
        "warnings": result.warnings,
    }
    if result.area_range_ha:
        low, high = (float(f"{area_ha:.3g}") for area_ha in result.area_range_ha)
        summary["image"]["area_range_ha"] = {"low": low, "high": high}
    if result.predictions:
        summary["classifier"] = {
            "species": list(result.predictions.species),
            "examples": result.predictions.example_count,
        }
    if result.plots is not None:
        summary["plots"] = [summarize_plot(result, plot) for plot in result.plots]
        summary["plots_note"] = result.plots_note or None
    return summary


def summarize_plot(result: SurveyStatistics, plot: PlotCount) -> dict[str, Any]:
    """Summarize one plot. If it was not imaged its count is None, because zero would mean that it has no trees."""
    inventory, estimate = summarize_inventory(result, plot), _get_estimate(result, plot)
    return {
        "name": plot.name,
        "fields": plot.fields,
        "area_ha": round(plot.area_ha, 6),
        "imaged_ha": round(plot.imaged_ha, 6),
        "imaged_share": round(plot.imaged_ha / plot.area_ha, 4),
        "count": len(plot.trees) if plot.imaged_ha else None,
        "counts": {name: species["count"] for name, species in inventory["species"].items()},
        "estimate": asdict(estimate.total) if estimate else None,
        "plausible_range": result.get_plausible_range(len(plot.trees)) if plot.imaged_ha and not estimate else None,
        "checked_patches": result.estimates.plot_patch_counts.get(plot.index, 0),
        "basis": result.estimates.describe_plot(plot),
        **inventory,
    }


def summarize_inventory(result: SurveyStatistics, plot: PlotCount | None) -> dict[str, Any]:
    """Summarize the survey or one plot. Densities and shares use the estimated counts, if any, and else the listed.

    An estimate for a survey with plots is of the ground within them, so every other figure is then of that ground too.
    """
    estimate, within_plots = _get_estimate(result, plot), bool(result.estimates.site and result.plot_map)
    rows: np.ndarray | slice
    area_ha: float | None
    if plot:
        rows, area_ha, estimated = plot.trees, plot.imaged_ha, result.plot_count_vectors.get(plot.index)
    else:
        rows, area_ha = (result.site_rows, result.site_area_ha) if within_plots else (slice(None), result.area_ha)
        estimated = estimate.count_vector if estimate else None
    labels, crowns_m = result.labels[rows], None if result.crowns_m is None else result.crowns_m[rows]
    listed_counts = result.count_by_species(labels)
    total = len(labels) if estimated is None else int(estimated[0])
    species_estimated = estimated is not None and result.has_species_estimates
    species_counts = (
        estimated[1:].tolist() if estimated is not None and species_estimated else [*listed_counts.values()]
    )
    species_total = total if species_estimated else len(labels)

    def summarize_density(count: int, is_estimated: bool, crowns_m: np.ndarray | None) -> dict[str, Any]:
        density: dict[str, Any] = {"trees_per_ha": round(count / area_ha, 1) if area_ha else None}
        if result.area_range_ha and (largest_ha := _get_largest_area_ha(result, plot, within_plots)):
            low, ratio = count / largest_ha, result.area_range_ha[1] / result.area_range_ha[0]
            density = {
                "trees_per_ha": None,
                "trees_per_ha_range": {"low": round(low, 1), "high": round(low * ratio, 1)},
            }
        return {
            "estimated_count": count if is_estimated else None,
            **density,
            "crown_m": _summarize_sizes(crowns_m),
        }

    species = {
        name: {
            "count": listed_count if plot is None or plot.imaged_ha else None,
            "estimate": asdict(estimate.species[label]) if estimate and species_estimated else None,
            "share": round(species_counts[label] / species_total, 4) if species_total else None,
        }
        | summarize_density(
            species_counts[label],
            species_estimated,
            crowns_m[labels == label] if listed_count and crowns_m is not None else None,
        )
        for label, (name, listed_count) in enumerate(listed_counts.items())
    }
    inventory = summarize_density(total, estimated is not None, crowns_m) | {"species": species}
    if plot is None:
        inventory["scope"] = {
            "within_plots": within_plots,
            "area_ha": area_ha and float(f"{area_ha:.6g}"),
            "count": len(labels),
        }
    if result.heights_m is not None:
        inventory["height_m"] = _summarize_heights(result.heights_m[rows], area_ha or 0)
    if result.vigour:  # a photo's cover is a ratio of areas, so it holds whatever the canopy's height
        covered_ha = _get_largest_area_ha(result, plot, within_plots) if result.area_range_ha else area_ha
        inventory |= result.vigour.summarize_trees(result, rows, covered_ha)
    if result.gaps:
        inventory["gaps"] = result.gaps.figures if plot is None else result.gaps.plot_figures[plot.index]
    return inventory


def _get_largest_area_ha(result: SurveyStatistics, plot: PlotCount | None, within_plots: bool) -> float:
    """Return the area that a photo's counted trees stand on if its canopy is level with the take-off point."""
    assert result.area_range_ha
    if plot:
        return plot.imaged_ha
    return result.area_range_ha[1] * (result.site.area / result.imaged.area if within_plots else 1)


def column_to_list(column: np.ndarray) -> list[Any]:
    """Convert an array to a list, with None in place of NaN."""
    if column.dtype.kind == "f" and (is_nan := np.isnan(column)).any():
        return np.where(is_nan, None, column).tolist()  # type: ignore[call-overload]
    return column.tolist()


def table_to_rows(table: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    return [dict(zip(table, row)) for row in zip(*map(column_to_list, table.values()))]  # noqa: B905 (strict is slower)


def _get_estimate(result: SurveyStatistics, plot: PlotCount | None) -> CountEstimate | None:
    return result.estimates.site if plot is None else result.estimates.plots.get(plot.index)


def _summarize_sizes(crowns_m: np.ndarray | None) -> dict[str, float] | None:
    if crowns_m is None or not len(ordered := np.sort(crowns_m[crowns_m > 0])):
        return None
    middle = len(ordered) // 2
    sizes = ordered.mean(), (ordered[middle] + ordered[-1 - middle]) / 2, ordered[0], ordered[-1]
    return {name: round(float(size), 2) for name, size in zip(("mean", "median", "min", "max"), sizes, strict=True)}


def _summarize_heights(heights_m: np.ndarray, area_ha: float) -> dict[str, float] | None:
    """Return the mean height and the top height, which is the mean of the 100 tallest trees per hectare."""
    if not len(ordered := np.sort(heights_m[~np.isnan(heights_m)])):
        return None
    tallest = ordered[-max(round(_TOP_TREES_PER_HA * area_ha), 1) :]
    return {"mean": round(float(ordered.mean()), 1), "top": round(float(tallest.mean()), 1)}
