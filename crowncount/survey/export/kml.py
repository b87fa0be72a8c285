"""A survey as KML or KMZ, for Google Earth and phones."""

import html
import io
import zipfile
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import shapely

from crowncount.names import normalize_name
from crowncount.survey.export import tables
from crowncount.survey.export.picture import get_label_colour
from crowncount.survey.inventory.serialization import table_to_rows
from crowncount.survey.inventory.survey import Survey, get_file_name

_HIDDEN_FIELDS = {"tree", "left", "top", "right", "bottom", "x", "y", "lon", "lat"}
_STANDARD_ICON = "https://maps.google.com/mapfiles/kml/shapes/shaded_dot.png"  # for a .kml, which cannot embed one
_EMBEDDED_ICON = "files/dot.png"
_POINT_STYLE = (
    '<Style id="{id}"><IconStyle><color>ff{colour}</color><scale>0.6</scale>'
    "<Icon><href>{icon}</href></Icon></IconStyle>"
    "<LabelStyle><scale>0</scale></LabelStyle></Style>"
)
_PLOT_STYLE = (
    '<Style id="plot"><LineStyle><width>2</width></LineStyle><PolyStyle><color>20ffffff</color></PolyStyle></Style>'
)


def to_kml(survey: Survey, icon: str = _STANDARD_ICON) -> bytes:
    return "\n".join(_generate_lines(survey.select_georeferenced(), icon)).encode()


def to_kmz(survey: Survey) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("doc.kml"), to_kml(survey, _EMBEDDED_ICON), zipfile.ZIP_DEFLATED)
        archive.writestr(zipfile.ZipInfo(_EMBEDDED_ICON), _draw_icon())
    return content.getvalue()


def _draw_icon() -> bytes:
    """Draw a white dot with a black outline as a PNG. A viewer multiplies it by the colour of each style."""
    pixels = np.zeros((32, 32, 4), np.uint8)
    cv2.circle(pixels, (16, 16), 13, (0, 0, 0, 255), cv2.FILLED, cv2.LINE_AA)
    cv2.circle(pixels, (16, 16), 10, (255, 255, 255, 255), cv2.FILLED, cv2.LINE_AA)
    return cv2.imencode(".png", pixels)[1].tobytes()


def _generate_lines(survey: Survey, icon: str) -> Iterator[str]:
    descriptions = [*survey.warnings, *(f"{file}: Not counted. {reason}" for file, reason in survey.failures or ())]
    for result in survey.results:
        name = f"{get_file_name(result)}: " if survey.is_set else ""
        descriptions.append(
            " ".join([f"{name}{result.count:,} trees listed.", result.basis, result.range_note, *result.warnings])
        )
    yield '<?xml version="1.0" encoding="UTF-8"?>\n<kml xmlns="http://www.opengis.net/kml/2.2"><Document>'
    # A description is HTML inside XML, so its text is escaped twice.
    yield f"<name>Tree survey</name><description>{_escape('<br>'.join(map(_escape, descriptions)))}</description>"
    classes = dict.fromkeys(name for result in survey.results for name in result.classes)
    styles = {name: f"species-{label}" for label, name in enumerate(classes)}
    for label, style in enumerate(styles.values()):
        yield _POINT_STYLE.format(icon=icon, id=style, colour=bytes(get_label_colour(label)[::-1]).hex())
    yield _POINT_STYLE.format(icon=icon, id="gap", colour="2020ff") + _PLOT_STYLE

    yield "<Folder><name>trees</name>"
    for tree in table_to_rows(tables.build_tree_table(survey)):
        yield _format_placemark(f"{tree['species']} {tree['id']}", styles[tree["species"]], tree, _format_point(tree))
    yield "</Folder>"
    if survey.plots:
        yield "<Folder><name>plots</name>"
        table, shapes = tables.build_plot_table(survey)
        for plot, shape in zip(table_to_rows(table), shapes, strict=True):
            yield _format_placemark(plot["plot"], "plot", plot, _format_polygons(shape))
        yield "</Folder>"
    if gaps := tables.build_gap_table(survey):
        yield "<Folder><name>gaps</name>"
        for gap in table_to_rows(gaps):
            yield _format_placemark("uncertain gap" if gap["uncertain"] else "gap", "gap", gap, _format_point(gap))
        yield "</Folder>"
    yield "</Document></kml>"


def _format_placemark(name: str, style: str, row: dict[str, Any], geometry: str) -> str:
    data = "".join(
        f'<Data name="{_escape(field)}"><value>{_escape(value) if isinstance(value, str) else value}</value></Data>'
        for field, value in row.items()
        if value is not None and field not in _HIDDEN_FIELDS
    )
    return (
        f"<Placemark><name>{_escape(name)}</name><styleUrl>#{style}</styleUrl>"
        f"<ExtendedData>{data}</ExtendedData>{geometry}</Placemark>"
    )


def _format_point(row: dict[str, Any]) -> str:
    return f"<Point><coordinates>{row['lon']:.8f},{row['lat']:.8f}</coordinates></Point>"


def _format_polygons(shape: shapely.Geometry) -> str:
    def format_ring(side: str, line: shapely.LinearRing) -> str:
        points = " ".join(f"{(lon + 180) % 360 - 180:.8f},{lat:.8f}" for lon, lat in line.coords)
        return f"<{side}BoundaryIs><LinearRing><coordinates>{points}</coordinates></LinearRing></{side}BoundaryIs>"

    polygons = ""
    for part in shapely.get_parts(shape):
        holes = "".join(format_ring("inner", hole) for hole in part.interiors)
        polygons += f"<Polygon>{format_ring('outer', part.exterior)}{holes}</Polygon>"
    return f"<MultiGeometry>{polygons}</MultiGeometry>"


def _escape(text: str) -> str:
    return html.escape(normalize_name(text))
