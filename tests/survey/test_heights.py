"""Tree heights from a canopy height model."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from pyproj import Transformer
from rasterio.vrt import WarpedVRT

from crowncount import BadInput, Change, open_survey, save
from loadtest.sites import cut_tiles
from tests.support.images import EAST, NORTH, write_geotiff
from tests.support.models import draw_markers
from tests.support.surveys import make_plots
from tests.survey.test_drone import LAT, LON, make_photo

CORNERS = [(96, 96), (296, 96), (496, 496)]


@pytest.fixture(scope="module")
def raster(tmp_path_factory):
    return write_geotiff(tmp_path_factory.mktemp("heights") / "a.tif", draw_markers((640, 640), CORNERS))


def write_chm(path, gsd_m=1.0, offset=0.0, width_m=64, **profile):
    """Write a canopy height model with trees of 20, 10 and 1 m, each 4 m wide."""
    heights = np.zeros((round(64 / gsd_m), round(width_m / gsd_m), 1), np.float32)
    for (x, y), height in zip(CORNERS, (20, 10, 1), strict=True):
        left, top, right, bottom = (np.array([x - 16, y - 16, x + 24, y + 24]) / 10 / gsd_m).round().astype(int)
        heights[top:bottom, left:right] = height
    return write_geotiff(path, heights + offset, gsd_m, **profile)


def get_heights(result):
    return [tree.height_m for tree in sorted(result.trees, key=lambda tree: tree.box)]


@pytest.mark.parametrize(("gsd_m", "crs"), [(1, None), (0.04, None), (0.5, "EPSG:4326")])
def test_any_crs_and_resolution_gives_the_same_heights(marker_detector, raster, tmp_path, gsd_m, crs):
    path = write_chm(tmp_path / "chm.tif", gsd_m)
    if crs:
        with rasterio.open(path) as file, WarpedVRT(file, crs=crs) as warped:
            path = write_geotiff(tmp_path / "b.tif", warped.read(1)[..., None], crs=crs, transform=warped.transform)
    assert get_heights(marker_detector.detect(raster, heights=path)) == [20, 10, 1]


def test_shrubs_are_dropped_and_plots_get_their_heights(marker_detector, raster, tmp_path):
    result = marker_detector.detect(raster, heights=write_chm(tmp_path / "chm.tif"), min_height_m=2)
    (plot,) = result.with_plots(make_plots(result, strip=(90, 95, 310, 104))).plot_summaries()
    assert get_heights(result) == [20, 10] and plot["height_m"] == {"mean": 15, "top": 20}


def test_uncovered_trees_are_retained_with_a_warning(marker_detector, raster, tmp_path):
    result = marker_detector.detect(raster, heights=write_chm(tmp_path / "chm.tif", width_m=40), min_height_m=2)
    assert get_heights(result) == [20, 10, None] and "does not cover every tree" in result.warnings[0]


@pytest.mark.parametrize("offset", [12, 850, -30])
def test_heights_above_sea_level_are_refused(marker_detector, raster, tmp_path, offset):
    with pytest.raises(BadInput, match=r"above sea level.*Supply a canopy height model"):
        marker_detector.detect(raster, heights=write_chm(tmp_path / "dsm.tif", offset=offset))


def test_invalid_heights_input_is_rejected_with_its_cause(marker_detector, raster, tmp_path):
    for options, cause in [
        ({"heights": raster}, "it is a picture"),
        ({"heights": tmp_path / "none.tif"}, "is missing"),
        ({"heights": write_chm(tmp_path / "a.tif", crs=None)}, "no coordinate reference system"),
        ({"heights": write_chm(tmp_path / "b.tif", crs="EPSG:32612")}, "covers none"),
        ({"min_height_m": 2}, "needs `heights`"),
    ]:
        with pytest.raises(BadInput, match=cause):
            marker_detector.detect(raster, **options)


def test_masked_ground_has_no_height(marker_detector, raster, tmp_path):
    with rasterio.open(path := write_chm(tmp_path / "chm.tif"), "r+") as file:
        file.write_mask(np.tile(np.arange(64) < 40, (64, 1)))
    assert get_heights(marker_detector.detect(raster, heights=path)) == [20, 10, None]


def scale_chm(path, factor, unit=None, dtype="float32", **profile):
    with rasterio.open(write_chm(path)) as file:
        values = (file.read(1)[..., None] * factor).astype(dtype)
    with rasterio.open(write_geotiff(path, values, 1, **profile), "r+") as file:
        file.units = [unit]
    return path


@pytest.mark.parametrize(
    ("unit", "factor"),
    [
        ("ftUS", 3.2808),
        ("Foot_US", 3.2808),
        ("US survey foot", 3.2808),
        ("feet", 3.2808),
        ("dm", 10),
        ("Centimeters", 100),
    ],
)
def test_declared_units_are_converted(marker_detector, raster, tmp_path, unit, factor):
    result = marker_detector.detect(raster, heights=scale_chm(tmp_path / "chm.tif", factor, unit))
    assert get_heights(result) == [20, 10, 1] and not result.warnings


def test_ambiguous_units_need_the_option(marker_detector, raster, tmp_path):
    utm_in_feet = {
        "crs": "+proj=utm +zone=11 +datum=WGS84 +units=us-ft",
        "transform": Affine.scale(3937 / 1200) @ Affine(1, 0, EAST, 0, -1, NORTH),
    }
    for path, unit in [
        (scale_chm(tmp_path / "a.tif", 3.2808, **utm_in_feet), "ft"),
        (scale_chm(tmp_path / "b.tif", 100, dtype="uint16"), "cm"),
        (scale_chm(tmp_path / "c.tif", 10, "cubits"), "dm"),
        (scale_chm(tmp_path / "chm_ft.tif", 3.2808), "ft"),
    ]:
        with pytest.raises(BadInput, match="`heights_unit`"):
            marker_detector.detect(raster, heights=path)
        assert get_heights(marker_detector.detect(raster, heights=path, heights_unit=unit)) == [20, 10, 1]


def test_cell_size_in_the_file_name_is_not_read_as_the_unit(marker_detector, raster, tmp_path):
    path = write_chm(tmp_path / "chm_100_cm_3ft_craft.tif")
    assert get_heights(marker_detector.detect(raster, heights=path)) == [20, 10, 1]


@pytest.mark.parametrize(("outlier_m", "side"), [(10_250, 1), (90, 1), (90, 2)])
def test_outlier_cell_is_ignored_with_a_warning(marker_detector, raster, tmp_path, outlier_m, side):
    with rasterio.open(path := write_chm(tmp_path / "chm.tif"), "r+") as file:
        file.write(np.full((1, side, side), outlier_m, np.float32), window=((10, 10 + side), (10, 10 + side)))
    result = marker_detector.detect(raster, heights=path)
    assert get_heights(result) == [20, 10, 1] and "outliers" in result.warnings[-1]


def test_every_cell_of_a_wide_crown_is_read(marker_detector, raster, tmp_path):
    with rasterio.open(path := write_chm(tmp_path / "chm.tif", 0.02), "r+") as file:  # a crown is 80 cells wide
        file.write(np.full((1, 1, 1), 23, np.float32), window=((497, 498), (513, 514)))
    assert get_heights(marker_detector.detect(raster, heights=path)) == [23, 10, 1]


def test_directory_of_tiles_gives_the_same_heights(marker_detector, raster, tmp_path):
    (tiles := tmp_path / "tiles").mkdir()
    cut_tiles(write_chm(tmp_path / "chm.tif"), tiles, 6)  # an edge runs through the first tree
    assert get_heights(marker_detector.detect(raster, heights=tiles)) == [20, 10, 1]
    write_chm(tiles / "surface.tif", offset=30), write_chm(tiles / "terrain.tif")
    with pytest.raises(BadInput, match=r"same ground: surface\.tif, terrain\.tif"):
        marker_detector.detect(raster, heights=tiles)


def test_added_tree_gets_its_height_after_reopening(marker_detector, tmp_path):
    raster = write_geotiff(tmp_path / "a.tif", draw_markers((640, 640), CORNERS[1:]))
    save(marker_detector.detect(raster, heights=write_chm(tmp_path / "chm.tif")), tmp_path / "a.gpkg")
    result = open_survey(tmp_path / "a.gpkg").result.corrected([Change(op="add", x=100, y=100, species="oak")], "ann")
    assert get_heights(result) == [20, 10, 1]


def test_photo_is_measured_at_the_height_of_the_canopy_under_it(marker_detector, tmp_path):
    east, north = Transformer.from_crs("EPSG:4326", "EPSG:32734", always_xy=True).transform(LON, LAT)
    heights = np.full((200, 200, 1), 20, np.float32)
    heights[::10] = 0
    path = write_geotiff(
        tmp_path / "chm.tif", heights, crs="EPSG:32734", transform=Affine(1, 0, east - 100, 0, -1, north + 100)
    )
    unknown, measured = marker_detector.detect(make_photo()), marker_detector.detect(make_photo(), heights=path)
    assert measured.area_ha == pytest.approx(marker_detector.detect(make_photo(), canopy_height_m=20).area_ha)
    assert unknown.area_ha is measured.area_range_ha is None
    assert unknown.area_range_ha[0] < measured.area_ha == pytest.approx(unknown.area_range_ha[1] * 0.6**2)
    assert unknown.to_summary()["image"]["area_range_ha"] == {"low": 0.0244, "high": 0.39}
    assert unknown.inventory()["trees_per_ha"] is None and "trees_per_ha_range" in unknown.inventory()
