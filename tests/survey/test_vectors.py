"""Vector files as users save them, and files that would take too long to read."""

import io
import json
import sqlite3
import zipfile
from contextlib import closing

import numpy as np
import pyogrio
import pytest
import shapely

from crowncount.errors import BadInput
from crowncount.survey.geo.vectors import read_features

SQUARE = shapely.box(10, 45, 10.001, 45.001)
NAMES = ["Słupsk północ", "Río Ñuble"]


def make_geojson(shapes, rows=None, kind="Feature"):
    features = [
        {"type": kind, "geometry": shape and shapely.geometry.mapping(shape), "properties": row}
        for shape, row in zip(shapes, rows or [None] * len(shapes), strict=True)
    ]
    return json.dumps({"type": "FeatureCollection", "features": features}).encode()


def write_layer(path, shapes, names, **options):
    columns = [np.array(names, object)]
    pyogrio.raw.write(
        path, shapely.to_wkb(shapes), columns, ["name"], crs="EPSG:4326", geometry_type="Polygon", **options
    )
    return path


def make_zip(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


KML = """<?xml version="1.0" encoding="UTF-8"?>
<kml xmlns="http://www.opengis.net/kml/2.2"><Document><name>Estate</name>
<Placemark><name>Gate</name><Point><coordinates>10,45,0</coordinates></Point></Placemark>
<Folder><Placemark><name>Río</name><ExtendedData><Data name="planted"><value>1998</value></Data></ExtendedData>
<Polygon><outerBoundaryIs><LinearRing><coordinates>
  0,0,0 4,0,0 4, 4, 0
  0,4,0 0,0,0
</coordinates></LinearRing></outerBoundaryIs>
<innerBoundaryIs><LinearRing><coordinates>1,1 2,1 2,2 1,2 1,1</coordinates></LinearRing></innerBoundaryIs>
</Polygon></Placemark></Folder></Document></kml>""".encode()


@pytest.mark.parametrize("file", [KML, make_zip("doc.kml", KML)])
def test_kml_and_kmz_polygons_are_read(file):
    features = read_features(file)
    assert features.fields == {"name": ["Río"], "planted": ["1998"]}
    assert shapely.area(features.reproject_shapes("EPSG:4326")).tolist() == [15]
    assert "skipped (number 1)" in features.warnings[0]


def test_kml_external_entities_are_not_resolved(tmp_path):
    (tmp_path / "other").write_text("private")
    entity = f'<!DOCTYPE kml [<!ENTITY other SYSTEM "{(tmp_path / "other").as_uri()}">]><kml '.encode()
    assert read_features(KML.replace(b"<kml ", entity).replace(b"1998", b"&other;")).fields["planted"] == [""]


def test_rows_with_no_geometry_are_skipped_and_named(tmp_path):
    shapes, names = [SQUARE, None, SQUARE], ["a", "b", "c"]
    for file in (
        make_geojson(shapes, [{"name": name} for name in names]),
        write_layer(tmp_path / "a.gpkg", shapes, names),
    ):
        features = read_features(file)
        assert (features.fields["name"], features.numbers, len(features.shapes)) == (["a", "c"], (1, 3), 2)
        assert "skipped (number 2)" in features.warnings[0]


def test_the_case_of_a_geojson_type_does_not_matter():
    assert read_features(make_geojson([SQUARE], [{"name": "West"}], "FEATURE")).fields == {"name": ["West"]}


def test_shapefile_encoding_defaults_to_utf_8(tmp_path):
    write_layer(tmp_path / "a.shp", [SQUARE] * 2, NAMES, encoding="UTF-8")
    (tmp_path / "a.cpg").unlink()
    assert read_features(tmp_path / "a.shp").fields["name"] == NAMES
    write_layer(tmp_path / "b.shp", [SQUARE], ["北区林班"], encoding="GBK")
    assert read_features(tmp_path / "b.shp").fields["name"] == ["北区林班"]
    (tmp_path / "b.cpg").unlink()
    with pytest.raises(BadInput, match=r"\.cpg"):
        read_features(tmp_path / "b.shp")


def test_a_layer_is_chosen_by_name(tmp_path):
    for layer in ("stands", "blocks"):
        write_layer(tmp_path / "a.gpkg", [SQUARE], [layer], layer=layer)
    assert read_features(tmp_path / "a.gpkg", layer="blocks").fields == {"name": ["blocks"]}
    with pytest.raises(BadInput, match="no layer 'trees'"):
        read_features(tmp_path / "a.gpkg", layer="trees")


@pytest.mark.parametrize("table", ["stands", "gpkg_contents", "gpkg_geometry_columns"])
def test_geopackage_views_are_rejected(tmp_path, table):
    path = write_layer(tmp_path / "a.gpkg", [SQUARE], ["a"], layer="stands")
    endless = "WITH RECURSIVE counter(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counter)"
    with closing(sqlite3.connect(path)) as database:
        database.executescript(
            f"CREATE TABLE kept AS SELECT * FROM {table}; DROP TABLE {table};"
            f"CREATE VIEW {table} AS {endless} SELECT kept.* FROM counter, kept;"
        )
    with pytest.raises(BadInput, match="SQL view"):
        read_features(path)


def test_field_count_is_limited_for_many_features():
    features = read_features(
        make_geojson([SQUARE] * 2000, [{f"own {row}": 1, "name": str(row)} for row in range(2000)])
    )
    assert len(features.fields) == 500 and features.fields["name"][-1] == "1999"
    assert "2,001 fields" in features.warnings[0]


def test_nested_and_oversized_properties_become_text():
    fields = read_features(make_geojson([SQUARE], [{"tags": ["é"], "id": 10**30, "year": 1998}])).fields
    assert fields == {"tags": ['["é"]'], "id": [str(10**30)], "year": [1998]}


@pytest.mark.parametrize("count", [40, 1000])
def test_unordered_vertices_are_rejected_and_one_crossing_is_accepted(count):
    with pytest.raises(BadInput, match="feature 2 crosses itself"):
        read_features(make_geojson([SQUARE, shapely.Polygon(np.random.default_rng(0).random((count, 2)))]))
    angles = np.linspace(0, 6, count)[[0, 2, 1, *range(3, count)]]
    crossed = shapely.Polygon(np.column_stack([np.cos(angles), np.sin(angles)]))
    assert not crossed.is_valid and read_features(make_geojson([crossed])).shapes[0] == crossed


@pytest.mark.parametrize(
    ("coordinates", "cause"),
    [
        ("[" * 900 + "1, 2" + "]" * 900, "GeoJSON"),
        ("[" * 100_000 + "]" * 100_000, "GeoJSON"),
        (f"[[[0, 0], [1, 0], [1, {'9' * 400}]]]", "finite"),
        ("[[[0, 0], [1, 0], [1, NaN]]]", "finite"),
        ("[[[0, 0], [1, 0] [1, 1]]]", "line 1, column 53"),
    ],
    ids=range(5),
)
def test_malformed_coordinates_are_rejected_with_the_cause(coordinates, cause):
    with pytest.raises(BadInput, match=cause):
        read_features(f'{{"type": "Polygon", "coordinates": {coordinates}}}'.encode())


@pytest.mark.parametrize(
    "content",
    [
        KML.replace(b"<Polygon>", b"<Polygon>" + b"<gx:drawOrder>1</gx:drawOrder>" * 200),
        KML.replace(b"<Document>", b'<Document xsi:schemaLocation="a b"><atom:author/>'),
        KML.replace(b"<Polygon>", b"<kml:Polygon>").replace(b"</Polygon>", b"</kml:Polygon>"),
        b"\n " + KML,
    ],
    ids=range(4),
)
def test_kml_with_undeclared_prefixes_is_read_unless_truncated(content):
    assert shapely.area(read_features(content).shapes).tolist() == [15]
    with pytest.raises(BadInput, match="not valid KML"):
        read_features(content[:-20])
