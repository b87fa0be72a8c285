"""Reads a raster's position from its transform or control points, and its CRS from the file or a .prj sidecar."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from affine import Affine
from pyproj import CRS
from pyproj.exceptions import CRSError
from rasterio.io import DatasetReader

from crowncount.errors import BadInput
from crowncount.survey.geo.ground import Ground, measure_raster_ground
from crowncount.survey.imagery.gdal_file import RasterFile

_MAX_RESIDUAL = 0.01  # of a control point, as a fraction of the raster's diagonal
_NO_CRS = "The raster has a position, but no coordinate reference system (CRS) to read it in. Put its .prj beside it."


def read_ground(dataset: DatasetReader, file: RasterFile) -> Ground:
    crs, transform = dataset.crs, dataset.transform
    if transform.is_identity and dataset.gcps[0]:
        crs, transform = dataset.gcps[1], _fit_control_points(dataset)
        if transform is None:
            reason = "its control points are too few, or fit no even grid"
            warning = f"The raster cannot be placed or measured: {reason}. Warp it in a GIS first."
            return Ground(why_unmapped=reason, warnings=(warning,))
    wkt = crs.to_wkt() if crs else _read_sidecar_wkt(file)
    ground = measure_raster_ground(wkt, transform, dataset.width, dataset.height)
    return ground if wkt or transform.is_identity else replace(ground, warnings=(_NO_CRS,))


def _fit_control_points(dataset: DatasetReader) -> Affine | None:
    """Return the least-squares affine transform of the control points, or None if its residuals are too large."""
    pixels = np.array([(point.col, point.row, 1) for point in dataset.gcps[0]])
    coordinates = np.array([(point.x, point.y) for point in dataset.gcps[0]])
    if not (np.isfinite(pixels).all() and np.isfinite(coordinates).all()):
        return None
    terms, _, rank, _ = np.linalg.lstsq(pixels, coordinates)
    transform = Affine(*terms.T.ravel())
    if rank < 3 or transform.is_degenerate:
        return None
    residuals_px = np.linalg.norm((pixels @ terms - coordinates) @ np.linalg.inv(terms[:2]), axis=1)
    return transform if residuals_px.max() <= _MAX_RESIDUAL * np.hypot(dataset.width, dataset.height) else None


def _read_sidecar_wkt(file: RasterFile) -> str | None:
    """Return the CRS in the .prj sidecar, if any. GDAL reads a world file, but not its .prj."""
    if not isinstance(file, Path):
        return None
    for sidecar in (file.with_suffix(".prj"), file.with_suffix(".PRJ")):
        if sidecar.is_file():
            try:
                return CRS.from_wkt(sidecar.read_text("utf-8-sig", errors="replace")).to_wkt()
            except CRSError as error:
                raise BadInput(f"{sidecar.name}, beside the raster, is not a coordinate reference system.") from error
    return None
