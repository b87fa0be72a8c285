"""Photos of a synthetic scene, whose trees have known positions and heights, combine with each tree once."""

import math
from contextlib import closing
from itertools import product
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from PIL.ExifTags import Base

from crowncount.errors import BadInput
from crowncount.survey.geo.placement import WGS84
from crowncount.survey.imagery.source import read_crop
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.site.layout import SiteLayout
from crowncount.survey.site.opening import fit_site, open_site
from crowncount.survey.site.photos import decode_photo
from loadtest.sites import save_photo
from tests.support.images import get_shared_path, write_geotiff

LON, LAT = 20.5, -33.25
SIZE, SCENE_PX, GSD_M = (400, 300), 1200, 0.125  # the scene's resolution, and the photos' on its open ground
FLYING_M = GSD_M * 24 * math.hypot(*SIZE) / math.hypot(36, 24)
CAMERAS = [(x, y) for x in (400, 600, 800) for y in range(400, 801, 100)]
WOOD_FROM_PX, WOOD_M, LONE_TREE_M = 640, 8, 6
# Many stand midway between two cameras, where a straight seam would run.
LONE_TREES = list(product((330, 420, 500), (350, 450, 550, 650, 750)))
WOOD_TREES = list(product((700, 780, 860), range(350, 851, 50)))


def get_lonlat(x, y):
    east, north = (x - SCENE_PX / 2) * GSD_M, (SCENE_PX / 2 - y) * GSD_M
    return np.array(WGS84.fwd(LON, LAT, math.degrees(math.atan2(east, north)), math.hypot(east, north))[:2])


def make_texture(seed):
    noise = np.random.default_rng(seed).normal(size=(SCENE_PX, SCENE_PX))
    grey = 128 + 250 * cv2.GaussianBlur(noise, (0, 0), 2) + 400 * cv2.GaussianBlur(noise, (0, 0), 6)
    return cv2.cvtColor(grey.clip(0, 255).astype(np.uint8), cv2.COLOR_GRAY2RGBA)


def make_layers():
    """Return level layers with their heights, lowest first: ground, lone trees, and a wood. Trees are red discs."""
    ground, lone, wood = make_texture(0), np.zeros((SCENE_PX, SCENE_PX, 4), np.uint8), make_texture(1)
    wood[:, :WOOD_FROM_PX] = 0
    for layer, trees in ((lone, LONE_TREES), (wood, WOOD_TREES)):
        for centre in trees:
            cv2.circle(layer, centre, 8, (255, 0, 0, 255), cv2.FILLED)
    return [(0, ground), (LONE_TREE_M, lone), (WOOD_M, wood)]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A flight whose recorded height is a third too large, with errors of 1 m in position and 5 degrees in heading."""
    directory, random, layers, files = tmp_path_factory.mktemp("flight"), np.random.default_rng(0), make_layers(), []
    for number, (x, y) in enumerate(CAMERAS):
        heading_deg, photo = random.normal(180 * (x == 600), 2), np.zeros((*SIZE[::-1], 3), np.uint8)
        for height_m, layer in layers:
            to_photo = cv2.getRotationMatrix2D((x, y), heading_deg, FLYING_M / (FLYING_M - height_m))
            to_photo[:, 2] += np.divide(SIZE, 2) - (x, y)
            warped = cv2.warpAffine(layer, to_photo, SIZE)
            photo = np.where(warped[..., 3:] > 127, warped[..., :3], photo)
        if number in (3, 4):  # rotated in a viewer, with unchanged metadata
            photo = photo[::-1, ::-1]
        lonlat = get_lonlat(*random.normal((x, y), 1 / GSD_M))
        files.append(
            save_photo(directory / f"{number}.jpg", photo, lonlat, FLYING_M * 4 / 3, random.normal(heading_deg, 5))
        )
    return files


def fit_layout(files, **options):
    return SiteLayout.from_bytes(fit_site(files, Options(**options), SurveySettings()).to_bytes())


def find_trees(site, files):
    """Return each red disc's longitude, latitude and width in metres."""
    with closing(open_site(site, files, Options(), SurveySettings())) as source:
        pixels = read_crop(source, (0, 0, site.width, site.height), (site.width, site.height))
    _, _, stats, centres = cv2.connectedComponentsWithStats(cv2.inRange(pixels, (180, 0, 0), (255, 90, 90)))
    areas = stats[1:, cv2.CC_STAT_AREA]
    return source.ground.to_lonlat(centres[1:]), 2 * np.sqrt(areas / np.pi) * source.ground.gsd_m


def assert_trees_counted_once(site, files):
    lonlats, widths_m = find_trees(site, files)
    assert len(lonlats) == len(LONE_TREES) + len(WOOD_TREES)
    for trees, within_m in ((LONE_TREES, 4), (WOOD_TREES, 2)):
        distances_m = np.array(
            [WGS84.inv(*np.tile(get_lonlat(*point), (len(lonlats), 1)).T, *lonlats.T)[2] for point in trees]
        )
        assert distances_m.min(axis=1).max() < within_m
    assert np.median(widths_m[distances_m.argmin(axis=1)]) == pytest.approx(16 * GSD_M, rel=0.05)  # in the wood


def test_each_tree_appears_once_with_its_position_and_size(photos):
    site = fit_layout(photos)
    assert_trees_counted_once(site, photos)
    assert site.left_out == [] and site.warnings[1].endswith("corrected: 3.jpg, 4.jpg.")


def test_rendering_a_flight_decodes_each_photo_once(photos, monkeypatch):
    site = fit_layout(photos)
    monkeypatch.setattr("crowncount.survey.site.photos.decode_photo", spy := Mock(wraps=decode_photo))
    with closing(open_site(site, photos, Options(), SurveySettings())) as source:
        for _ in range(2):
            source.read_preview((source.width, source.height))
    decoded = [call.args[0] for call in spy.call_args_list]
    assert len(decoded) == len(set(decoded)) > 4


def test_unmatched_photos_are_excluded_and_named(photos, tmp_path):
    unrelated = save_photo(
        tmp_path / "unrelated.jpg", make_texture(2)[:300, :400, :3], get_lonlat(500, 600), FLYING_M, 0
    )
    water = save_photo(tmp_path / "water.jpg", np.zeros((300, 400, 3), np.uint8), get_lonlat(100, 600), FLYING_M, 0)
    distant = save_photo(tmp_path / "distant.jpg", make_texture(3)[:300, :400, :3], np.array([111, 0.5]), FLYING_M, 0)
    (tmp_path / "cut.jpg").write_bytes(photos[0].read_bytes()[:9000])
    with Image.open(photos[7]) as image:  # rotated by its orientation tag only
        (exif := image.getexif())[Base.Orientation] = 6
        image.save(tmp_path / "tagged.jpg", quality=95, exif=exif, xmp=image.info["xmp"])
    files = [
        unrelated,
        water,
        distant,
        tmp_path / "cut.jpg",
        *photos[:7],
        tmp_path / "tagged.jpg",
        *photos[8:],
        photos[0],
    ]
    site = fit_layout(files, canopy_height_m=5)
    assert [index for index, _ in site.left_out] == [0, 1, 2, 3]
    assert "unrelated.jpg, water.jpg, distant.jpg" in site.warnings[1] and "cut short" in site.warnings[2]
    assert "`canopy_height_m`" in site.warnings[-1]
    assert_trees_counted_once(site, files)


def test_files_that_do_not_form_a_flight_are_rejected(photos, tmp_path):
    for files, cause in [
        (photos[:1], "overlap"),
        ([*photos[:2], *photos[-2:]], "Only 2 of the 4 photos.*orthomosaic"),
        ([photos[0], photos[-1]], "overlap"),
        ([photos[0], photos[0]], "overlap"),
        ([*photos[:2], write_geotiff(tmp_path / "map.tif", make_texture(0)[:64, :64, :3])], "not both"),
    ]:
        with pytest.raises(BadInput, match=cause):
            fit_layout(files)


def test_fitting_stops_when_its_progress_raises(photos):
    def report_progress(done, total):
        if done > 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit_site(photos, Options(), SurveySettings(), progress=report_progress)


def test_rotated_photos_of_a_real_flight_are_corrected():
    site = fit_layout(sorted(get_shared_path("data/sites/flight").iterdir()))
    assert site.left_out == []
    assert site.warnings[1].endswith(f"corrected: {', '.join(f'DJI_00{number}.JPG' for number in range(24, 30))}.")


@pytest.mark.parametrize(("size", "tag"), [(SIZE, b' drone-dji:ImageSource="InfraredCamera"'), ((320, 240), b"")])
def test_thermal_frames_are_excluded_and_named(photos, tmp_path, size, tag):
    for path in photos[:3]:
        with Image.open(path) as image:
            thermal = ImageOps.invert(image.convert("L").resize(size)).convert("RGB")
            thermal.save(tmp_path / f"{path.stem}_T.jpg", exif=image.getexif(), xmp=image.info["xmp"] + tag)
    site = fit_layout([*sorted(tmp_path.iterdir()), *photos[:3]])
    assert site.layout.indexes.tolist() == [3, 4, 5] and "0_T.jpg, 1_T.jpg, 2_T.jpg" in site.warnings[1]


def test_underexposed_photo_is_brightened(photos, tmp_path):
    with Image.open(photos[6]) as image:
        image.point(lambda value: value * 0.7).save(tmp_path / "dark.jpg", exif=image.getexif(), xmp=image.info["xmp"])
    first, dark, last = fit_layout([photos[5], tmp_path / "dark.jpg", photos[7]]).layout.gains
    assert (first / dark, last / dark) == pytest.approx((0.7, 0.7), abs=0.03)


def test_photos_that_contradict_their_gps_are_rejected(photos, tmp_path):
    for path, position in zip(photos[5:10], [(600, 400), (900, 500), (600, 600), (300, 700), (600, 800)], strict=True):
        save_photo(tmp_path / path.name, np.asarray(Image.open(path)), get_lonlat(*position), FLYING_M, 180)
    with pytest.raises(BadInput, match="orthomosaic"):
        fit_layout(sorted(tmp_path.iterdir()))


def test_grid_of_a_short_diagonal_flight_follows_the_photos():
    site = fit_layout(sorted(get_shared_path("data/sites/flight").iterdir())[3:6])
    east, _, _, north, _, _ = site.transform
    assert math.degrees(math.atan2(-north, east)) == pytest.approx(41, abs=3)  # the recorded heading is 45
    assert math.hypot(east, north) == pytest.approx(0.032, rel=0.1) and site.magnification > 1.2
