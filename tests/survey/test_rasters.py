"""Empty ground, resolution, windowed reading, and malformed files."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import cv2
import numpy as np
import pytest
import rasterio
from affine import Affine
from PIL import Image
from rasterio.windows import Window

from crowncount.engines.probe import draw_canopy
from crowncount.errors import BadImage, BadInput, TooLarge, UnsupportedFormat
from crowncount.survey.detector import BaseDetector
from crowncount.survey.export.saving import save
from crowncount.survey.imagery import window as pixel_window
from crowncount.survey.imagery.bands import BandReader
from crowncount.survey.imagery.opening import open_image
from crowncount.survey.imagery.source import read_crop
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.pipeline import DetectionRequest, detect_trees
from tests.support.images import EAST, NORTH, UTM, encode_image, get_shared_path, make_north_up_transform, write_geotiff
from tests.support.models import draw_markers, get_marker_boxes, make_lattice, write_marker_model

TRUE_M2 = 1 / 0.9996**2  # of a square metre of UTM, on its central meridian


@pytest.fixture
def tiles_run(marker_detector, monkeypatch):
    counts, infer = [], marker_detector._engine.infer
    monkeypatch.setattr(marker_detector._engine, "infer", lambda work: counts.append(len(work.origins)) or infer(work))
    return counts


@pytest.mark.parametrize("marking", ["alpha", "mask", "nodata", "NaN", "black", "white", "PNG"])
def test_empty_ground_has_no_trees_no_area_and_no_tiles(marker_detector, tiles_run, tmp_path, marking):
    corners = make_lattice(12, step=256, column_count=12)
    pixels, valid = draw_markers((3200, 640), corners), np.full((640, 3200), 255, np.uint8)
    valid[:, 800:] = 0
    path = tmp_path / "a.tif"
    if marking == "alpha":
        write_geotiff(path, np.dstack([pixels, valid]), photometric="RGB", alpha="YES")
    elif marking == "PNG":
        path.write_bytes(encode_image(np.dstack([pixels, valid])))
    elif marking == "mask":
        with rasterio.open(write_geotiff(path, pixels), "r+") as file:
            file.write_mask(valid)
    else:
        blank = {"nodata": -9999.0, "NaN": np.nan, "black": np.uint8(0), "white": np.uint8(255)}[marking]
        values = pixels.astype(type(blank))
        values[:, 800:] = blank
        write_geotiff(path, values, nodata=blank if marking == "nodata" else None)
    result = marker_detector.detect(path, gsd_m=0.1)
    assert sorted(result.boxes.tolist()) == get_marker_boxes(corners[:4])
    assert result.area_ha == pytest.approx(80 * 64 / 1e4)
    assert sum(tiles_run) == 2
    assert any("taken as empty" in warning for warning in result.warnings) == (marking in ("black", "white"))


@pytest.mark.parametrize("name", ["pix4d-alpha", "nodata-0", "internal-mask"])
def test_real_masks_exclude_empty_ground(detector, name):
    path = get_shared_path(f"data/rasters/{name}.tif")
    result = detector.detect(path, confidence=0.05)
    with rasterio.open(path) as file:
        valid, pixel_m2 = file.dataset_mask() > 0, np.prod(file.res)
    x, y = ((result.boxes[:, :2] + result.boxes[:, 2:]) / 2).astype(int).T
    imaged = cv2.medianBlur(valid.view(np.uint8), 3)  # a lone black pixel in a shadow is not empty ground
    assert result.count and imaged[y, x].all()
    assert result.area_ha == pytest.approx(valid.sum() * pixel_m2 / 1e4, rel=0.003)


def test_the_forest_plot_gives_the_trees_of_its_png(detector):
    path = get_shared_path("data/rasters/forest-plot.tif")
    mapped, plain = detector.detect(path), detector.detect(encode_image(Image.open(path)), gsd_m=0.1)
    assert mapped.boxes.tolist() == plain.boxes.tolist()
    assert mapped.area_ha == pytest.approx(0.16, rel=0.001)


def test_coarse_imagery_gives_a_warning_and_limited_upsampling(marker_detector, tmp_path):
    result = marker_detector.detect(write_geotiff(tmp_path / "a.tif", draw_markers((256, 256)), 0.6))
    assert result.area_ha == pytest.approx((256 * 0.6) ** 2 / 1e4, rel=0.002)
    assert result.options["scale"] == 4
    assert "coarser" in result.warnings[0]


def test_float_idtrees_plots_give_the_trees_of_their_8_bit_copies(detector):
    for path in sorted(get_shared_path("data/idtrees/rgb").iterdir())[::12]:
        with rasterio.open(path) as file:
            pixels = file.read().transpose(1, 2, 0).round().astype(np.uint8)
        assert detector.detect(path).boxes.tolist() == detector.detect(pixels, gsd_m=0.1).boxes.tolist()


def test_one_scaling_applies_to_the_whole_raster(marker_detector, tmp_path):
    pixels = draw_markers((6400, 640), make_lattice(50, step=128, column_count=50)).astype(np.uint16)
    pixels[:, :3200] *= 16  # stretched on its own, the dim half would show its marks too
    assert marker_detector.detect(write_geotiff(tmp_path / "a.tif", pixels), scale=1).count == 25


@pytest.mark.parametrize(
    ("size", "options", "scale", "source"),
    [
        ((320, 160), {}, 2, "letterbox"),
        ((320, 160), {"gsd_m": 0.05}, 0.5, "resolution"),
        ((320, 160), {"gsd_m": 0.05, "scale": 3}, 3, "option"),
        ((900, 160), {"crown_px": 12.8}, 0.5, "crown"),
        ((320, 160), {"gsd_m": 5}, 4, "resolution"),
    ],
)
def test_scale_rule_selects_the_scale_source(marker_detector, size, options, scale, source):
    result = marker_detector.detect(draw_markers(size), **options)
    assert (result.options["scale"], result.options["scale_source"]) == (scale, source)


def test_a_large_image_of_unknown_resolution_is_refused(marker_detector):
    with pytest.raises(BadInput, match=r"`gsd_m`.*`crown_px`"):
        marker_detector.detect(draw_markers((900, 160)))


def test_model_without_gsd_uses_scale_1(tmp_path):
    with BaseDetector(write_marker_model(tmp_path / "plain.onnx")) as detector:
        result = detector.detect(draw_markers((900, 160)))
    assert (result.options["scale"], result.options["scale_source"]) == (1, "assumed")
    assert "assumed" in result.warnings[0]


@pytest.mark.parametrize("layout", [{"tiled": True}, {"blockysize": 1}, {"interleave": "band"}])
@pytest.mark.parametrize("factor", [0.5, 1, 3])
def test_windows_give_each_tree_once_at_any_resolution(marker_detector, tmp_path, layout, factor):
    corners = make_lattice(600, step=96, column_count=50)
    pixels = draw_markers((4800, 1280), corners)
    pixels = pixels[::2, ::2] if factor < 1 else pixels.repeat(factor, 0).repeat(factor, 1)
    result = marker_detector.detect(
        write_geotiff(tmp_path / "a.tif", pixels, 0.1 / factor, **layout), scale=1 / factor, confidence=0.2
    )
    assert sorted((result.boxes / factor).round(3).tolist()) == get_marker_boxes(corners)
    assert result.area_ha == pytest.approx(480 * 128 * TRUE_M2 / 1e4)


def test_rotated_mosaic_is_read_by_windows(marker_detector, tmp_path):
    corners = make_lattice(600, step=96, column_count=50)
    upright = marker_detector.detect(write_geotiff(tmp_path / "a.tif", draw_markers((4800, 1280), corners)), scale=1)
    transform = Affine(0, -0.1, EAST + 480, -0.1, 0, NORTH)
    rotated = marker_detector.detect(
        write_geotiff(tmp_path / "b.tif", np.rot90(draw_markers((4800, 1280), corners)), transform=transform), scale=1
    )
    assert rotated.count == 600
    assert sorted(rotated.lonlat.round(8).tolist()) == sorted(upright.lonlat.round(8).tolist())


@pytest.fixture
def pixels_read(monkeypatch):
    sizes, read = [], BandReader.read
    monkeypatch.setattr(
        BandReader,
        "read",
        lambda self, file, window: sizes.append(window.width * window.height) or read(self, file, window),
    )
    return sizes


def test_overviews_are_used(marker_detector, pixels_read, tmp_path):
    path = write_geotiff(
        tmp_path / "a.tif", draw_markers((320, 320), make_lattice(5)).repeat(8, 0).repeat(8, 1), 0.0125, tiled=True
    )
    with rasterio.open(path, "r+") as file:
        file.build_overviews([2, 4, 8])
    assert sorted((marker_detector.detect(path).boxes / 8).tolist()) == get_marker_boxes(make_lattice(5))
    assert pixels_read == [640 * 640]


def open_sparse(path, side, **layout):
    profile = {"crs": UTM, "transform": make_north_up_transform(0.1), "nodata": 0, "sparse_ok": True, "bigtiff": "YES"}
    return rasterio.open(path, "w", "GTiff", side, side, 3, dtype="uint8", compress="deflate", **profile, **layout)


@pytest.mark.parametrize("layout", [{"tiled": True}, {"blockysize": 16}])
def test_a_50000_px_bigtiff_is_read_in_small_windows(marker_detector, pixels_read, tmp_path, layout):
    with open_sparse(tmp_path / "a.tif", 50_000, **layout) as file:
        file.write(
            draw_markers((640, 640), make_lattice(30)).transpose(2, 0, 1), window=Window(49_360, 49_360, 640, 640)
        )
    result = marker_detector.detect(tmp_path / "a.tif", scale=1)
    assert sorted((result.boxes - 49_360).tolist()) == get_marker_boxes(make_lattice(30))
    assert result.area_ha == pytest.approx(64 * 64 * TRUE_M2 / 1e4, rel=0.001)
    assert max(pixels_read) <= 8_000_000


def test_a_tiny_file_that_declares_a_huge_size_is_refused(marker_detector, pixels_read, tmp_path):
    open_sparse(tmp_path / "a.tif", 100_000, tiled=True, blockxsize=1024, blockysize=1024).close()
    open_sparse(tmp_path / "b.tif", 1_000_000, tiled=True, blockxsize=8192, blockysize=8192).close()
    jpeg = encode_image(draw_markers((64, 64)), "JPEG").replace(b"\x08\x00\x40\x00\x40", b"\x08\x30\x00\x30\x00")
    for file, error in [
        (tmp_path / "a.tif", BadImage),
        ((tmp_path / "a.tif").read_bytes(), TooLarge),
        (tmp_path / "b.tif", TooLarge),
        (jpeg, BadImage),
    ]:
        with pytest.raises(error, match=r"\d{5} x \d{5}"):
            marker_detector.detect(file)
    assert not pixels_read


def test_files_that_point_to_other_files_are_refused(marker_detector, tmp_path):
    target = write_geotiff(tmp_path / "target.tif", draw_markers((64, 64)))
    source = f"<SimpleSource><SourceFilename>{target}</SourceFilename></SimpleSource>"
    vrt = f'<VRTDataset rasterXSize="64" rasterYSize="64"><VRTRasterBand band="1">{source}</VRTRasterBand></VRTDataset>'
    (tmp_path / "vrt.tif").write_text(vrt)
    with rasterio.open(write_geotiff(tmp_path / "tagged.tif", draw_markers((64, 64))), "r+") as file:
        file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=str(target))
    write_geotiff(tmp_path / "beside.tif", draw_markers((64, 64)))
    (tmp_path / "beside.tif.ovr").write_text(vrt)
    for name in ("vrt", "tagged", "beside"):
        with pytest.raises(UnsupportedFormat):
            marker_detector.detect(tmp_path / f"{name}.tif")


@pytest.mark.parametrize("layout", [{}, {"compress": "deflate", "tiled": True}, {"compress": "jpeg", "tiled": True}])
@pytest.mark.parametrize("cores", [1, 8])
def test_a_truncated_raster_is_never_counted_in_part(marker_detector, tmp_path, layout, cores, monkeypatch):
    monkeypatch.setattr("crowncount.survey.imagery.raster.count_usable_cores", lambda: cores)
    content = write_geotiff(tmp_path / "a.tif", draw_markers((3000, 700), make_lattice(50)), **layout).read_bytes()
    assert marker_detector.detect(content, confidence=0.1).count == 50
    with pytest.raises(BadImage, match=r"^The raster is damaged or cut short\. Copy or export it again\.$"):
        marker_detector.detect(content[: len(content) * 9 // 10])


def test_a_truncated_png_with_alpha_is_refused(marker_detector):
    content = encode_image(Image.fromarray(draw_markers((600, 600), make_lattice(50))).convert("RGBA"))
    with pytest.raises(BadImage, match="cut short"):
        marker_detector.detect(content[: len(content) // 2])


def test_damage_within_a_jpeg_or_a_jpeg_block_is_refused(marker_detector, tmp_path):
    canopy = draw_canopy(1024, 1024, seed=0)
    photo, raster = (
        encode_image(canopy, "JPEG"),
        write_geotiff(tmp_path / "a.tif", canopy, compress="jpeg", tiled=True).read_bytes(),
    )
    for content, patch in ((photo, bytes(len(photo) // 5)), (raster, b"\xff\xd9")):
        middle = len(content) // 2
        with pytest.raises(BadImage, match="damaged"):
            marker_detector.detect(content[:middle] + patch + content[middle + len(patch) :], scale=1)
    assert marker_detector.detect(photo[:-2] + b"\0\0\0\xff\xd9", scale=1).count == 0  # a camera's padding is harmless


@pytest.mark.parametrize(
    ("fill", "profile"),
    [(np.uint8(0), {"photometric": "RGB", "alpha": "YES"}), (np.uint8(255), {"nodata": 0}), (np.float32(-9999), {})],
)
def test_undeclared_border_fill_is_empty_ground(marker_detector, tmp_path, fill, profile):
    values = draw_markers((800, 400), make_lattice(5)).astype(fill.dtype)
    values[:, 400:] = fill
    values = np.dstack([values, np.full((400, 800), 255, np.uint8)]) if "alpha" in profile else values
    result = marker_detector.detect(write_geotiff(tmp_path / "a.tif", values, **profile))
    assert (result.count, result.area_ha) == (5, pytest.approx(0.16, rel=0.002))
    assert "taken as empty" in result.warnings[0]


@pytest.mark.parametrize("quality", [30, 70, 75, 90])
@pytest.mark.parametrize(("fill", "nodata"), [(0, 0), (0, None), (255, None)])
def test_border_fill_is_empty_ground_after_jpeg_compression(marker_detector, tmp_path, quality, fill, nodata):
    pixels = draw_canopy(400, 400, seed=1).clip(40, 215)
    outside = np.abs(np.indices((400, 400)) - 199.5).sum(axis=0) > 200
    pixels[outside] = fill
    lossy = {"compress": "jpeg", "photometric": "ycbcr", "jpeg_quality": quality, "tiled": True}
    result = marker_detector.detect(write_geotiff(tmp_path / "a.tif", pixels, nodata=nodata, **lossy))
    assert result.area_ha == pytest.approx(0.16 * np.mean(~outside), rel=0.015)


def open_source(file):
    return closing(open_image(file, Options(), SurveySettings()))


def test_small_raster_with_oversized_blocks_is_rejected(tmp_path):
    open_sparse(tmp_path / "a.tif", 64, tiled=True, blockxsize=4096, blockysize=4096).close()
    with pytest.raises(TooLarge, match="blocks of 4096 x 4096"):
        open_source(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("layout", "forward_only"),
    [
        ({"compress": "deflate", "blockysize": 3000}, True),
        ({"compress": "deflate", "blockysize": 3000, "bigtiff": "YES"}, True),
        ({"compress": "deflate", "blockysize": 1}, False),
        ({"compress": "deflate", "tiled": True}, False),
        ({"blockysize": 3000}, False),
    ],
)
def test_single_compressed_strip_is_forward_only(tmp_path, layout, forward_only):
    with open_source(write_geotiff(tmp_path / "a.tif", draw_markers((64, 3000)), **layout)) as source:
        assert source.forward_only == forward_only


def test_preview_is_cancelled_between_strips(pixels_read, tmp_path):
    with open_sparse(tmp_path / "a.tif", 20_000, tiled=True) as file:
        file.write(np.ones((3, 8, 8), np.uint8), window=Window(0, 0, 8, 8))

    def check_cancelled():
        if pixels_read:
            raise ValueError("cancelled")

    with open_source(tmp_path / "a.tif") as source, pytest.raises(ValueError, match="cancelled"):
        source.read_preview((1000, 1000), check_cancelled)
    assert len(pixels_read) == 1


@pytest.mark.parametrize("transform", [None, make_north_up_transform(0.1), Affine(0, -0.1, EAST, -0.1, 0, NORTH)])
def test_crop_uses_upright_pixel_coordinates(tmp_path, transform):
    pixels = draw_canopy(300, 200, seed=3)
    with open_source(
        write_geotiff(tmp_path / "a.tif", pixels, transform=transform) if transform else encode_image(pixels)
    ) as source:
        assert np.array_equal(read_crop(source, (30, 20, 130, 70), (100, 50)), pixels[20:70, 30:130])
        for size in ((50, 25), (300, 150)):
            expected = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR, (30, 20, 130, 70)))
            assert np.abs(read_crop(source, (30, 20, 130, 70), size) - expected.astype(int)).mean() < 3


def test_multiband_raster_is_read_without_log_messages(marker_detector, tmp_path, caplog, recwarn):
    path = write_geotiff(tmp_path / "a.tif", np.dstack([draw_markers((64, 64))] * 3)[..., :7].astype(np.uint16))
    assert marker_detector.detect(path, bands="1,2,3").count == 0
    assert not caplog.records and not recwarn.list


def test_a_raw_file_is_not_counted_from_its_thumbnail(marker_detector):
    with pytest.raises(UnsupportedFormat, match="raw image"):
        marker_detector.detect(encode_image(draw_markers((256, 192)), "TIFF", tiffinfo={50706: b"\1\4\0\0"}))


def test_the_deadline_applies_to_the_first_block_that_holds_ground(marker_detector, tmp_path, monkeypatch):
    pixels = draw_markers((6400, 640))
    pixels[:, :3200] = 0
    order = DetectionRequest(
        write_geotiff(tmp_path / "a.tif", pixels, tiled=True), marker_detector.model, Options(), deadline=1e-9
    )
    engine, deadlines = marker_detector._engine, []
    infer = engine.infer
    monkeypatch.setattr(engine, "infer", lambda work: deadlines.append(work.deadline) or infer(work))
    asyncio.run(detect_trees(order, engine, SurveySettings()))
    first, *later = deadlines
    assert first is not None and set(later) == {None}


def test_an_elevation_model_is_refused(marker_detector, tmp_path):
    with pytest.raises(UnsupportedFormat, match="elevation model"):
        marker_detector.detect(write_geotiff(tmp_path / "dsm.tif", np.ones((64, 64, 1), np.float32)))


@pytest.mark.parametrize("crs", [None, 'LOCAL_CS["site",UNIT["metre",1]]', "EPSG:4326"])
def test_no_usable_crs_gives_pixel_boxes_and_no_map(marker_detector, tmp_path, crs):
    result = marker_detector.detect(
        write_geotiff(tmp_path / "a.tif", draw_markers((640, 640), make_lattice(2)), crs=crs)
    )
    assert [set(tree) for tree in result.to_dict()["trees"]] == [{"id", "species", "confidence", "box"}] * 2
    assert result.area_ha is result.ground.gsd_m is None
    with pytest.raises(BadInput, match="coordinate reference system"):
        save(result, tmp_path / "a.geojson")


def test_parallel_reads_return_the_same_pixels_as_sequential_ones(tmp_path):
    pixels = np.random.default_rng(0).integers(1, 255, (1024, 1024, 3), np.uint8)
    path = write_geotiff(tmp_path / "a.tif", pixels, tiled=True, compress="deflate")
    windows = [
        pixel_window.Window(left, top, left + 300, top + 300)
        for left in range(0, 700, 140)
        for top in range(0, 700, 140)
    ]
    with closing(open_image(path, Options(), SurveySettings())) as source, ThreadPoolExecutor(8) as readers:
        regions = list(readers.map(lambda window: source.read(window, (1024, 1024)), windows))
    for (left, top, right, bottom), region in zip(windows, regions, strict=True):
        assert np.array_equal(region.image, pixels[top:bottom, left:right])
    with pytest.raises(BadImage):
        source.read(windows[0], (1024, 1024))
