"""Uploading, promoting and rolling back models."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

from crowncount.engines.model import BUNDLED_MODEL, Model
from crowncount.service.models import versions
from crowncount.service.settings import Settings
from crowncount.service.store.migration import migrate_database
from crowncount.service.store.state import Store
from crowncount.service.store.tables import Version
from tests.support.clients import ADMIN_KEY, WITH_ADMIN_KEY, ApiClient
from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice, write_marker_model
from tests.support.server import Server, wait_until

TILE = encode_image(draw_markers((160, 160), make_lattice(3)))
BUNDLED = Model.load(BUNDLED_MODEL)


def get_default_model(client):
    """Return the default model that all HTTP processes report, or None while they disagree."""
    seen = {"{name}@{version}".format(**client.request_json("GET", "/v1/models")["models"][0]) for _ in range(10)}
    return seen.pop() if len(seen) == 1 else None


def write_modified_model(path, change):
    model = onnx.load(write_marker_model(path))
    change(next(tensor for tensor in model.graph.initializer if tensor.name == "class_bias"))
    path.write_bytes(model.SerializeToString())
    return path


def test_promotion_under_100_users_fails_no_request(service, admin, tmp_path):
    old, new = (
        admin.upload_model(write_marker_model(tmp_path / "a.onnx", (160, 160), names=names), "swapped")
        for names in (("oak", "ash"), ("elm", "yew"))
    )
    admin.request_json("POST", f"/v1/versions/{old['id']}/promote")
    wait_until(lambda: get_default_model(admin) == "swapped@1")
    responses, stop = [], threading.Event()

    def send_requests():
        while not stop.is_set():
            response = admin.post("/v1/detect", content=TILE)
            responses.append(
                (response.json()["model"]["version"], *response.json()["counts"].items())
                if response.is_success
                else response.text
            )

    with ThreadPoolExecutor(100) as pool:
        users = [pool.submit(send_requests) for _ in range(100)]
        try:
            wait_until(lambda: len(responses) > 100)
            other_admin = ApiClient(service, ADMIN_KEY)
            assert other_admin.request_json("POST", f"/v1/versions/{new['id']}/promote")["rolls_back_to"] == "swapped@1"
            wait_until(lambda: {response[0] for response in responses[-100:]} == {"2"})
        finally:
            stop.set()
    assert [user.exception() for user in users] == [None] * 100
    assert set(responses) == {("1", ("oak", 3), ("ash", 0)), ("2", ("elm", 3), ("yew", 0))}

    job = admin.request_json("POST", "/v1/jobs", content=TILE)
    assert admin.delete(f"/v1/versions/{new['id']}").status_code == 409
    assert admin.post("/v1/versions/rollback", params={"to": BUNDLED.reference}).status_code == 409
    for expected in ("swapped@1", BUNDLED.reference):
        assert admin.request_json("POST", "/v1/versions/rollback", params={"to": expected})["default"] == expected
        wait_until(lambda expected=expected: get_default_model(admin) == expected)
    assert admin.post("/v1/versions/rollback").status_code == 409

    admin.wait_for_task("jobs", job)
    admin.request_json("DELETE", f"/v1/versions/{new['id']}")
    assert admin.get_result(job).json()["counts"] == {"elm": 3, "yew": 0}
    assert admin.upload_model(tmp_path / "a.onnx", "swapped")["reference"] == "swapped@3"


def write_nan_model(path):
    def set_nan(tensor):
        tensor.raw_data = np.float32([np.nan, np.nan]).tobytes()

    return write_modified_model(path, set_nan)


def test_model_with_nan_output_is_rejected_at_upload(admin, tmp_path):
    response = admin.post(
        "/v1/versions", files={"file": ("void.onnx", write_nan_model(tmp_path / "a.onnx").read_bytes())}
    )
    assert (response.status_code, "fails its self-check" in response.text) == (422, True)
    assert "void" not in admin.get("/v1/versions").text


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory, markers):
    """A store from an earlier release, with an unchecked version and one with the bundled model's reference."""
    directory = tmp_path_factory.mktemp("upgraded")
    migrate_database(settings := Settings(data_dir=directory / "data"), target="0003")
    store = Store(settings)
    for path, name, number in (
        (markers, BUNDLED.name, BUNDLED.version),
        (write_nan_model(directory / "a.onnx"), "spoilt", "1"),
    ):
        model = replace(Model.load(path), name=name, version=number)
        versions.store_files(store.files, model, None)
        with store.database.open_exclusive_session() as session:
            session.add(Version(name=name, number=int(number), facts=model.to_dict(), has_weights=False))
    with Server(directory, "--workers", 1, env=WITH_ADMIN_KEY) as server:
        admin = ApiClient(server, ADMIN_KEY)
        yield (
            admin,
            {version["reference"]: version["id"] for version in admin.request_json("GET", "/v1/versions")["versions"]},
        )


def test_model_that_fails_self_check_cannot_be_promoted_or_used(upgraded):
    admin, ids = upgraded
    before = get_default_model(admin)
    response = admin.post(f"/v1/versions/{ids['spoilt@1']}/promote")
    assert (response.status_code, "fails its self-check" in response.text) == (422, True)
    assert admin.request_json("GET", "/v1/versions")["default"] == get_default_model(admin) == before
    assert admin.read_log("actions", action="model.refused")[0]["subject"] == "spoilt@1"
    assert admin.post("/v1/detect", content=TILE, params={"model": "spoilt@1"}).status_code == 422
    assert "fails its self-check" in admin.run_job(TILE, state="failed", model="spoilt@1")["error"]


def test_stored_version_keeps_its_reference_if_bundled_model_has_the_same(upgraded):
    admin, ids = upgraded
    stored_reference, bundled = BUNDLED.reference, f"{BUNDLED.reference}-bundled"

    def detect_classes(model):
        return tuple(admin.request_json("POST", "/v1/detect", content=TILE, params={"model": model})["counts"])

    assert get_default_model(admin) == bundled
    assert (detect_classes(stored_reference), detect_classes(bundled)) == (("red", "blue"), BUNDLED.classes)
    assert admin.request_json("POST", f"/v1/versions/{ids[stored_reference]}/promote")["rolls_back_to"] == bundled
    assert admin.request_json("POST", "/v1/versions/rollback")["default"] == bundled
    admin.request_json("DELETE", f"/v1/versions/{ids[stored_reference]}")
    assert admin.post("/v1/detect", content=TILE, params={"model": stored_reference}).status_code == 404


def test_invalid_model_or_external_data_is_rejected(admin, tmp_path):
    def use_external_data(tensor):
        (tmp_path / "private").write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, str(tmp_path / "private"))
        tensor.ClearField("raw_data")

    before = admin.request_json("GET", "/v1/versions")
    uploads = {
        "not an ONNX file": ("a.onnx", b"\xff text"),
        "compiled TensorRT engine": ("a.engine", b"plan"),
        "in other files": ("a.onnx", write_modified_model(tmp_path / "a.onnx", use_external_data).read_bytes()),
        "not a detection model": ("a.onnx", write_marker_model(tmp_path / "b.onnx", task="segment").read_bytes()),
    }
    for cause, file in uploads.items():
        response = admin.post("/v1/versions", files={"file": file})
        assert (response.status_code, cause in response.text) == (422, True), response.text
    assert admin.request_json("GET", "/v1/versions") == before


def test_uploaded_checkpoint_runs_no_code(admin, tmp_path):
    torch = pytest.importorskip("torch")

    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"model": Touch()}, tmp_path / "a.pt")
    assert admin.post("/v1/versions", content=(tmp_path / "a.pt").read_bytes()).status_code == 422
    assert not (tmp_path / "touched").exists()


def test_new_version_skips_bundled_model_number(admin, markers):
    version = admin.upload_model(markers, "crowns")
    assert version["reference"] == f"crowns@{int(BUNDLED.version) + 1}"
    assert admin.get(f"/v1/versions/{version['id']}/file").content == markers.read_bytes()


def test_model_flag_overrides_promotion_and_missing_promoted_model_is_reported(tmp_path, markers, small_markers):
    with Server(tmp_path, "--model", markers, "--workers", 1, env=WITH_ADMIN_KEY) as server:
        admin = ApiClient(server, ADMIN_KEY)
        listed = admin.request_json("POST", f"/v1/versions/{admin.upload_model(small_markers, 'small')['id']}/promote")
        assert (listed["pinned"], listed["default"], get_default_model(admin)) == (True, "markers@1", "markers@1")
        assert "another `name`" in admin.post("/v1/runs", json={"name": "markers", "dataset": "0" * 32}).text
    next(tmp_path.glob("data/files/models/*/model.onnx")).unlink()
    with Server(tmp_path, "--workers", 1, env=WITH_ADMIN_KEY) as server:
        admin = ApiClient(server, ADMIN_KEY)
        response = admin.request_json("POST", "/v1/detect", content=TILE)
        assert response["model"]["name"] == "crowns" and "small@1, cannot run here" in response["warnings"][-1]
        assert admin.post("/v1/jobs", content=TILE).status_code == 409


def test_upload_sets_resolution_and_confidence_and_is_listed_for_users(admin, markers, tmp_path):
    query = {"name": "tuned", "gsd_m": 0.05, "confidence": 0.625}
    version = admin.request_json("POST", "/v1/versions", content=markers.read_bytes(), params=query)
    user = admin.create_user()
    listed = {model["reference"]: model for model in user.request_json("GET", "/v1/models")["models"]}
    assert [listed["tuned@1"][name] for name in ("gsd_m", "confidence", "default")] == [0.05, 0.625, False]
    options = user.request_json("POST", "/v1/detect?model=tuned@1&gsd_m=0.1", content=TILE)["options"]
    assert (options["confidence"], options["scale"]) == (0.625, 2)
    (tmp_path / "a.onnx").write_bytes(admin.get(f"/v1/versions/{version['id']}/file").content)
    assert Model.load(tmp_path / "a.onnx").gsd_m == 0.05
