"""Surveys as files: one table of formats for HTTP, the command line and the Python API."""

from collections.abc import Callable
from typing import NamedTuple

import orjson

from crowncount.errors import BadInput
from crowncount.survey.export import tables
from crowncount.survey.export.columnar import to_flatgeobuf, to_geoparquet
from crowncount.survey.export.geopackage import to_geopackage
from crowncount.survey.export.kml import to_kml, to_kmz
from crowncount.survey.export.picture import to_jpeg
from crowncount.survey.export.report import to_html
from crowncount.survey.geo.ground import Ground
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.serialization import table_to_rows
from crowncount.survey.inventory.survey import Survey


def to_geojson(survey: Survey) -> bytes:
    survey = survey.select_georeferenced()
    features = tables.build_point_features(table_to_rows(tables.build_tree_table(survey)))
    return orjson.dumps(
        {"type": "FeatureCollection", "features": features, "survey": survey.to_dict(Result.to_summary)}
    )


class OutputFormat(NamedTuple):
    suffixes: tuple[str, ...]
    media_type: str
    render: Callable[[Survey], bytes]
    is_map: bool = False
    shows_image: bool = False


_CSV = "text/csv; charset=utf-8"
FORMATS = {
    "json": OutputFormat((".json",), "application/json", lambda survey: orjson.dumps(survey.to_dict(Result.to_dict))),
    "geojson": OutputFormat((".geojson",), "application/geo+json", to_geojson, is_map=True),
    "gpkg": OutputFormat((".gpkg",), "application/geopackage+sqlite3", to_geopackage, is_map=True),
    "plots_csv": OutputFormat(
        (".plots.csv",), _CSV, lambda survey: tables.table_to_csv(tables.build_plot_table(survey)[0])
    ),
    "csv": OutputFormat((".csv",), _CSV, lambda survey: tables.table_to_csv(tables.build_tree_table(survey))),
    "jpeg": OutputFormat((".jpg", ".jpeg"), "image/jpeg", lambda survey: to_jpeg(survey.results[0]), shows_image=True),
    "html": OutputFormat((".html", ".htm"), "text/html; charset=utf-8", to_html, shows_image=True),
    "kml": OutputFormat((".kml",), "application/vnd.google-earth.kml+xml", to_kml, is_map=True),
    "kmz": OutputFormat((".kmz",), "application/vnd.google-earth.kmz", to_kmz, is_map=True),
    "parquet": OutputFormat((".parquet", ".geoparquet"), "application/vnd.apache.parquet", to_geoparquet, is_map=True),
    "fgb": OutputFormat((".fgb",), "application/vnd.flatgeobuf", to_flatgeobuf, is_map=True),
}


def get_format(name: str) -> OutputFormat:
    if name not in FORMATS:
        raise BadInput(f"There is no format '{name}'. The formats are {', '.join(FORMATS)}.")
    return FORMATS[name]


def check_format_supported(format: str, ground: Ground, has_plots: bool) -> None:
    if get_format(format).is_map and ground.placement is None:
        raise BadInput(f"The {format} format needs coordinates, and the image has none: {ground.why_unmapped}.")
    if format == "plots_csv" and not has_plots:
        raise BadInput("A table of plots needs `plots`. Supply their polygons.")


def prepare_survey(results: Result | Survey, format: str) -> Survey:
    """Return `results` as a `Survey`, or raise BadInput if it cannot be written in `format`."""
    survey = Survey.from_results(results)
    check_format_supported(format, survey.select_georeferenced().results[0].ground, survey.plots is not None)
    return survey


def render_survey(results: Result | Survey, format: str) -> bytes:
    return get_format(format).render(prepare_survey(results, format))
