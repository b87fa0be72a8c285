"""The Open Inference Protocol, through NVIDIA's own client."""

import base64
import json
import struct

import numpy as np
import pytest
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException

from crowncount.service.http.tensors import JSON_LENGTH_HEADER
from tests.support.images import encode_image, write_geotiff
from tests.support.models import draw_markers, get_marker_boxes, make_lattice, write_marker_model
from tests.support.server import Server, wait_until

SECRET = "the-key-of-these-tests"
TILE = encode_image(draw_markers((640, 640), make_lattice(3), [(320, 320)]))
INFER = "/v2/models/markers/infer"


def make_auth_headers():
    return {"Authorization": f"Bearer {SECRET}"}  # new each time: the client adds to the headers that it is given


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    model = write_marker_model(directory / "markers.onnx", names=("red", "香蕉"), gsd_m=0.1, model_version="7")
    env = {"CROWNCOUNT_ADMIN_KEY": SECRET, "CROWNCOUNT_MAX_BODY_BYTES": 3_000_000}
    with Server(directory, "--model", model, env=env) as running:
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as connected:
        yield connected


def make_file_input(content, name="image", binary=True):
    data = np.array([content if binary else base64.b64encode(content)], object)
    return triton.InferInput(name, [1], "BYTES").set_data_from_numpy(data, binary_data=binary)


def decode_strings(values):
    return [text.decode() if isinstance(text, bytes) else text for text in values]


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    assert client.is_model_ready("markers", headers=make_auth_headers()) and client.is_model_ready(
        "markers", "7", headers=make_auth_headers()
    )
    assert not client.is_model_ready("oaks", headers=make_auth_headers()) and not client.is_model_ready(
        "markers", "8", headers=make_auth_headers()
    )
    metadata = client.get_model_metadata("markers", headers=make_auth_headers())
    assert (metadata["versions"], metadata["inputs"][0]["name"]) == (["7"], "image")

    response = client.infer(
        "markers", [make_file_input(TILE)], parameters={"gsd_m": 0.1}, headers=make_auth_headers()
    ).get_response()
    for declared, actual in zip(metadata["outputs"], response["outputs"], strict=True):
        assert (declared["name"], declared["datatype"]) == (actual["name"], actual["datatype"])
        assert [4 if side == -1 and actual["name"] != "warnings" else max(side, 0) for side in declared["shape"]] == (
            actual["shape"]
        )


@pytest.mark.parametrize("binary_input", [True, False])
@pytest.mark.parametrize("binary_output", [True, False])
def test_output_tensors_match_detect_response(server, client, binary_input, binary_output):
    names = "result", "species", "count", "boxes", "labels", "confidences"
    outputs = [triton.InferRequestedOutput(name, binary_output) for name in names]
    response = client.infer(
        "markers", [make_file_input(TILE, binary=binary_input)], "7", outputs, "mine", headers=make_auth_headers()
    )
    expected = server.detect(TILE, make_auth_headers()).json()
    assert json.loads(response.as_numpy("result")[0]) == expected
    assert response.as_numpy("count").tolist() == [4]
    assert sorted(response.as_numpy("boxes").tolist()) == get_marker_boxes([*make_lattice(3), (320, 320)])
    assert response.as_numpy("boxes").tolist() == [tree["box"] for tree in expected["trees"]]
    assert decode_strings(response.as_numpy("species")) == [tree["species"] for tree in expected["trees"]]
    assert [("red", "香蕉")[label] for label in response.as_numpy("labels")] == decode_strings(
        response.as_numpy("species")
    )
    assert response.as_numpy("confidences") == pytest.approx(
        [tree["confidence"] for tree in expected["trees"]], abs=1e-4
    )
    assert response.get_response()["id"] == "mine"


@pytest.mark.parametrize("binary", [True, False])
def test_image_with_no_trees_gives_empty_tensors(client, binary):
    outputs = [triton.InferRequestedOutput(name, binary) for name in ("boxes", "species")]
    response = client.infer(
        "markers", [make_file_input(encode_image(draw_markers((64, 64))))], outputs=outputs, headers=make_auth_headers()
    )
    assert (response.as_numpy("boxes").shape, response.as_numpy("species").shape) == ((0, 4), (0,))


def test_parameters_set_options_and_warnings_are_always_returned(client):
    image, count = (
        [make_file_input(encode_image(draw_markers((1000, 700), make_lattice(5))))],
        [triton.InferRequestedOutput("count")],
    )
    coarse = client.infer(
        "markers",
        image,
        outputs=count,
        headers=make_auth_headers(),
        parameters={"gsd_m": 0.35},
        priority=1,
        timeout=10**7,
    )
    assert "coarse" in coarse.get_response()["parameters"]["warnings"]
    configured = client.infer(
        "markers", image, headers=make_auth_headers(), parameters={"gsd_m": 0.1, "confidence": 0.5}
    )
    assert "parameters" not in configured.get_response()
    assert json.loads(configured.as_numpy("result")[0])["options"]["confidence"] == 0.5


def test_plots_are_a_second_input(server, client, tmp_path):
    raster = write_geotiff(tmp_path / "plot.tif", draw_markers((640, 640), make_lattice(3))).read_bytes()
    tree = server.detect(raster, make_auth_headers()).json()["trees"][0]
    ring = [[tree["lon"] + x * 1e-5, tree["lat"] + y * 1e-5] for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1))]
    plot = {"type": "Feature", "properties": {"name": "A"}, "geometry": {"type": "Polygon", "coordinates": [ring]}}
    plots = json.dumps({"type": "FeatureCollection", "features": [plot]}).encode()
    response = client.infer(
        "markers", [make_file_input(plots, "plots"), make_file_input(raster)], headers=make_auth_headers()
    )
    assert [(plot["name"], plot["count"]) for plot in json.loads(response.as_numpy("result")[0])["plots"]] == [("A", 1)]


def test_requests_count_in_the_metrics_of_detect(server, client):
    before = server.read_metric("crowncount_requests_total", status="200"), server.read_metric("crowncount_trees_total")
    client.infer("markers", [make_file_input(TILE)], headers=make_auth_headers())
    assert server.read_metric("crowncount_requests_total", status="200") == before[0] + 1
    assert server.read_metric("crowncount_trees_total") == before[1] + 4


def test_requests_are_in_the_history(server, client):
    client.infer("markers", [make_file_input(TILE)], headers=make_auth_headers() | {"X-Request-Id": "by-the-protocol"})
    path = "/v1/logs/inferences?text=by-the-protocol"
    (entry,) = wait_until(lambda: server.http.get(path, headers=make_auth_headers()).json()["entries"])
    assert (entry["user"], entry["model"], entry["status"], entry["trees"]) == ("admin-key", "markers@7", 200, 4)


def make_tensor_input(datatype, data, binary=True):
    return triton.InferInput("image", list(data.shape), datatype).set_data_from_numpy(data, binary)


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"headers": None}, 401, "key"),
        ({"model_name": "oaks"}, 404, "oaks"),
        ({"model_version": "8"}, 404, "markers@8"),
        ({"inputs": [make_file_input(b"not an image")]}, 415, "JPEG"),
        ({"inputs": [make_file_input(TILE[:-200])]}, 400, "cut short"),
        ({"inputs": [make_file_input(bytes(3_000_001))]}, 413, "limit"),
        ({"inputs": [make_file_input(TILE, "plots")]}, 422, "no input named 'image'"),
        ({"inputs": [make_file_input(TILE), make_file_input(TILE)]}, 422, "one file"),
        ({"inputs": [make_tensor_input("BYTES", np.array([TILE, TILE], object))]}, 422, "one file"),
        ({"inputs": [make_tensor_input("BYTES", np.array(["a photo!"], object), binary=False)]}, 422, "base64"),
        ({"inputs": [make_tensor_input("FP32", np.zeros((3, 8, 8), np.float32))]}, 422, "BYTES"),
        (
            {"inputs": [make_tensor_input("UINT8", np.zeros((3, 64, 64), np.uint8), binary=False)]},
            422,
            "over 1000 values",
        ),
        ({"outputs": [triton.InferRequestedOutput("masks")]}, 422, "no output 'masks'"),
        ({"outputs": [triton.InferRequestedOutput("labels", class_count=3)]}, 422, "classification"),
        ({"parameters": {"confidnce": 0.9}}, 422, "no option 'confidnce'"),
        ({"parameters": {"confidence": 2}}, 422, "confidence"),
        ({"parameters": {"format": "csv"}}, 422, "format"),
        ({"request_compression_algorithm": "gzip"}, 415, "compression"),
    ],
)
def test_invalid_requests_report_cause(client, changes, status, cause):
    with pytest.raises(InferenceServerException) as raised:
        client.infer(
            **{"model_name": "markers", "inputs": [make_file_input(TILE)], "headers": make_auth_headers()} | changes
        )
    assert raised.value.status() == str(status)
    assert cause in raised.value.message() and "decoding the response" not in raised.value.message()


@pytest.mark.parametrize(
    ("declared", "prefix", "tail", "length"),
    [(9, 0, b"", None), (0, -1, b"", None), (0, 0, b"more", None), (0, 0, b"", "-1"), (0, 0, b"", "9999999")],
)
def test_inconsistent_binary_lengths_are_rejected(server, declared, prefix, tail, length):
    image = {"name": "image", "datatype": "BYTES", "shape": [1]}
    text = json.dumps({"inputs": [image | {"parameters": {"binary_data_size": len(TILE) + 4 + declared}}]}).encode()
    body = text + struct.pack("<I", len(TILE) + prefix) + TILE + tail
    response = server.http.post(
        INFER, content=body, headers=make_auth_headers() | {"Inference-Header-Content-Length": length or str(len(text))}
    )
    assert (response.status_code, response.headers["content-type"], list(response.json())) == (
        422,
        "application/json",
        ["error"],
    )


def test_probes_have_the_bodies_that_kserve_reads_and_models_need_a_key(server):
    assert server.http.get("/v2/health/live").json() == {"live": True}
    assert server.http.get("/v2/health/ready").json() == {"ready": True}
    assert [server.get_status(f"/v2/models/markers{end}") for end in ("", "/ready", "/versions/7")] == [401] * 3


def test_raw_binary_request_takes_the_body_as_the_image(server):
    response = server.http.post(INFER, content=TILE, headers=make_auth_headers() | {JSON_LENGTH_HEADER: "0"})
    header_length = int(response.headers[JSON_LENGTH_HEADER])
    result = triton.InferenceServerClient.parse_response_body(response.content, header_length=header_length)
    assert (result.as_numpy("count").tolist(), result.as_numpy("boxes").shape) == ([4], (4, 4))
