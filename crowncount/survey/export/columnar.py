"""The trees of a survey as GeoParquet and FlatGeobuf, each of which holds one table of points.

Such files are often concatenated in a warehouse. So every row names its image, its model and its job, and a column has
the same type in every file, even where it has no values.
"""

import io
import json
from typing import TYPE_CHECKING

import numpy as np
import orjson

from crowncount.survey.export.geopackage import LayerData, build_layers
from crowncount.survey.export.tables import PLOT_FIELD_PREFIX
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.survey import Survey, get_file_name

if TYPE_CHECKING:  # pyarrow is imported on first use, which spares every HTTP process its memory
    import pyarrow as pa

_ARROW_TYPES = {"BOOLEAN": "bool", "INTEGER": "int64", "REAL": "float64", "TEXT": "string"}
_CONSTANT_CHUNK_ROWS = 10_000


def to_geoparquet(survey: Survey) -> bytes:
    """Write GeoParquet 1.1. The file's metadata has the survey's summary and warnings under the key `crowncount`."""
    import pyarrow.parquet

    geometry = {"encoding": "WKB", "geometry_types": ["Point"]}  # no `crs` means longitude and latitude on WGS 84
    metadata = {
        "geo": orjson.dumps({"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": geometry}}),
        "crowncount": orjson.dumps(survey.select_georeferenced().to_dict(Result.to_summary)),
    }
    table = _build_arrow_table(survey).replace_schema_metadata(metadata)
    pyarrow.parquet.write_table(table, buffer := io.BytesIO(), compression="zstd")
    return buffer.getvalue()


def to_flatgeobuf(survey: Survey) -> bytes:
    import pyogrio

    pyogrio.write_arrow(
        _build_arrow_table(survey),
        buffer := io.BytesIO(),
        layer="trees",
        driver="FlatGeobuf",
        geometry_name="geometry",
        geometry_type="Point",
        crs="EPSG:4326",
    )
    return buffer.getvalue()


def _build_arrow_table(survey: Survey) -> pa.Table:
    import pyarrow as pa

    trees, result = next(build_layers(survey)), survey.results[0]
    plot_fields = survey.plots.fields if survey.plots else {}
    all_plot_values = {PLOT_FIELD_PREFIX + name: np.array(values, object) for name, values in plot_fields.items()}
    sql_types = trees.sql_types | LayerData("plots", all_plot_values, ()).sql_types
    columns = {}
    for name, values in trees.table.items():
        if values.dtype == object and sql_types[name] == "TEXT":
            values = np.array([None if value is None else str(value) for value in values], object)
        columns[name] = pa.array(values, _ARROW_TYPES[sql_types[name]], from_pandas=True)  # NaN becomes null

    constants = {"file": get_file_name(result), "model": result.model.reference, "model_sha256": result.model.sha256}
    if survey.job_id:
        constants |= {"job_id": survey.job_id, "metadata": json.dumps(survey.job_metadata or {}, ensure_ascii=False)}
    for name, value in constants.items():
        if name not in columns:  # a set already has `file`
            chunk = pa.repeat(pa.scalar(value, pa.string()), _CONSTANT_CHUNK_ROWS)
            chunk_count = trees.row_count // _CONSTANT_CHUNK_ROWS + 1
            columns[name] = pa.chunked_array([chunk] * chunk_count)[: trees.row_count]  # the chunks share one buffer
    return pa.table(columns | {"geometry": pa.array(trees.wkb, pa.binary())})
