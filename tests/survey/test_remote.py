"""Imagery, plots and heights at URLs, on a local HTTP server and a real S3 server."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import rasterio.shutil
from affine import Affine

from crowncount.cli import app
from crowncount.errors import BadImage, BadInput, Unavailable, UnsupportedFormat
from crowncount.survey.imagery.opening import open_image
from crowncount.survey.imagery.window import Window
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.remote import RemoteFile
from tests.support.clients import TRUE_10_CM, make_plots_geojson
from tests.support.file_server import FileServer
from tests.support.images import encode_image, make_north_up_transform, write_geotiff
from tests.support.models import draw_markers, make_lattice
from tests.support.stores import run_s3_server

SIDE_PX = 4096


@pytest.fixture(scope="module")
def mosaic(tmp_path_factory):
    """A cloud-optimised GeoTIFF of 900 trees, with noise in the green band so that every block has a similar size."""
    directory = tmp_path_factory.mktemp("mosaic")
    pixels = draw_markers((SIDE_PX, SIDE_PX), make_lattice(900, step=136, column_count=30))
    pixels[..., 1] |= np.random.default_rng(0).integers(0, 2, pixels.shape[:2], np.uint8)
    plain = write_geotiff(directory / "plain.tif", pixels, TRUE_10_CM)
    rasterio.shutil.copy(
        plain, directory / "mosaic.tif", "COG", compress="deflate", level=1, blocksize=256, overviews="none"
    )
    return directory / "mosaic.tif"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("crowncount.survey.remote._RETRY_DELAYS_S", (0, 0))
    with FileServer() as running:
        yield running


def read_window(source, left, top):
    return source.read(Window(left, top, left + 300, top + 300), (SIDE_PX, SIDE_PX)).image


def test_remote_mosaic_gives_the_local_result_and_is_transferred_once(marker_detector, mosaic, server):
    url = server.add_file("/flights/杉 林.tif", mosaic.read_bytes())
    result = marker_detector.detect(url + "?signature=secret")
    assert result.count == 900 and result.to_dict() == marker_detector.detect(mosaic).to_dict()
    assert result.file.name == "杉 林.tif"
    assert sum(server.sent_sizes) < 1.05 * mosaic.stat().st_size
    assert set(server.requested_paths) == {"/flights/杉 林.tif"}  # and no sidecars


def test_source_that_changes_after_connecting_is_rejected(mosaic, server):
    url = server.add_file("/a.tif", mosaic.read_bytes())
    file = RemoteFile.connect(url, SurveySettings())
    with closing(open_image(file, Options(), SurveySettings())) as source:
        read_window(source, 0, 0)
        server.files["/a.tif"] += b"changed"
        with pytest.raises(BadInput, match="no longer has the same ETag"):
            read_window(source, 2000, 2000)
    with pytest.raises(BadInput, match="no longer has the same ETag"):
        RemoteFile.connect(url, SurveySettings(), file.etag)


def test_redirect_is_followed_only_for_a_local_user(marker_detector, server):
    server.add_file("/photo.png", encode_image(draw_markers((640, 640), make_lattice(3))))
    url = server.add_file("/link", "/photo.png")
    with pytest.raises(BadInput, match="redirects"):
        RemoteFile.connect(url, SurveySettings())
    assert server.requested_paths == ["/link"]
    assert marker_detector.detect(url).count == 3


def test_vrt_and_overview_links_are_not_followed(marker_detector, server, tmp_path):
    vrt = f'<VRTDataset rasterXSize="9" rasterYSize="9"><SourceFilename>/vsicurl/{server.url}/b.tif</SourceFilename>'
    with rasterio.open(path := write_geotiff(tmp_path / "a.tif", draw_markers((64, 64))), "r+") as dataset:
        dataset.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=f"/vsicurl/{server.url}/b.tif")
    for content in vrt.encode(), path.read_bytes():
        with pytest.raises(UnsupportedFormat, match="points to"):
            marker_detector.detect(server.add_file("/a.tif", content))
    assert set(server.requested_paths) == {"/a.tif"}


def test_errors_name_the_cause_and_omit_the_query(marker_detector, server, tmp_path):
    with pytest.raises(BadInput, match=r"/none.tif cannot be read: HTTP 404"):
        marker_detector.detect(f"{server.url}/none.tif?signature=secret")
    content = write_geotiff(tmp_path / "a.tif", draw_markers((640, 640), make_lattice(3)), tiled=True).read_bytes()
    with pytest.raises(BadImage, match="cut short"):
        marker_detector.detect(server.add_file("/cut.tif", content[:-200_000]))
    server.error_statuses += [503, 429]
    assert marker_detector.detect(server.add_file("/a.tif", content)).count == 3
    server.error_statuses += [503] * 3
    with pytest.raises(Unavailable, match="HTTP 503"):
        marker_detector.detect(f"{server.url}/a.tif")


def test_server_without_range_support_works_only_for_small_files(marker_detector, monkeypatch):
    with FileServer(supports_ranges=False) as server:
        url = server.add_file("/a.png", encode_image(draw_markers((640, 640), make_lattice(3))))
        assert (marker_detector.detect(url).count, len(server.requested_paths)) == (3, 1)
        monkeypatch.setattr("crowncount.survey.remote._MAX_UNRANGED_BYTES", 100)
        with pytest.raises(BadInput, match="does not support range requests"):
            marker_detector.detect(url)


def test_threads_open_and_read_remote_rasters_concurrently(mosaic, server):
    def read_diagonal(image, offset):
        with closing(open_image(image, Options(), SurveySettings())) as source:
            return read_window(source, offset, offset)

    url, offsets = server.add_file("/a.tif", mosaic.read_bytes()), range(0, 3200, 100)
    with ThreadPoolExecutor(8) as pool:
        windows = list(pool.map(read_diagonal, [url] * len(offsets), offsets))
    assert all(np.array_equal(window, read_diagonal(mosaic, at)) for window, at in zip(windows, offsets, strict=True))


def test_s3_object_is_read_by_ranges_and_pinned_to_its_etag(mosaic, monkeypatch):
    with run_s3_server() as (env, client):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        settings, url = SurveySettings(), "s3://forest/杉 林/a+b.tif"
        client.put("杉 林/a+b.tif", mosaic)
        with (
            closing(open_image(url, Options(), settings)) as remote,
            closing(open_image(mosaic, Options(), settings)) as local,
        ):
            assert np.array_equal(read_window(remote, 700, 900), read_window(local, 700, 900))
            client.put("杉 林/a+b.tif", io.BytesIO(mosaic.read_bytes() + b"changed"))
            with pytest.raises(BadInput, match="no longer has the same ETag"):
                read_window(remote, 2000, 2000)
        for bad_url, cause in {"s3://forest/none.tif": "does not exist", "s3://forest/杉 林/": "is a prefix"}.items():
            with pytest.raises(BadInput, match=cause):
                RemoteFile.connect(bad_url, settings)
        with pytest.raises(BadInput, match="denied"):
            RemoteFile.connect(url, SurveySettings(s3_secret_access_key="wrong"))


def test_command_transfers_under_a_fifth_for_plots_that_cover_a_tenth(markers, mosaic, server, tmp_path):
    url = server.add_file("/a.tif", mosaic.read_bytes())
    plots_url = server.add_file("/plots.geojson", make_plots_geojson(tenth=(140, 140, 269.5, 269.5)))
    output = tmp_path / "trees.json"
    app(
        ["detect", url, "--plots", plots_url, "--within-plots", "--model", str(markers), "-o", str(output)],
        standalone_mode=False,
    )
    assert json.loads(output.read_text())["count"] == 9 * 9
    assert sum(server.sent_sizes) < 0.2 * mosaic.stat().st_size


def test_remote_tiles_are_counted_as_one(marker_detector, server, tmp_path):
    pixels, urls = draw_markers((640, 640), make_lattice(3)), []
    for index in range(2):
        transform = make_north_up_transform(TRUE_10_CM) @ Affine.translation(640 * index, 0)
        urls.append(
            server.add_file(
                f"/{index}.tif", write_geotiff(tmp_path / "a.tif", pixels, transform=transform).read_bytes()
            )
        )
    assert marker_detector.detect_as_one(urls).count == 6
