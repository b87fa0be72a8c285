"""The stored format of a survey, which a job writes as a file and a GeoPackage embeds.

It is a zip of NumPy arrays and one JSON file, without pickles, and is specified in docs/reference/outputs.md. Each
version only adds members to the previous one, so one reader opens them all.
"""

import io
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import shapely

from crowncount.engines.model import Model
from crowncount.errors import CrowncountError
from crowncount.survey.geo.ground import Ground
from crowncount.survey.geo.placement import CameraPlacement, MapPlacement
from crowncount.survey.geo.plots import Plots
from crowncount.survey.inventory.report_details import ReportDetails
from crowncount.survey.inventory.result import Result
from crowncount.survey.inventory.survey import Survey, get_file_name
from crowncount.survey.records.grids import CanopyGrid
from crowncount.survey.records.plot_map import PlotMap
from crowncount.survey.records.predictions import SpeciesPredictions
from crowncount.survey.records.review import Review
from crowncount.survey.records.trees import Trees

VERSION = 3
_METADATA_MEMBER = "about.json"
_GROUND_FIELDS = "gsd_xy_m", "pixel_area_m2", "source", "estimated", "crs", "why_unmapped", "placement", "min_scale"
_RESULT_FIELDS = "backend", "options", "width", "height", "area_ha"


def pack_archive(metadata: dict[str, Any], arrays: dict[str, np.ndarray]) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
        archive.writestr(
            _METADATA_MEMBER, orjson.dumps({"version": VERSION} | metadata, option=orjson.OPT_SERIALIZE_NUMPY)
        )
    return content.getvalue()


def unpack_archive(content: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        metadata = orjson.loads(archive[_METADATA_MEMBER])
        if metadata["version"] > VERSION:
            raise CrowncountError("This survey was written by a later release of crowncount. Open it with that one.")
        return metadata, {name: archive[name] for name in archive.files if name != _METADATA_MEMBER}


def to_bytes(survey: Survey) -> bytes:
    arrays: dict[str, np.ndarray] = {}
    images = []
    for result in survey.results:
        index = result.image_index or 0
        arrays |= {f"{index}/{name}": column for name, column in result.detections.to_arrays().items()}
        if result.plot_map:
            arrays |= {f"{index}/plot_trees": result.plot_map.pairs, f"{index}/imaged_ha": result.plot_map.imaged_ha}
        if result.height_grid is not None:
            arrays[f"{index}/height_grid"] = result.height_grid
        if result.canopy_grid:
            arrays[f"{index}/canopy_grid"] = result.canopy_grid.scores
        predictions = None
        if result.predictions:
            predictions, columns = result.predictions.to_stored()
            arrays |= {f"{index}/{name}": column for name, column in columns.items()}
        ground = asdict(result.ground)
        images.append(
            {name: getattr(result, name) for name in _RESULT_FIELDS}
            | {
                "index": index,
                "precision": result.precision,
                "vegetation_index": result.vegetation_index_name,
                "file": get_file_name(result),
                "ground": {name: ground[name] for name in _GROUND_FIELDS},
                "empty": None if result.empty is None else result.empty.wkb_hex,
                "warnings": result.notes,
                "details": result.pictures,
                "predictions": predictions,
                "review": result.review.model_dump(mode="json", exclude_defaults=True),
            }
        )
    first, plots = survey.results[0], survey.plots
    metadata = {
        "model": first.model.to_dict(),
        "least_confidence": first.min_confidence,
        "images": images,
        "is_set": survey.is_set,
        "failures": survey.failures or [],
        "plots": plots
        and [{"name": name, "wkb": shape.wkb_hex} for name, shape in zip(plots.names, plots.shapes, strict=True)],
        "plot_fields": plots.fields if plots else {},
        "plot_warnings": plots.warnings if plots else [],
        "report": survey.report.model_dump(mode="json", exclude_none=True),
    }
    return pack_archive(metadata, arrays)


def from_bytes(content: bytes) -> Survey:
    metadata, arrays = unpack_archive(content)
    is_set = metadata.get("is_set", len(metadata["images"]) + len(metadata["failures"]) > 1)
    model, plots, results = Model(**metadata["model"]), _decode_plots(metadata), []
    by_image: dict[str, dict[str, np.ndarray]] = {}
    for name, array in arrays.items():
        index, _, column = name.partition("/")
        by_image.setdefault(index, {})[column] = array
    for image in metadata["images"]:
        columns, ground, plot_map = by_image[str(image["index"])], _decode_ground(image["ground"]), None
        detections = Trees.from_detections(columns["boxes"], columns["confidences"], columns["labels"])
        if plots and ground.placement:
            size = image["width"], image["height"]
            plot_map = PlotMap(plots, ground.placement, size, columns["imaged_ha"], columns["plot_trees"])
        results.append(
            Result(
                model=model,
                precision=image.get("precision"),
                ground=ground,
                empty=shapely.from_wkb(image.get("empty")),
                detections=replace(
                    detections, **{name: columns[name] for name in detections.to_arrays() if name in columns}
                ),
                min_confidence=metadata["least_confidence"],
                # Version 1 stored this warning, which is now derived from the current plots.
                notes=tuple(note for note in image["warnings"] if not note.startswith("No plot overlaps")),
                plot_map=plot_map,
                vegetation_index_name=image.get("vegetation_index"),
                height_grid=columns.get("height_grid"),
                canopy_grid=CanopyGrid(columns["canopy_grid"]) if "canopy_grid" in columns else None,
                review=Review(**image.get("review", {})),
                file=image["file"] and Path(image["file"]),
                image_index=image["index"] if is_set else None,
                pictures=tuple(image["details"]),
                predictions=image.get("predictions") and SpeciesPredictions.from_stored(image["predictions"], columns),
                **{name: image[name] for name in _RESULT_FIELDS},
            )
        )
    failures = [(file, reason) for file, reason in metadata["failures"]] if is_set else None
    return Survey(results, failures, report=ReportDetails(**metadata.get("report", {})))


def _decode_plots(metadata: dict[str, Any]) -> Plots | None:
    if not metadata["plots"]:
        return None
    names, shapes = zip(*((plot["name"], plot["wkb"]) for plot in metadata["plots"]), strict=True)
    return Plots(
        names, shapely.from_wkb(shapes), metadata.get("plot_fields", {}), tuple(metadata.get("plot_warnings", ()))
    )


def _decode_ground(stored: dict[str, Any]) -> Ground:
    placement = stored["placement"]
    placement_class = CameraPlacement if placement and "lonlat" in placement else MapPlacement
    gsd_xy_m = stored["gsd_xy_m"] and tuple(stored["gsd_xy_m"])
    return replace(Ground(**stored), placement=placement and placement_class(**placement), gsd_xy_m=gsd_xy_m)
