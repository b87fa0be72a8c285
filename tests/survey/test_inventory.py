"""Counts by plot, and the files that they are written to."""

import csv
import io
import json
import shutil
import sqlite3
import subprocess
import zipfile
from contextlib import closing

import numpy as np
import pyogrio
import pytest
import shapely
from affine import Affine
from lxml import etree
from PIL import Image
from pyproj import Transformer

from crowncount import Change
from crowncount.errors import BadInput
from crowncount.survey.detector import BaseDetector
from crowncount.survey.export import formats
from crowncount.survey.export.picture import get_label_colour, write_text
from crowncount.survey.export.saving import save
from crowncount.survey.geo.plots import Plots
from crowncount.survey.inventory.survey import Survey
from tests.support.images import EAST, NORTH, UTM, write_geotiff
from tests.support.models import draw_markers, write_marker_model

TRUE_M2 = 1 / 0.9996**2
# A 128 m x 64 m image whose last 32 m are empty, with a tree every 6.4 m: red in the top half, blue below.
RED, BLUE = ([(x, y) for x in range(32, 960, 64) for y in range(top, top + 320, 64)] for top in (32, 352))
BLOCKS = {
    "West": shapely.box(EAST, NORTH - 64, EAST + 32, NORTH),
    "=Öst, 榆": shapely.box(EAST + 64, NORTH - 32, EAST + 192, NORTH),
    "Far": shapely.box(EAST + 90_000, NORTH, EAST + 90_100, NORTH + 100),
}


def draw_orchard():
    pixels = draw_markers((1280, 640), RED, BLUE)
    pixels[:, 960:] = 0
    return pixels


@pytest.fixture(scope="module")
def raster(tmp_path_factory):
    return write_geotiff(tmp_path_factory.mktemp("orchard") / "orchard.tif", draw_orchard(), nodata=0)


def write_plots(path, crs="EPSG:4326", blocks=BLOCKS, field="Name", **options):
    transform = Transformer.from_crs(UTM, crs, always_xy=True).transform
    shapes = shapely.to_wkb(shapely.transform(list(blocks.values()), transform, interleaved=False))
    pyogrio.raw.write(
        path, shapes, [np.array(list(blocks), object)], [field], geometry_type="Polygon", crs=crs, **options
    )
    return path


@pytest.fixture(scope="module")
def result(marker_detector, raster):
    return marker_detector.detect(
        raster, plots=write_plots(raster.with_name("blocks.geojson")), formats=["jpeg"], scale=1
    )


def test_inventory_of_the_whole_image(result):
    inventory = result.inventory()
    assert result.counts == {"red": 75, "blue": 75}
    assert result.area_ha == pytest.approx(96 * 64 * TRUE_M2 / 1e4)
    assert inventory["trees_per_ha"] == pytest.approx(150 / result.area_ha, abs=0.05)
    assert inventory["species"]["red"]["share"] == 0.5
    assert inventory["crown_m"] == {"mean": 1.6, "median": 1.6, "min": 1.6, "max": 1.6}
    first = min(result.trees, key=lambda tree: tree.box)
    position = Transformer.from_crs("EPSG:4326", UTM, always_xy=True).transform(first.lon, first.lat)
    assert position == pytest.approx((EAST + 3.6, NORTH - 3.6), abs=0.002)


def assert_blocks_counted(result):
    west, east, far = result.plot_summaries()
    assert [plot["name"] for plot in (west, east, far)] == list(BLOCKS)
    assert [plot["counts"] for plot in (west, east, far)] == [
        {"red": 25, "blue": 25},
        {"red": 25, "blue": 0},
        {"red": None, "blue": None},
    ]
    assert [plot["imaged_share"] for plot in (west, east, far)] == pytest.approx([1, 0.25, 0], abs=0.002)
    assert east["area_ha"] == pytest.approx(128 * 32 * TRUE_M2 / 1e4, rel=0.001)
    assert east["trees_per_ha"] == pytest.approx(25 / (32 * 32 * TRUE_M2 / 1e4), rel=0.005)
    assert far["trees_per_ha"] is None


@pytest.mark.parametrize("name", ["a.geojson", "a.gpkg", "a.shp"])
@pytest.mark.parametrize("crs", ["EPSG:4326", UTM, "EPSG:2228"])
def test_plots_in_any_format_and_crs(marker_detector, raster, tmp_path, name, crs):
    path = write_plots(tmp_path / name, crs, field="parcelle")
    assert_blocks_counted(marker_detector.detect(raster, plots=path, scale=1))
    if name == "a.shp":
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for part in tmp_path.glob("a.*"):
                archive.write(part, f"../Blocks/{part.name.upper()}")
            archive.writestr("__MACOSX/._a.shp", "resource fork")
    uploaded = Plots.read(content.getvalue() if name == "a.shp" else path.read_bytes())
    assert_blocks_counted(marker_detector.detect(raster, plots=uploaded, scale=1))


def test_plots_on_a_rotated_raster(marker_detector, tmp_path):
    transform = Affine(0, -0.1, EAST + 128, -0.1, 0, NORTH)
    path = write_geotiff(tmp_path / "a.tif", np.rot90(draw_orchard()), transform=transform, nodata=0)
    assert_blocks_counted(marker_detector.detect(path, plots=write_plots(tmp_path / "a.gpkg"), scale=1))


def test_holes_and_overlaps(marker_detector, raster, tmp_path):
    hole = shapely.box(EAST + 6.4, NORTH - 12.8, EAST + 12.8, NORTH - 6.4)
    blocks = {"ring": BLOCKS["West"].difference(hole), "all": BLOCKS["West"]}
    result = marker_detector.detect(raster, plots=write_plots(tmp_path / "a.gpkg", blocks=blocks), scale=1)
    assert [plot["count"] for plot in result.plot_summaries()] == [49, 50]
    assert result.plots[1].area_ha - result.plots[0].area_ha == pytest.approx(6.4**2 / 1e4, rel=0.002)
    assert "49 too high" in result.warnings[0]


SQUARE = {"type": "Polygon", "coordinates": [[[0, 0], [1, 0], [1, 1], [0, 0]]]}


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"type": "Point", "coordinates": [1, 2]}, "feature 1 is a Point"),
        ({"type": "FeatureCollection", "features": []}, "no features"),
        ({"type": "Feature", "geometry": None}, "no geometry"),
        ({"type": "Polygon", "coordinates": [[[5e5, 4e6], [6e5, 4e6], [6e5, 5e6]]]}, "longitude and then latitude"),
        (SQUARE | {"crs": {"type": "link", "properties": {"href": "crs.wkt"}}}, "not valid GeoJSON"),
        (SQUARE | {"crs": {"type": "name", "properties": {"name": "EPSG:1"}}}, "unknown"),
        ({"type": "Polygon", "coordinates": [[[0, 0], [1, 0], [1, float("inf")]]]}, "finite"),
        ([1, 2], "not valid GeoJSON"),
    ],
)
def test_unusable_plots_name_the_cause(document, cause):
    with pytest.raises(BadInput, match=cause):
        Plots.read(json.dumps(document).encode())


def test_ambiguous_plot_files_name_the_cause(tmp_path):
    write_plots(tmp_path / "a.shp")
    (tmp_path / "a.prj").unlink()
    for layer in ("stands", "blocks"):
        write_plots(tmp_path / "a.gpkg", layer=layer)
    for file, cause in [
        (tmp_path / "a.shp", r"\.prj"),
        ((tmp_path / "a.shp").read_bytes(), r"\.zip"),
        (tmp_path / "a.gpkg", "stands, blocks"),
        (b"<OGRVRTDataSource/>", "not GeoJSON"),
    ]:
        with pytest.raises(BadInput, match=cause):
            Plots.read(file)


def test_plots_elsewhere_or_on_an_unmapped_image_are_reported(marker_detector, raster):
    plots = Plots.read(json.dumps(SQUARE).encode("utf-8-sig"))
    assert "No plot overlaps" in marker_detector.detect(raster, plots=plots).warnings[0]
    with pytest.raises(BadInput, match="cannot be counted by plot"):
        marker_detector.detect(draw_orchard(), plots=plots)


@pytest.mark.parametrize(("name", "counts"), [("a.geojson", [150]), ("a.gpkg", [150, 150, 3, 1])])
def test_ogrinfo_reads_the_maps(result, tmp_path, name, counts):
    if not shutil.which("ogrinfo"):
        pytest.skip("GDAL's ogrinfo is not installed")
    save(result, tmp_path / name)
    info = subprocess.run(["ogrinfo", "-al", tmp_path / name], capture_output=True, text=True, check=True)
    assert [int(line.split()[-1]) for line in info.stdout.splitlines() if line.startswith("Feature Count")] == counts
    assert "WGS 84" in info.stdout and "=Öst, 榆" in info.stdout and "POINT (-116.9" in info.stdout
    assert info.stderr == ""


def test_geopackage_distinguishes_null_count_from_zero(result, tmp_path):
    save(Survey.of_set([("a.tif", result), ("b.jpg", BadInput("It is cut short."))]), tmp_path / "a.gpkg")
    with closing(sqlite3.connect(tmp_path / "a.gpkg")) as database:
        assert database.execute("select count from plots").fetchall() == [(50,), (25,), (None,)]
        assert database.execute("select count, warnings from images").fetchall()[1] == (
            None,
            "Not counted. It is cut short.",
        )


def test_kml_is_well_formed_for_any_species_and_has_icons(result):
    result = result.corrected([Change(op="rename", id=1, species="Oak\ufffe<&\uffff")], "Ann")
    archive = zipfile.ZipFile(io.BytesIO(formats.render_survey(result, "kmz")))
    for content in (formats.render_survey(result, "kml"), archive.read("doc.kml")):
        document = etree.fromstring(content)
        assert document.findtext(".//{*}Placemark/{*}name") == "Oak<& 1"
        (icon,) = {style.findtext("{*}Icon/{*}href") for style in document.iter("{*}IconStyle")}
    assert Image.open(archive.open(icon)).mode == "RGBA"


def test_csv_is_safe_in_a_spreadsheet(result, tmp_path):
    save(result, tmp_path / "a.csv")
    save(result, tmp_path / "a.plots.csv")
    trees, plots = (
        list(csv.DictReader((tmp_path / name).open(encoding="utf-8-sig"))) for name in ("a.csv", "a.plots.csv")
    )
    assert {tree["plot"] for tree in trees} == {"West", "'=Öst, 榆", ""}
    assert all(float(tree["lon"]) < 0 for tree in trees)
    assert [(plot["plot"], plot["count: red"]) for plot in plots] == [("West", "25"), ("'=Öst, 榆", "25"), ("Far", "")]


def test_no_trees_is_a_valid_file_of_every_format(tmp_path):
    with BaseDetector(write_marker_model(tmp_path / "m.onnx")) as detector:
        empty = detector.detect(
            write_geotiff(tmp_path / "a.tif", draw_markers((64, 64))),
            plots=write_plots(tmp_path / "p.gpkg"),
            formats=["jpeg"],
        )
    for format in formats.FORMATS.values():
        save(empty, tmp_path / f"out{format.suffixes[0]}")
    assert [pyogrio.read_info(tmp_path / name, layer=0)["features"] for name in ("out.gpkg", "out.geojson")] == [0, 0]
    assert (tmp_path / "out.csv").read_text().startswith("tree,species,")


def test_the_picture_has_boxes_and_a_legend(result):
    picture = np.asarray(Image.open(io.BytesIO(formats.render_survey(result, "jpeg")))).astype(int)
    assert picture.shape[0] > 640 and picture.shape[1] == 1280
    for label in (0, 1):
        coloured = np.abs(picture - get_label_colour(label)).max(axis=2) < 60
        assert coloured[:640].sum() > 75 * 20 and coloured[640:].sum() > 100


def test_other_scripts_are_drawn_and_not_replaced():
    drawn = set()
    for name in ("榆", "杨", "ё", "ж", "é", "?", "\U000e0001"):
        write_text(canvas := np.zeros((60, 60, 3), np.uint8), name, 5, 45, 40)
        drawn.add(canvas.tobytes())
    assert len(drawn) == 7


def test_save_overwrites_only_an_earlier_result(result, tmp_path, monkeypatch):
    for _ in range(2):
        save(result, tmp_path / "a.gpkg")
    with pytest.raises(BadInput, match="layers of your own"):
        save(result, write_plots(tmp_path / "mine.gpkg", layer="plots"))
    before = (tmp_path / "a.gpkg").read_bytes()

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(BadInput, match="No space"):
        save(result, tmp_path / "a.gpkg")
    assert (tmp_path / "a.gpkg").read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.gpkg", "mine.gpkg"]
