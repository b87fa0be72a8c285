import cv2
import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from crowncount.errors import BadInput
from crowncount.survey.geo.ground import WGS84
from crowncount.survey.imagery.opening import open_image
from crowncount.survey.options import Options, SurveySettings
from tests.support.images import encode_image, get_shared_path
from tests.support.models import draw_markers

LON, LAT = 20.5, -33.25
FOCAL_PX = 24 * 1000 / np.hypot(36, 24)  # for 800 x 600


def make_gimbal_tags(yaw=0, pitch=-90, roll=0):
    return {"drone-dji:GimbalYawDegree": yaw, "drone-dji:GimbalPitchDegree": pitch, "drone-dji:GimbalRollDegree": roll}


def make_photo(height=50, orientation=1, tags=None, size=(800, 600), elements=False, main=None, xmp=None, **angles):
    exif = Image.Exif()
    exif.update({Base.Orientation: orientation} | (main or {}))
    exif[IFD.Exif] = tags or {Base.FocalLengthIn35mmFilm: 24, Base.ExifImageWidth: 4000, Base.ExifImageHeight: 3000}
    exif[IFD.GPSInfo] = {
        GPS.GPSLongitudeRef: "E",
        GPS.GPSLongitude: (20.0, 30.0, 0.0),
        GPS.GPSLatitudeRef: "S",
        GPS.GPSLatitude: (33.0, 15.0, 0.0),
    }
    values = {"drone-dji:RelativeAltitude": height} | (make_gimbal_tags(**angles) if xmp is None else xmp)
    form = "<{0}>{1}</{0}>" if elements else '{}="{}"'
    packet = " ".join(form.format(name, value) for name, value in values.items() if value is not None)
    return encode_image(draw_markers(size), "JPEG", exif=exif, xmp=packet.encode())


def read_ground(file, **options):
    return open_image(file, Options(**options), SurveySettings()).ground


def get_bearing_and_distance(ground, pixel):
    bearing, _, distance = WGS84.inv(LON, LAT, *ground.to_lonlat(np.array([pixel], float))[0])
    return round(bearing) % 360, distance


@pytest.mark.parametrize(
    ("pose", "pixel", "bearing"),
    [
        ({}, (400, 100), 0),
        ({}, (600, 300), 90),
        ({"yaw": 90}, (400, 100), 90),
        ({"yaw": -135, "elements": True}, (600, 300), 315),
        ({"yaw": 180, "roll": 180}, (400, 100), 0),
        ({"orientation": 6}, (500, 400), 0),
    ],
)
def test_pixels_are_placed_by_heading(pose, pixel, bearing):
    ground = read_ground(make_photo(**pose))
    assert get_bearing_and_distance(ground, pixel) == (bearing, pytest.approx(200 * 50 / FOCAL_PX))
    assert ground.to_pixels(ground.to_lonlat(np.array([pixel], float))).tolist() == [pytest.approx(pixel)]


def test_small_tilt_shifts_the_centre_forward():
    assert get_bearing_and_distance(read_ground(make_photo(yaw=90, pitch=-85)), (400, 300)) == (
        90,
        pytest.approx(4.374, abs=0.001),
    )


def test_canopy_height_reduces_gsd():
    assert read_ground(make_photo()).gsd_m == pytest.approx(50 / FOCAL_PX)
    assert read_ground(make_photo(), canopy_height_m=20).gsd_m == pytest.approx(30 / FOCAL_PX)
    assert read_ground(make_photo()).estimated and "canopy_height_m" in read_ground(make_photo()).warnings[0]
    with pytest.raises(BadInput, match="below the drone"):
        read_ground(make_photo(), canopy_height_m=60)


def test_gsd_option_sets_positions():
    assert get_bearing_and_distance(read_ground(make_photo(), gsd_m=0.02), (600, 300)) == (90, pytest.approx(4))


def test_focal_plane_resolution_replaces_missing_35_mm_equivalent():
    tags = {Base.FocalLength: 10.0, Base.FocalPlaneXResolution: 500.0, Base.FocalPlaneResolutionUnit: 3}
    assert read_ground(make_photo(tags=tags)).gsd_m == pytest.approx(50 / 500)


@pytest.mark.parametrize(
    ("pose", "cause"),
    [
        ({"pitch": -60}, "oblique"),
        ({"pitch": 0, "yaw": 30}, "oblique"),
        ({"size": (800, 300)}, "cropped"),
        ({"height": -3}, "take-off"),
    ],
)
def test_unmeasurable_photo_has_no_coordinates_area_or_sizes(marker_detector, pose, cause):
    result = marker_detector.detect(make_photo(**pose), scale=1)
    assert result.lonlat is result.area_ha is result.crowns_m is None
    assert cause in result.warnings[0]


def test_cropped_photo_is_flagged_and_oblique_photo_has_no_area():
    assert read_ground(make_photo(size=(600, 600), tags={Base.FocalLengthIn35mmFilm: 24})).gsd_m is None
    assert "If it was cropped" in read_ground(make_photo()).warnings[1]
    assert len(read_ground(make_photo(tags={Base.FocalLengthIn35mmFilm: 24})).warnings) == 1
    assert read_ground(make_photo(pitch=-20), gsd_m=0.05).pixel_area_m2 is None


def test_canopy_warning_is_identical_across_a_flight():
    assert read_ground(make_photo(height=39.8)).warnings == read_ground(make_photo(height=40.2)).warnings
    assert read_ground(make_photo()).warnings[0].startswith("The count")


@pytest.mark.parametrize(
    "number_text", ["+50.00", "50", "50.", " 50 ", "5e1", "50,0", "5000/100", "50 m", "50.0000000000001"]
)
@pytest.mark.parametrize("name", ["drone-dji:RelativeAltitude", "Camera:AboveGroundAltitude"])
def test_height_is_parsed_in_any_number_format(name, number_text):
    for text, elements in (
        (number_text, False),
        (number_text, True),
        (f"<rdf:Seq><rdf:li>{number_text}</rdf:li></rdf:Seq>", True),
    ):
        file = make_photo(
            size=(80, 60), xmp=make_gimbal_tags() | {"drone-dji:RelativeAltitude": None, name: text}, elements=elements
        )
        assert read_ground(file).gsd_m == pytest.approx(500 / FOCAL_PX)


@pytest.mark.parametrize("number_text", ["", "high", "50/0", "1e999", "nan", "50 ft"])
def test_malformed_height_is_ignored(number_text):
    assert read_ground(make_photo(height=number_text)).gsd_m is None


@pytest.mark.parametrize(
    ("make", "pitch", "roll", "bearing"),
    [("Autel Robotics", 5, 0, 30), ("Sentera", 0, 5, 300), ("senseFly", 0, 5, 120), ("Hasselblad", -85, 0, 30)],
)
def test_camera_angle_tags_are_read_for_each_make(make, pitch, roll, bearing):
    xmp = {"Camera:Yaw": "60/2", "Camera:Pitch": pitch, "Camera:Roll": roll}
    ground = read_ground(make_photo(main={Base.Make: make}, xmp=xmp))
    assert get_bearing_and_distance(ground, (400, 300)) == (bearing, pytest.approx(4.374, abs=0.001))


def test_parrot_gimbal_angles_are_read():
    xmp = {f"drone-parrot:Camera{name}Degree": angle for name, angle in [("Yaw", 30), ("Pitch", -85), ("Roll", 0)]}
    ground = read_ground(make_photo(main={Base.Make: "Parrot"}, xmp=xmp, elements=True))
    assert get_bearing_and_distance(ground, (400, 300)) == (30, pytest.approx(4.374, abs=0.001))


@pytest.mark.parametrize("angles", [{"Camera:Pitch": -45}, {"Camera:Pitch": 0, "Camera:Roll": 30}])
def test_pitch_or_roll_makes_a_photo_oblique(angles):
    oblique = read_ground(make_photo(xmp={"Camera:Yaw": 0} | angles))
    assert oblique.pixel_area_m2 is None and "oblique" in oblique.warnings[0]


@pytest.mark.parametrize("xmp", [{}, make_gimbal_tags(0, 0, 0) | {"drone-dji:FlightYawDegree": 30}])
def test_photo_without_pitch_needs_gsd_option(xmp):
    file = make_photo(xmp=xmp)
    assert read_ground(file).pixel_area_m2 is None and "angles are not recorded" in read_ground(file).warnings[0]
    given = read_ground(file, gsd_m=0.02)
    assert (given.pixel_area_m2, given.to_lonlat, given.warnings) == (pytest.approx(0.02**2), None, ())
    assert get_bearing_and_distance(read_ground(file, gsd_m=0.02, heading_deg=90), (400, 100)) == (90, pytest.approx(4))


@pytest.mark.parametrize(
    ("software", "edited"),
    [
        ("v01.23.4920\0\0", False),
        ("ILCE-6000 v3.20", False),
        ("Firmware Version 1.0.2", False),
        ("Microsoft Windows Photo Viewer 10.0", True),
        ("GIMP 2.10", True),
    ],
)
def test_edited_photo_needs_heading_option(software, edited):
    file = make_photo(yaw=10, main={Base.Software: software, Base.Model: "ILCE-6000"})
    assert (read_ground(file).to_lonlat is None) == edited == ("`heading_deg`" in read_ground(file).warnings[-1])
    assert read_ground(file).pixel_area_m2 == pytest.approx((50 / FOCAL_PX) ** 2)
    assert get_bearing_and_distance(read_ground(file, heading_deg=190), (400, 100))[0] == 190


def test_heading_option_applies_to_the_upright_photo():
    assert get_bearing_and_distance(read_ground(make_photo(orientation=6), heading_deg=45), (300, 100))[0] == 45


@pytest.mark.parametrize(
    ("size", "calibrated", "focal_px"), [((800, 650), 956.67, 956.67), ((400, 325), 956.67, 476.5)]
)
def test_a_calibrated_focal_length_is_used_unless_the_photo_was_resized_since(size, calibrated, focal_px):
    tags = {Base.FocalLengthIn35mmFilm: 40, Base.ExifImageWidth: size[0], Base.ExifImageHeight: size[1]}
    file = make_photo(size=size, tags=tags, xmp=make_gimbal_tags() | {"drone-dji:CalibratedFocalLength": calibrated})
    assert read_ground(file).gsd_m == pytest.approx(50 / focal_px, rel=1e-3)


def test_mpo_photos_give_their_main_frame_and_resolution(detector):
    for path in get_shared_path("data/photos").glob("*.JPG"):
        image = detector.detect(path).to_summary()["image"]
        assert (image["width"], image["height"], image["estimated"]) == (4000, 2250, True)
        assert image["gsd_m"] == pytest.approx(0.017, abs=0.0005)


def test_points_common_to_two_photos_get_the_same_coordinates():
    paths = [get_shared_path(f"data/photos/DJI_00{number}.JPG") for number in (18, 19)]
    sift = cv2.SIFT.create(20_000)
    (first, one), (second, other) = (
        sift.detectAndCompute(cv2.imread(path, cv2.IMREAD_REDUCED_GRAYSCALE_4), None) for path in paths
    )
    pairs = [
        best for best, runner_up in cv2.BFMatcher().knnMatch(one, other, 2) if best.distance < 0.8 * runner_up.distance
    ]
    points = 4 * np.array([[first[pair.queryIdx].pt, second[pair.trainIdx].pt] for pair in pairs])
    points = points[cv2.findFundamentalMat(points[:, 0], points[:, 1], cv2.FM_RANSAC, 4)[1].ravel() > 0]
    lonlats = [read_ground(path).to_lonlat(points[:, index]) for index, path in enumerate(paths)]
    errors_m = WGS84.inv(*lonlats[0].T, *lonlats[1].T)[2]
    print(f"{len(points)} points: median {np.median(errors_m):.2f} m, p95 {np.percentile(errors_m, 95):.2f} m")
    assert len(points) > 50 and np.median(errors_m) < 3
