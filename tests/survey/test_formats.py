"""One plot gives the same trees in every image format, data type and projection."""

import io

import cv2
import numpy as np
import pytest
import rasterio
import rasterio.shutil
from affine import Affine
from PIL import Image, ImageOps
from rasterio.control import GroundControlPoint
from rasterio.warp import Resampling, calculate_default_transform, reproject

from crowncount.engines.probe import draw_canopy
from crowncount.errors import BadInput
from crowncount.survey.geo.ground import WGS84
from loadtest.agreement import compute_f1
from tests.support.images import EAST, NORTH, UTM, encode_image, make_north_up_transform, write_geotiff

GSD_M = 0.1 / 0.9996  # the ground under a 10 cm pixel of UTM, at the middle of its zone


@pytest.fixture(scope="module")
def plot():
    return draw_canopy(400, 400, seed=5, spacing=66)


@pytest.fixture(scope="module")
def clean(plot, detector, tmp_path_factory):
    result = detector.detect(write_geotiff(tmp_path_factory.mktemp("plot") / "clean.tif", plot))
    assert result.count >= 10
    return result


@pytest.fixture
def assert_similar(clean, detector, plot):
    """Compare a lossy copy, whose scores may cross the threshold, by its confident trees only."""
    floor = detector.model.confidence
    low_confidence = detector.detect(plot, gsd_m=GSD_M, confidence=floor * 0.6)

    def check_file(file):
        confident = [
            result.boxes[result.confidences > floor + 0.1] for result in (clean, detector.detect(file, gsd_m=GSD_M))
        ]
        others = detector.detect(file, gsd_m=GSD_M, confidence=floor * 0.6).boxes, low_confidence.boxes
        for boxes, candidates in zip(confident, others, strict=True):
            assert compute_f1(boxes, candidates) * (len(boxes) + len(candidates)) / 2 >= 0.9 * len(boxes) > 0

    return check_file


def assert_same_trees(result, clean):
    assert result.count == clean.count
    assert compute_f1(result.boxes, clean.boxes, 0.9) == 1


LOSSLESS = {
    "PNG": lambda pixels: encode_image(pixels),
    "RGBA": lambda pixels: encode_image(Image.fromarray(pixels).convert("RGBA")),
    "16-bit PNG": lambda pixels: cv2.imencode(".png", pixels[..., ::-1].astype(np.uint16) * 257)[1].tobytes(),
    "WebP": lambda pixels: encode_image(pixels, "WEBP", lossless=True),
    "BMP": lambda pixels: encode_image(pixels, "BMP"),
    "TIFF": lambda pixels: encode_image(pixels, "TIFF", compression="tiff_lzw"),
    "RGBA TIFF": lambda pixels: encode_image(Image.fromarray(pixels).convert("RGBA"), "TIFF"),
}


@pytest.mark.parametrize("form", LOSSLESS)
def test_lossless_formats(detector, plot, clean, form):
    assert_same_trees(detector.detect(LOSSLESS[form](plot), gsd_m=GSD_M), clean)


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_jpeg(plot, assert_similar, options):
    assert_similar(encode_image(plot, "JPEG", **options))


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_palette(detector, plot, format):
    indexed = Image.fromarray(plot).quantize(256)
    assert_same_trees(
        detector.detect(encode_image(indexed, format)), detector.detect(np.asarray(indexed.convert("RGB")))
    )


def test_cmyk(detector, plot, assert_similar):
    assert_similar(encode_image(Image.fromarray(plot).convert("CMYK"), "JPEG"))
    assert_same_trees(
        detector.detect(encode_image(Image.fromarray(plot).convert("CMYK"), "TIFF")), detector.detect(plot)
    )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("format", "mode"), [("JPEG", "RGB"), ("PNG", "RGBA"), ("TIFF", "RGB")])
def test_boxes_are_in_the_upright_image(detector, orientation, format, mode):
    exif, stored = Image.Exif(), Image.fromarray(draw_canopy(400, 300, seed=2, spacing=66))
    exif[0x0112] = orientation
    file = encode_image(stored.convert(mode), format, exif=exif)
    if format == "JPEG":
        stored = Image.open(io.BytesIO(file))
    stored.getexif()[0x0112] = orientation
    upright = np.asarray(ImageOps.exif_transpose(stored))
    result = detector.detect(file)
    assert (result.height, result.width) == upright.shape[:2]
    assert_same_trees(result, detector.detect(upright))


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [("uint16", 257), ("uint16", 4095 / 255), ("uint16", 1), ("int16", 1), ("float32", 1), ("float64", 1 / 255)],
)
def test_deep_rasters(detector, plot, clean, tmp_path, dtype, factor):
    values = plot * np.float64(factor)
    result = detector.detect(
        write_geotiff(tmp_path / "a.tif", (values if "float" in dtype else values.round()).astype(dtype))
    )
    assert_same_trees(result, clean)
    assert result.warnings == []


def test_pixels_at_the_nodata_value_stay_as_they_are(detector, plot, clean, tmp_path):
    result = detector.detect(write_geotiff(tmp_path / "a.tif", plot, nodata=255))
    assert_same_trees(result, clean)
    assert result.area_ha == clean.area_ha == pytest.approx(0.16, rel=0.001)


@pytest.mark.parametrize("alpha", ["YES", "UNSPECIFIED"])
def test_infrared_is_not_alpha_even_when_labelled_so(detector, plot, clean, tmp_path, alpha):
    infrared = np.where(plot[..., 1:2] < 80, 0, plot[..., 1:2])
    result = detector.detect(
        write_geotiff(tmp_path / "a.tif", np.dstack([plot, infrared]), photometric="RGB", alpha=alpha)
    )
    assert_same_trees(result, clean)
    assert result.area_ha == clean.area_ha


def test_multispectral_raster_needs_band_names_or_bands_option(detector, plot, clean, tmp_path):
    path = write_geotiff(tmp_path / "a.tif", np.dstack([plot[..., ::-1], plot[..., :2]]))
    with pytest.raises(BadInput, match="Set `bands`"):
        detector.detect(path)
    assert_same_trees(detector.detect(path, bands="3,2,1"), clean)
    with rasterio.open(path, "r+") as file:
        file.descriptions = "Blue", "Green", "Red", "Red edge", "NIR"
    assert_same_trees(detector.detect(path), clean)


@pytest.mark.parametrize(
    ("names", "missing"),
    [(("NIR", "Red", "Green"), "blue"), (("Red", "Green", "NIR", "RedEdge"), "blue"), (("Red edge", "G", "B"), "red")],
)
def test_infrared_band_is_used_as_colour_only_with_bands_option(detector, plot, clean, tmp_path, names, missing):
    path = write_geotiff(tmp_path / "a.tif", np.dstack([plot, plot])[..., : len(names)])
    with rasterio.open(path, "r+") as file:
        file.descriptions = names
    with pytest.raises(BadInput, match=f"no {missing} band"):
        detector.detect(path)
    assert_same_trees(detector.detect(path, bands="1,2,3"), clean)


def test_jpeg_2000(detector, plot, clean, tmp_path):
    lossless = {"driver": "JP2OpenJPEG", "quality": 100, "reversible": True}
    rasterio.shutil.copy(write_geotiff(tmp_path / "a.tif", plot), tmp_path / "a.jp2", **lossless)
    content = (tmp_path / "a.jp2").read_bytes()
    for file in (tmp_path / "a.jp2", content):
        assert_same_trees(result := detector.detect(file), clean)
        assert result.area_ha == clean.area_ha
    with pytest.raises(BadInput, match="cut short"):
        detector.detect(content[: len(content) // 2])


def measure_distances_m(first, second):
    """From each tree of the first to the nearest of the second."""
    pairs = np.repeat(first, len(second), axis=0), np.tile(second, (len(first), 1))
    return WGS84.inv(*pairs[0].T, *pairs[1].T)[2].reshape(len(first), -1).min(axis=1)


ROTATIONS = {
    "south-up": (np.flipud, Affine(0.1, 0, EAST, 0, 0.1, NORTH - 40)),
    "east-up": (np.rot90, Affine(0, -0.1, EAST + 40, -0.1, 0, NORTH)),
    "west-up": (lambda pixels: np.rot90(pixels, -1), Affine(0, 0.1, EAST, 0.1, 0, NORTH - 40)),
    "transposed": (lambda pixels: pixels.transpose(1, 0, 2), Affine(0, 0.1, EAST, -0.1, 0, NORTH)),
}


@pytest.mark.parametrize("rotation", ROTATIONS)
def test_rotated_rasters_give_the_same_tree_positions(detector, plot, clean, tmp_path, rotation):
    rearrange, transform = ROTATIONS[rotation]
    result = detector.detect(write_geotiff(tmp_path / "a.tif", rearrange(plot), transform=transform))
    assert result.count == clean.count
    assert measure_distances_m(result.lonlat, clean.lonlat).max() < 0.01
    assert sorted(result.crowns_m) == pytest.approx(sorted(clean.crowns_m), abs=0.01)


def warp_plot(plot, crs, angle):
    transform, width, height = calculate_default_transform(UTM, crs, 400, 400, EAST, NORTH - 40, EAST + 40, NORTH)
    if angle:
        transform = transform @ Affine.rotation(angle, (200, 200)) @ Affine.translation(-100, -100)
        width = height = 600
    pixels = np.zeros((3, height, width), np.uint8)
    grids = {"src_transform": make_north_up_transform(0.1), "src_crs": UTM, "dst_transform": transform, "dst_crs": crs}
    reproject(plot.transpose(2, 0, 1), pixels, **grids, resampling=Resampling.lanczos)
    return pixels.transpose(1, 2, 0), transform


@pytest.mark.parametrize(("crs", "angle"), [("EPSG:4326", 0), ("EPSG:3857", 0), ("EPSG:2228", 0), (UTM, 20)])
def test_other_projections_give_true_metres(detector, plot, clean, tmp_path, crs, angle):
    pixels, transform = warp_plot(plot, crs, angle)
    path = write_geotiff(tmp_path / "a.tif", pixels, crs=crs, transform=transform, nodata=0)
    result = detector.detect(path, confidence=detector.model.confidence * 0.6)
    confident = clean.confidences > detector.model.confidence + 0.1
    assert result.ground.crs == crs
    assert result.area_ha == pytest.approx(0.16, rel=0.01)
    assert np.mean(measure_distances_m(clean.lonlat[confident], result.lonlat) < 1) >= 0.8
    nearest = [measure_distances_m(result.lonlat, position[None]).argmin() for position in clean.lonlat[confident]]
    assert np.median(result.crowns_m[nearest] / clean.crowns_m[confident]) == pytest.approx(1, abs=0.08)


def test_a_finer_raster_is_reduced_without_aliasing(detector, plot, clean, tmp_path):
    ripple = np.tile(np.int16([[[40], [-40]], [[-40], [40]]]), (800, 800, 1))
    fine = cv2.resize(plot, (1600, 1600), interpolation=cv2.INTER_CUBIC).astype(np.int16)
    ripple = np.sign(ripple) * np.minimum(40, np.minimum(fine, 255 - fine))
    result = detector.detect(write_geotiff(tmp_path / "a.tif", (fine + ripple).astype(np.uint8), 0.025))
    assert result.options["scale"] == pytest.approx(0.025 / detector.model.gsd_m, abs=0.001)
    assert compute_f1(result.boxes / 4, clean.boxes) >= 0.85


@pytest.mark.parametrize("world_file", ["YES", "NO"])
def test_jpeg_with_sidecars_is_georeferenced(detector, plot, clean, tmp_path, world_file):
    with rasterio.open(write_geotiff(tmp_path / "a.tif", plot)) as source:
        rasterio.shutil.copy(source, tmp_path / "b.jpg", driver="JPEG", quality=100, worldfile=world_file)
    result = detector.detect(tmp_path / "b.jpg")
    assert (result.ground.crs, result.area_ha) == (UTM, pytest.approx(clean.area_ha))


def test_a_world_file_is_read_in_the_crs_of_its_prj(detector, plot, clean, tmp_path):
    (tmp_path / "a.png").write_bytes(encode_image(plot))
    (tmp_path / "a.pgw").write_text(f"0.1\n0\n0\n-0.1\n{EAST + 0.05}\n{NORTH - 0.05}\n")
    assert ".prj" in detector.detect(tmp_path / "a.png").warnings[0]
    (tmp_path / "a.prj").write_text(rasterio.CRS.from_string(UTM).to_wkt(version="WKT1_ESRI"))
    result = detector.detect(tmp_path / "a.png")
    assert result.ground.crs == UTM and result.lonlat == pytest.approx(clean.lonlat, abs=1e-9)


def test_control_points_georeference_a_raster_if_they_fit_an_affine_transform(detector, plot, clean, tmp_path):
    points = [GroundControlPoint(y, x, EAST + x / 10, NORTH - y / 10) for x in (0, 400) for y in (0, 400)]
    result = detector.detect(write_geotiff(tmp_path / "a.tif", plot, transform=None, gcps=points))
    assert result.area_ha == pytest.approx(clean.area_ha) and result.lonlat == pytest.approx(clean.lonlat, abs=1e-9)
    for unfit in (points[:2], [*points, GroundControlPoint(200, 200, EAST + 30, NORTH - 30)]):
        result = detector.detect(write_geotiff(tmp_path / "a.tif", plot, transform=None, gcps=unfit))
        assert result.area_ha is None and "control points" in result.warnings[0]
