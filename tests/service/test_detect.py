"""The HTTP interface, on a real server with the CPU runtime."""

import csv
import io
import json
import socket
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
from PIL import Image

from crowncount.engines.model import BUNDLED_MODEL
from crowncount.engines.probe import draw_canopy
from crowncount.service.http.schemas import Detection
from crowncount.survey.export.formats import FORMATS
from crowncount.survey.options import FormatName
from tests.support.clients import ADMIN_KEY, WITH_ADMIN_KEY
from tests.support.images import encode_image, write_geotiff
from tests.support.models import draw_markers, get_marker_boxes, make_lattice
from tests.support.server import Server, wait_until

TILE = encode_image(draw_markers((640, 640), make_lattice(3), [(320, 320)]))
JPEG = encode_image(draw_canopy(640, 640, seed=0), "JPEG")


@pytest.fixture(scope="module")
def server(tmp_path_factory, markers):
    env = {"CROWNCOUNT_MAX_BODY_BYTES": 3_000_000, "CROWNCOUNT_UPLOAD_TIMEOUT_S": 2}
    env |= WITH_ADMIN_KEY | {"CROWNCOUNT_NO_AUTH": "true"}
    with Server(tmp_path_factory.mktemp("server"), "--model", markers, "--model", BUNDLED_MODEL, env=env) as running:
        yield running


def make_png_with_declared_size(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return TILE[:12] + header + struct.pack(">I", zlib.crc32(header)) + TILE[33:]


def assert_problem(response, status, cause):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json"), (
        response.text
    )
    assert response.json()["status"] == status
    assert response.json()["request_id"] == response.headers["x-request-id"]
    assert cause in response.json()["detail"]


def test_response_matches_schema_and_lists_trees(server):
    response = server.detect(TILE, gsd_m=0.1).json()
    Detection.model_validate(response)
    assert (response["count"], response["counts"], response["warnings"]) == (4, {"red": 3, "blue": 1}, [])
    assert sorted(tree["box"] for tree in response["trees"]) == get_marker_boxes([*make_lattice(3), (320, 320)])


def test_multipart_and_raw_body_give_equal_responses(server):
    assert server.http.post("/v1/detect", files={"file": TILE}).json() == server.detect(TILE).json()


def test_options_in_the_form_are_applied(server):
    response = server.http.post("/v1/detect", files={"file": TILE}, data={"confidence": "1"}).json()
    assert (response["options"]["confidence"], response["count"]) == (1, 0)


def test_several_models_are_served(server):
    listed = server.http.get("/v1/models").json()["models"]
    assert [(model["name"], model["default"]) for model in listed] == [("markers", True), ("crowns", False)]
    response = server.detect(JPEG, model="crowns").json()
    assert response["model"]["sha256"] == listed[1]["sha256"]
    assert response["count"] >= 30 and response["model"]["precision"] == listed[1]["precision"]


def test_geotiff_with_plots_matches_python_api(server, marker_detector, tmp_path):
    raster = write_geotiff(
        tmp_path / "a.tif", draw_markers((1400, 700), make_lattice(150, step=64)), compress="deflate"
    )
    lon, lat = marker_detector.detect(raster).lonlat.mean(axis=0)
    ring = [[lon, lat - 1], [lon + 1, lat - 1], [lon + 1, lat + 1], [lon, lat + 1], [lon, lat - 1]]
    (plots := tmp_path / "p.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    response = server.http.post("/v1/detect", files={"file": raster.read_bytes(), "plots": plots.read_bytes()}).json()
    Detection.model_validate(response)
    assert response == marker_detector.detect(raster, plots=plots).to_dict()
    assert 0 < response["plots"][0]["count"] < response["count"] == 150


def test_every_format_is_offered(server, tmp_path):
    raster = write_geotiff(tmp_path / "a.tif", draw_markers((640, 640), make_lattice(5))).read_bytes()
    assert set(FormatName.__args__) == set(FORMATS)
    assert len(server.detect(raster, format="geojson").json()["features"]) == 5
    assert len(list(csv.DictReader(io.StringIO(server.detect(raster, format="csv").text)))) == 5
    assert Image.open(io.BytesIO(server.detect(raster, format="jpeg").content)).format == "JPEG"
    assert server.detect(raster, format="gpkg").content.startswith(b"SQLite")
    assert server.detect(raster, format="parquet").content.startswith(b"PAR1")
    assert server.detect(raster, format="fgb").content.startswith(b"fgb")


def test_report_is_attachment_and_heights_is_form_field(server, tmp_path):
    raster = write_geotiff(tmp_path / "a.tif", draw_markers((640, 640), make_lattice(5))).read_bytes()
    canopy = np.zeros((64, 64, 1), np.float32)
    canopy[:8] = 12.5
    heights = write_geotiff(tmp_path / "h.tif", canopy, gsd_m=1).read_bytes()
    response = server.http.post("/v1/detect", files={"file": raster, "heights": heights}).json()
    assert [tree["height_m"] for tree in response["trees"]] == [12.5] * 5
    assert server.detect(raster, format="html").headers["content-disposition"].startswith("attachment")


def test_csv_response_has_warnings_header(server):
    response = server.detect(encode_image(draw_markers((320, 320))), format="csv")
    assert "letterboxed" in json.loads(response.headers["x-crowncount-warnings"])[0]


BAD_BODIES = {
    "empty": (b"", 400, "empty"),
    "truncated JPEG": (JPEG[: len(JPEG) // 2], 400, "cut short"),
    "truncated JPEG with an end marker": (JPEG[: len(JPEG) // 2] + b"\xff\xd9", 400, "cut short"),
    "JPEG header alone": (JPEG[:30], 400, "cut short"),
    "truncated PNG": (TILE[: len(TILE) // 2], 400, "cut short"),
    "truncated TIFF": (encode_image(draw_markers((64, 64)), "TIFF")[:5000], 400, "cut short"),
    "text": (b'{"image": "aGk="}', 415, "not an image"),
    "VRT": (b'<VRTDataset rasterXSize="9" rasterYSize="9"/>', 415, "points to other files"),
    "too many bytes": (JPEG + bytes(3_000_000), 413, "3,000,000 bytes"),
    "too many pixels": (make_png_with_declared_size(60_000, 60_000), 413, "60000 x 60000"),
}


def test_invalid_bodies_report_cause_and_do_not_affect_other_requests(server):
    with ThreadPoolExecutor(8) as pool:
        sent = [
            (pool.submit(server.detect, body), pool.submit(server.detect, TILE)) for body, *_ in BAD_BODIES.values()
        ]
    for (bad, good), (_, status, cause) in zip(sent, BAD_BODIES.values(), strict=True):
        assert_problem(bad.result(), status, cause)
        assert good.result().json()["count"] == 4


def test_size_limit_applies_to_chunked_body(server):
    assert_problem(server.detect(iter([bytes(1_000_000)] * 4)), 413, "too large")


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"confidence": 50}, 422, "confidence"),
        ({"gsd_m": "nan"}, 422, "gsd_m"),
        ({"gsd_m": "0,05"}, 422, "gsd_m=0,05"),
        ({"conf": 0.5}, 422, "no option 'conf'"),
        ({"iou": [0.1, 0.2]}, 422, "twice"),
        ({"format": "xml"}, 422, "format"),
        ({"format": "geojson"}, 422, "no coordinate reference system"),
        ({"format": "plots_csv"}, 422, "needs `plots`"),
        ({"model": "oaks"}, 404, "markers, crowns"),
    ],
)
def test_invalid_options_report_cause(server, options, status, cause):
    assert_problem(server.detect(TILE, **options), status, cause)


def test_invalid_forms_report_cause(server):
    assert_problem(server.http.post("/v1/detect", files={"image": TILE}), 422, "no field named 'file'")
    assert_problem(server.http.post("/v1/detect", files=[("file", TILE)] * 2), 422, "more than once")
    assert_problem(server.detect(TILE, {"content-type": "multipart/form-data"}), 400, "boundary")
    assert_problem(
        server.detect(b"--b\r\n\r\nhalf", {"content-type": "multipart/form-data; boundary=b"}), 400, "cut short"
    )


def test_stalled_upload_times_out(server):
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(b"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\nhalf")
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_request_id_is_echoed_and_logged(server):
    assert server.detect(TILE, {"x-request-id": "flight-7"}).headers["x-request-id"] == "flight-7"
    (entry,) = wait_until(
        lambda: [entry for entry in server.read_log_entries() if entry.get("request_id") == "flight-7"]
    )
    assert (entry["status"], entry["trees"], entry["path"]) == (200, 4, "/v1/detect")


def test_docs_list_options_and_load_no_external_assets(server):
    operation = server.http.get("/openapi.json").json()["paths"]["/v1/detect"]["post"]
    assert {"model", "confidence", "iou", "gsd_m", "scale", "format"} <= {
        item["name"] for item in operation["parameters"]
    }
    page = server.http.get("/docs").text
    assert "swagger" in page and "https://" not in page


def test_startup_fails_if_port_is_in_use(server, tmp_path):
    assert "Cannot listen" in Server(tmp_path, "--port", server.port).read_startup_error()


@pytest.mark.parametrize(
    ("arguments", "key", "statuses"),
    [
        ((), "s3cret", [401, 401, 200]),
        (("--host", "0.0.0.0"), "", [401, 401, 401]),
        (("--host", "0.0.0.0", "--no-auth"), "s3cret", [200, 200, 200]),
    ],
)
def test_detection_requires_key_unless_no_auth(tmp_path, markers, arguments, key, statuses):
    with Server(tmp_path, "--model", markers, "--workers", 1, *arguments, env={"CROWNCOUNT_ADMIN_KEY": key}) as server:
        headers = [{}, {"authorization": "Bearer wrong"}, {"authorization": "Bearer s3cret"}]
        assert [server.detect(TILE, item).status_code for item in headers] == statuses
        assert [server.http.get("/v1/models", headers=item).status_code for item in headers] == statuses
        assert [server.get_status(path) for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
        assert "s3cret" not in server.log.read_text()


def test_problem_names_the_offending_parameter(server):
    assert server.detect(TILE, gsd_m="0,05").json()["parameter"] == "gsd_m"
    assert server.http.post("/v1/detect", files={"file": TILE}, data={"iou": "2"}).json()["parameter"] == "iou"
    problem = server.http.post("/v1/session", json={"name": "<b>", "password": ""}).json()
    assert problem["parameter"] == "name" and problem["detail"].startswith("`name`: ")
    assert server.detect(b"").json()["parameter"] is None


def test_size_errors_suggest_a_job_only_if_a_job_would_accept_the_image(server, tmp_path):
    profile = {"width": 20_000, "height": 20_000, "count": 3, "dtype": "uint8", "tiled": True, "sparse_ok": True}
    rasterio.open(tmp_path / "large.tif", "w", "GTiff", **profile).close()
    suggesting = [server.detect((tmp_path / "large.tif").read_bytes()), server.detect(b"II*\0" + bytes(3_000_000))]
    others = [
        server.detect(make_png_with_declared_size(60_000, 60_000)),
        server.detect(JPEG + bytes(3_000_000), {"content-type": "image/jpeg"}),
        server.detect(encode_image(draw_markers((2100, 2100))), scale=16),
    ]
    assert {response.status_code for response in suggesting + others} == {413}
    assert ["/v1/jobs" in response.text for response in suggesting + others] == [True] * 2 + [False] * 3


def test_stalled_tus_patch_gets_a_status_that_clients_retry(server):
    key = {"authorization": f"Bearer {ADMIN_KEY}"}
    path = "/v1/" + server.http.post("/v1/uploads", headers=key | {"upload-length": "100"}).headers["location"]
    headers = key | {"host": "localhost", "content-type": "application/offset+octet-stream"}
    lines = [f"{name}: {value}" for name, value in (headers | {"upload-offset": 0, "content-length": 100}).items()]
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall("\r\n".join([f"PATCH {path} HTTP/1.1", *lines, "", "half"]).encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 409")
    assert server.http.head(path, headers=key).headers["upload-offset"] == "4"
