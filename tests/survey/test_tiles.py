"""A mosaic in tiles gives the same pixels as the single raster."""

from contextlib import closing

import cv2
import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio.vrt import WarpedVRT

from crowncount.engines.probe import draw_canopy
from crowncount.errors import BadImage, BadInput, TooLarge
from crowncount.survey.imagery.opening import open_image
from crowncount.survey.imagery.window import Window
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.site.layout import SiteLayout
from crowncount.survey.site.opening import fit_site, open_site
from loadtest.sites import cut_tiles
from tests.support.images import EAST, NORTH, encode_image, make_north_up_transform, write_geotiff

CANOPY = draw_canopy(600, 400, seed=4).clip(10, 245)


def open_as_site(files):
    site = SiteLayout.from_bytes(fit_site(files, Options(), SurveySettings()).to_bytes())
    return closing(open_site(site, files, Options(), SurveySettings()))


def read_whole(source):
    return source.read(Window(0, 0, source.width, source.height), (source.width, source.height))


@pytest.mark.parametrize(("across", "overlap_px"), [(2, 0), (3, 50), (9, 0)])
@pytest.mark.parametrize("transform", [make_north_up_transform(0.1), Affine(0, -0.1, EAST, -0.1, 0, NORTH)])
def test_the_model_sees_the_pixels_of_the_uncut_raster(tmp_path, across, overlap_px, transform):
    mosaic = write_geotiff(tmp_path / "mosaic.tif", CANOPY, transform=transform)
    files = cut_tiles(mosaic, tmp_path, across, overlap_px)[::-1]
    with open_as_site(files) as site, closing(open_image(mosaic, Options(), SurveySettings())) as raster:
        assert (site.width, site.height, site.orientation) == (600, 400, raster.orientation)
        assert site.ground.placement.transform == pytest.approx(raster.ground.placement.transform, rel=1e-12)
        for size in ((857, 571), (300, 200)):
            size = size[::-1] if site.orientation.swap else size
            actual, expected = (source.read(Window(32, 16, 190, 180), size) for source in (site, raster))
            assert (actual.window, actual.valid) == (expected.window, None)
            assert np.array_equal(actual.image, expected.image)
        assert np.abs(site.read_preview((60, 40)) - raster.read_preview((60, 40)).astype(int)).mean() < 4


def test_missing_tile_is_empty_ground_and_nodata_is_filled_from_a_neighbour(tmp_path):
    files = cut_tiles(write_geotiff(tmp_path / "mosaic.tif", CANOPY), tmp_path, 2, 40)
    with rasterio.open(files[0], "r+") as first:
        first.write(np.zeros((3, 240, 30), np.uint8), window=((0, 240), (310, 340)))
    with open_as_site(files[:3]) as site:
        region = read_whole(site)
    assert np.array_equal(region.image[:240], CANOPY[:240])
    assert not region.valid[240:, 340:].any() and np.count_nonzero(region.valid == 0) == 160 * 260


def test_dark_tile_of_a_16_bit_raster_stays_dark(tmp_path):
    values = CANOPY.astype(np.uint16) * 16
    values[:200, :300] //= 16
    with open_as_site(cut_tiles(write_geotiff(tmp_path / "mosaic.tif", values), tmp_path, 2)) as site:
        assert np.abs(read_whole(site).image - values / 4095 * 255).max() < 1


def test_tile_in_another_crs_is_reprojected(tmp_path):
    files = cut_tiles(write_geotiff(tmp_path / "mosaic.tif", CANOPY), tmp_path, 2, 20)
    with rasterio.open(files[3]) as tile, WarpedVRT(tile, crs="EPSG:32610", nodata=0) as warped:
        other = {"crs": warped.crs, "transform": warped.transform, "nodata": 0}
        files[3] = write_geotiff(tmp_path / "other.tif", warped.read().transpose(1, 2, 0), **other)
    with open_as_site(files) as site:
        assert np.abs(read_whole(site).image[230:390, 330:590] - CANOPY[230:390, 330:590].astype(int)).mean() < 8


def test_unusable_tile_is_rejected_by_name(tmp_path):
    files = cut_tiles(write_geotiff(tmp_path / "mosaic.tif", CANOPY), tmp_path, 2)
    (tmp_path / "plain.png").write_bytes(encode_image(CANOPY))
    with pytest.raises(BadInput, match=r"plain\.png cannot be part of a site\. It has no position"):
        open_as_site([*files, tmp_path / "plain.png"])
    far = write_geotiff(tmp_path / "far.tif", CANOPY, transform=Affine(0.1, 0, EAST + 2e5, 0, -0.1, NORTH + 2e5))
    with pytest.raises(TooLarge, match="all of one site"):
        open_as_site([*files, far])
    with open_as_site(files) as site, pytest.raises(BadImage, match=r"1-1\.tif: .*cut short"):
        files[3].write_bytes(files[3].read_bytes()[:50_000])
        read_whole(site)


def make_photograph(seed):
    noise = np.random.default_rng(seed).normal(0, 8, CANOPY.shape)
    return (draw_canopy(600, 400, seed=seed) + noise).clip(10, 245).astype(np.uint8)


@pytest.mark.parametrize("kind", ["ramp", "coarse ramp", "tiled ramp", "float", "16-bit", "grey RGB"])
def test_other_data_of_the_same_ground_is_excluded_and_named(tmp_path, kind):
    photograph = make_photograph(4)
    scalar = cv2.GaussianBlur(photograph[..., 1], (0, 0), 2)[..., None]
    values = {"float": scalar / np.float32(255), "16-bit": scalar * np.uint16(200), "grey RGB": scalar.repeat(3, 2)}
    values = values.get(kind, cv2.applyColorMap(scalar, cv2.COLORMAP_JET))
    step = 4 if kind == "coarse ramp" else 1
    others = [write_geotiff(tmp_path / "a.tif", values[::step, ::step], 0.1 * step)]
    if kind == "tiled ramp":
        others = cut_tiles(others[0], tmp_path, 2)
    with open_as_site([*others, write_geotiff(tmp_path / "b.tif", photograph)]) as site:
        assert np.array_equal(read_whole(site).image, photograph)
        assert site.warnings[0].startswith(f"Left out of the count: {', '.join(path.name for path in others)}.")


def test_partial_overlap_excludes_a_ramp_and_accepts_a_neighbouring_flight(tmp_path):
    photograph, shifted = make_photograph(4), make_north_up_transform(0.1) @ Affine.translation(300, 0)
    ramp = cv2.applyColorMap(cv2.GaussianBlur(photograph[..., 1], (0, 0), 2), cv2.COLORMAP_JET)
    files = [write_geotiff(tmp_path / "a.tif", ramp, transform=shifted), write_geotiff(tmp_path / "b.tif", photograph)]
    with open_as_site(files) as site:
        assert np.array_equal(read_whole(site).image, photograph) and "a.tif" in site.warnings[0]
    write_geotiff(files[0], make_photograph(5), transform=shifted)
    with open_as_site(files) as site:
        assert site.width == 900 and not site.warnings


@pytest.mark.parametrize(
    "other", [make_photograph(5), make_photograph(4) // np.uint8([1, 2, 2])], ids=["date", "infrared"]
)
def test_different_photographs_of_the_same_ground_are_rejected(tmp_path, other):
    with pytest.raises(BadInput, match=r"same ground.*a\.tif, b\.tif"):
        open_as_site([write_geotiff(tmp_path / "a.tif", other), write_geotiff(tmp_path / "b.tif", make_photograph(4))])


def test_coarser_copy_of_the_same_picture_is_accepted(tmp_path):
    copy = cv2.resize(make_photograph(4), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    files = [write_geotiff(tmp_path / "a.tif", copy, 0.2), write_geotiff(tmp_path / "b.tif", make_photograph(4))]
    with open_as_site(files) as site:
        assert site.width == 600 and not site.warnings


def test_rasters_with_equal_bounds_and_disjoint_imagery_are_both_used(tmp_path):
    west, east = make_photograph(4), make_photograph(4)
    west[:, 300:], east[:, :300] = 0, 0
    files = [write_geotiff(tmp_path / name, half, nodata=0) for name, half in (("w.tif", west), ("e.tif", east))]
    with open_as_site(files) as site:
        assert np.array_equal(read_whole(site).image, make_photograph(4))
