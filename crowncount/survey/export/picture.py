"""A result as a JPEG: the image with boxes coloured by species, above a legend."""

import colorsys
import textwrap
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import shapely
import simplejpeg

from crowncount.errors import BadInput
from crowncount.survey.export.numbers import format_measurement
from crowncount.survey.inventory.result import Result

_MAX_SIDE_PX, _MIN_LONG_SIDE_PX = 4096, 1000
# These contrast with foliage, and are distinguishable with colour blindness.
_COLOURS = [(255, 221, 0), (255, 64, 200), (0, 220, 255), (255, 120, 0), (255, 255, 255), (130, 110, 255)]
_TEXT_COLOUR, _BACKGROUND_COLOUR, _WARNING_COLOUR = (240, 240, 240), (28, 32, 36), (255, 190, 120)
_GAP_COLOUR = (255, 32, 32)
_FONT_WEIGHT = 450
Colour = tuple[int, ...]


def get_label_colour(label: int) -> Colour:
    if label < len(_COLOURS):
        return _COLOURS[label]
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.75, 1))


def get_picture_size(width: int, height: int) -> tuple[int, int]:
    scale = min(max(width, height, _MIN_LONG_SIDE_PX), _MAX_SIDE_PX) / max(width, height)
    return max(round(width * scale), 1), max(round(height * scale), 1)


@cache
def _load_cjk_font() -> cv2.FontFace:
    """Load the font for Greek, Chinese, Japanese and Korean. OpenCV falls back to its own for missing glyphs."""
    return cv2.FontFace(str(Path(__file__).with_name("fonts") / "wqy-microhei.ttc"))


def _select_font(text: str) -> cv2.FontFace:
    return cv2.FontFace("sans") if max(text, default="") < "\u0180" else _load_cjk_font()


def write_text(
    canvas: np.ndarray, text: str, left: int, baseline: int, size: int, colour: Colour = _TEXT_COLOUR
) -> int:
    """Draw `text` and return the x coordinate of its end."""
    return cv2.putText(canvas, text, (left, baseline), colour, _select_font(text), size, _FONT_WEIGHT)[0][0]


def draw_boxes(canvas: np.ndarray, boxes: np.ndarray, labels: np.ndarray) -> None:
    """Outline `boxes`, which are in canvas pixels, in the colours of their labels."""
    if not len(boxes):
        return
    median_width = float(np.median(boxes[:, 2] - boxes[:, 0]))
    thickness = int(np.clip(min(median_width / 12, max(canvas.shape) / 500), 1, 6))
    corners = boxes.round().astype(np.int32)[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    if thickness > 1:
        cv2.polylines(canvas, list(corners), True, (0, 0, 0), thickness + 2)
    for label in np.unique(labels).tolist():
        cv2.polylines(canvas, list(corners[labels == label]), True, get_label_colour(label), thickness)


def draw_trees(
    canvas: np.ndarray,
    result: Result,
    min_box_px: int = 0,
    view: np.ndarray | None = None,
    rows: np.ndarray | None = None,
) -> None:
    """Draw crowns as boxes and gaps as rings, on a canvas that shows the box `view`, or else the whole image.

    `rows` selects listed trees. Added trees are drawn as dots, and so are all trees if the median box would be narrower
    than `min_box_px`.
    """
    view = np.array([0, 0, result.width, result.height]) if view is None else view
    trees = result.listed if rows is None else result.listed[rows]
    origin, scale = view[:2], canvas.shape[1::-1] / (view[2:] - view[:2])
    boxes = (trees.boxes - np.tile(origin, 2)) * np.tile(scale, 2)
    median_width = float(np.median(boxes[:, 2] - boxes[:, 0])) if len(boxes) else 0
    dots, radius = np.isnan(trees.confidences) | (median_width < min_box_px), max(round(median_width / 5), 2)
    draw_boxes(canvas, boxes[~dots], trees.labels[~dots])
    points = ((trees.centres[dots] - origin) * scale).astype(int).tolist()
    for point, label in zip(points, trees.labels[dots].tolist(), strict=True):
        cv2.circle(canvas, point, radius, get_label_colour(label), cv2.FILLED, cv2.LINE_AA)
    for point in ((result.gaps.points - origin) * scale).astype(int).tolist() if result.gaps else ():
        cv2.circle(canvas, point, radius + 2, _GAP_COLOUR, max(radius // 2, 2), cv2.LINE_AA)


def to_jpeg(result: Result) -> bytes:
    if result.preview is None:
        raise BadInput("This result kept no copy of its image. Detect with formats=['jpeg'].")
    size = get_picture_size(result.width, result.height)
    canvas = cv2.resize(result.preview, size)
    scale = np.divide(size, (result.width, result.height))
    text_size = max(size) // 60
    draw_trees(canvas, result)
    for plot in result.plots or ():
        if plot.imaged_ha and result.plot_map:
            shape = shapely.transform(result.plot_map.outlines[plot.index], lambda points: points * scale)
            _draw_plot(canvas, shape, f"{plot.name}: {len(plot.trees):,}", text_size)
    width = max(size[0], text_size * 36)
    canvas = cv2.copyMakeBorder(canvas, 0, 0, 0, width - size[0], cv2.BORDER_CONSTANT, value=_BACKGROUND_COLOUR)
    return simplejpeg.encode_jpeg(
        np.vstack([canvas, _draw_legend(result, width, text_size)]), 88, colorsubsampling="444"
    )


def _draw_plot(canvas: np.ndarray, shape: shapely.Geometry, caption: str, size: int) -> None:
    visible = shapely.intersection(shape, shapely.box(0, 0, *canvas.shape[1::-1]))
    if not visible.area:
        return
    rings = [shapely.get_coordinates(ring).astype(np.int32) for ring in shapely.get_rings(shapely.get_parts(visible))]
    cv2.polylines(canvas, rings, True, _TEXT_COLOUR, max(size // 8, 2), cv2.LINE_AA)
    centre, width = visible.point_on_surface(), _measure_text_width(caption, size)
    left, baseline = int(centre.x - width / 2), int(centre.y)
    cv2.rectangle(
        canvas,
        (left - 4, baseline - size - 2),
        (left + width + 4, baseline + size // 3),
        _BACKGROUND_COLOUR,
        cv2.FILLED,
    )
    write_text(canvas, caption, left, baseline, size)


def _measure_text_width(text: str, size: int) -> int:
    return cv2.getTextSize((0, 0), text, (0, 0), _select_font(text), size, _FONT_WEIGHT)[2]


def _draw_legend(result: Result, width: int, size: int) -> np.ndarray:
    heading = f"Trees listed: {result.count:,}"
    if result.area_range_ha:
        heading += " on {} to {} ha".format(*map(format_measurement, result.area_range_ha))
    elif result.area_ha:
        prefix = "about " if result.ground.estimated else ""
        heading += f" on {prefix}{format_measurement(result.area_ha)} ha"
        if not result.estimate:  # otherwise the density is that of the estimate, which `basis` gives
            heading += f", {prefix}{format_measurement(result.inventory()['trees_per_ha'])} per ha"
    entries = [(label, f"{name}: {count:,}") for label, (name, count) in enumerate(result.counts.items()) if count]
    rows = _wrap_entries(entries, width - size, size)
    notes = [
        line
        for note in (result.basis, result.range_note, *result.warnings)
        for line in textwrap.wrap(note, int(width / size * 1.7))
    ]
    line_height = size * 3 // 2
    legend = np.full((line_height * (1 + len(rows) + len(notes)) + size, width, 3), _BACKGROUND_COLOUR, np.uint8)
    baselines = iter(range(line_height, len(legend) + line_height, line_height))
    write_text(legend, heading, size, next(baselines), size)
    for row, baseline in zip(rows, baselines, strict=False):
        for left, label, text in row:
            cv2.rectangle(
                legend, (left, baseline - size * 4 // 5), (left + size * 4 // 5, baseline), get_label_colour(label), -1
            )
            write_text(legend, text, left + size * 5 // 4, baseline, size)
    for note, baseline in zip(notes, baselines, strict=False):
        write_text(legend, note, size, baseline, size, _WARNING_COLOUR)
    return legend


def _wrap_entries(entries: Sequence[tuple[int, str]], width: int, size: int) -> list[list[tuple[int, int, str]]]:
    rows: list[list[tuple[int, int, str]]] = []
    left = width
    for label, text in entries:
        entry_width = _measure_text_width(text, size) + 3 * size
        if left + entry_width > width:
            rows.append([])
            left = size
        rows[-1].append((left, label, text))
        left += entry_width
    return rows
