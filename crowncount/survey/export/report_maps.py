"""The maps of a report: a JPEG of part of the image with its trees, and the data for an SVG overlay."""

import base64
import math
from typing import Any

import cv2
import numpy as np
import shapely
import simplejpeg

from crowncount.survey.export.picture import draw_trees
from crowncount.survey.geo.placement import WGS84
from crowncount.survey.inventory.result import Result
from crowncount.survey.records.plot_map import PlotCount

_NO_DATA_COLOUR, _GROUND_COLOUR = (255, 255, 255), (70, 84, 70)
_PLOT_MARGIN = 0.05  # shown around a plot, as a fraction of its longer side
_MIN_ASPECT_RATIO = 0.6  # of a map's width to its height, which leaves space for the scale bar


def build_map(result: Result, side_px: int, plot: PlotCount | None = None) -> dict[str, Any]:
    """Build the map of the whole image, or of one plot. Without a preview, the trees are drawn on a plain colour."""
    extent = shapely.box(0, 0, result.width, result.height)
    box = np.array(extent.bounds)
    if plot:
        bounds = np.array(result.get_plot_region(plot.index).bounds)
        margin = _PLOT_MARGIN * (bounds[2:] - bounds[:2]).max()
        box = (bounds + margin * np.array([-1, -1, 1, 1])).clip(0, np.tile(box[2:], 2))
    scale = side_px / (box[2:] - box[:2]).max()
    size = np.maximum(np.rint((box[2:] - box[:2]) * scale), 1).astype(int).tolist()

    def extract_rings(shape: shapely.Geometry) -> list[np.ndarray]:
        polygons = shapely.get_parts(shape.intersection(shapely.box(*box)))
        return [(shapely.get_coordinates(ring) - box[:2]) * scale for ring in shapely.get_rings(polygons)]

    def format_path(shape: shapely.Geometry) -> str:
        return " ".join("M" + " ".join(f"{x:.0f},{y:.0f}" for x, y in ring) + "Z" for ring in extract_rings(shape))

    canvas = _crop_preview(result, box, size)
    if result.empty is not None and (rings := extract_rings(result.empty)):
        cv2.fillPoly(canvas, [ring.round().astype(np.int32) for ring in rings], _NO_DATA_COLOUR)
    draw_trees(canvas, result, min_box_px=side_px // 12, view=box, rows=plot.trees if plot else None)
    outlines = []
    for shown in [plot] if plot else result.plots or ():
        if shown.imaged_ha and result.plot_map:
            outline = result.plot_map.outlines[shown.index]
            polygons = [part for part in shapely.get_parts(outline.intersection(extent)) if part.area]
            centre = shapely.get_coordinates(shapely.maximum_inscribed_circle(shapely.MultiPolygon(polygons)))[0]
            outlines.append({"name": shown.name, "path": format_path(outline), "label": (centre - box[:2]) * scale})
    return {
        "size": size,
        "width": max(size[0], _MIN_ASPECT_RATIO * size[1]),
        "unit": side_px / 100,
        "origin": box[:2],
        "scale": scale,
        "jpeg": base64.b64encode(simplejpeg.encode_jpeg(canvas, 82, colorsubsampling="444")).decode(),
        "plots": outlines,
        "checked": [path for patch in result.review.checked if (path := format_path(patch.shape))],
        "bar": _build_scale_bar(result, max(size[0], _MIN_ASPECT_RATIO * size[1]), scale),
        "north_deg": _measure_north_deg(result),
    }


def _crop_preview(result: Result, box: np.ndarray, size: list[int]) -> np.ndarray:
    if result.preview is None:
        return np.full((size[1], size[0], 3), _GROUND_COLOUR, np.uint8)
    preview_scale = np.divide(result.preview.shape[1::-1], (result.width, result.height))
    start, extent = box[:2] * preview_scale, (box[2:] - box[:2]) * preview_scale
    if extent[0] >= size[0]:
        (left, top), (width, height) = start.astype(int), np.ceil(extent).astype(int)
        return cv2.resize(result.preview[top : top + height, left : left + width], size, interpolation=cv2.INTER_AREA)
    # When enlarging, a crop at whole pixels would shift the image visibly against the trees.
    step = extent / size
    to_preview = np.column_stack([np.diag(step), start + step / 2 - 0.5])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(result.preview, to_preview, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _build_scale_bar(result: Result, map_width_px: float, scale: float) -> dict[str, Any] | None:
    """Choose a round length of up to a fifth of the map's width."""
    if not (result.ground.gsd_xy_m and result.ground.pixel_area_m2):
        return None
    metres_per_px = result.ground.gsd_xy_m[0] / scale
    max_length_m = map_width_px * metres_per_px / 5
    power = 10 ** math.floor(math.log10(max_length_m))
    length_m = max(step * power for step in (1, 2, 5) if step * power <= max_length_m * 1.001)
    return {"text": f"{length_m:,g} m", "width": length_m / metres_per_px}


def _measure_north_deg(result: Result) -> float | None:
    """Return the direction of north, clockwise from the top of the image."""
    if (placement := result.ground.placement) is None:
        return None
    centre = np.array([[result.width / 2, result.height / 2]])
    lon, lat = placement.to_lonlat(centre)[0]
    lon, lat, _ = WGS84.fwd(lon, lat, 0, 1)
    right, down = (placement.to_pixels(np.array([[lon, lat]])) - centre)[0]
    return round(math.degrees(math.atan2(right, -down)), 1)
