"""A comparison of two surveys as a file."""

from pathlib import Path

import orjson

from crowncount.errors import BadInput
from crowncount.survey.comparison.comparison import Comparison
from crowncount.survey.export import tables
from crowncount.survey.export.geopackage import LayerData, encode_points, write_layers

COMPARISON_FORMATS = "json", "geojson", "csv", "plots_csv"


def render_comparison(comparison: Comparison, format: str) -> bytes:
    if format == "json":
        return orjson.dumps(comparison.to_dict())
    if format == "csv":
        return tables.table_to_csv(comparison.columns)
    if format == "geojson":
        features = tables.build_point_features(comparison.trees)
        return orjson.dumps({"type": "FeatureCollection", "features": features, "comparison": comparison.to_summary()})
    if not comparison.plots:
        raise BadInput("A table of plots needs a survey that has `plots`.")
    rows = [
        {"plot": plot["name"], **plot["counts"], **{name: plot[name] for name in comparison.changes}}
        for plot in comparison.plots
    ]
    return tables.table_to_csv(tables.rows_to_table(rows))


def write_comparison_geopackage(comparison: Comparison, path: Path) -> None:
    """Write a new GeoPackage with the one layer `changes`."""
    write_layers([LayerData("changes", comparison.columns, ("id",), "Point", encode_points(comparison.columns))], path)
