"""Datasets, runs and scores over HTTP. tests/console follows one run from its start to its promotion."""

import stat
import zipfile

import numpy as np
import psutil
import pytest

from tests.support.clients import make_marker_dataset, make_zip
from tests.support.images import encode_image
from tests.support.models import draw_markers
from tests.support.server import wait_until

pytest.importorskip("ultralytics")
LINK = zipfile.ZipInfo("images")
LINK.external_attr = stat.S_IFLNK << 16


def upload_dataset(admin, files, state="done"):
    return admin.wait_for_task(
        "datasets", admin.request_json("POST", "/v1/datasets", files={"file": ("marks.zip", make_zip(files))}), state
    )


@pytest.fixture(scope="module")
def dataset(admin):
    return upload_dataset(admin, make_marker_dataset())


def test_dataset_is_checked_and_summarized(dataset):
    assert (dataset["name"], dataset["classes"], dataset["gsd_m"]) == ("marks", ["red", "blue"], 0.1)
    assert dataset["splits"]["train"] == {"images": 4, "crowns": [12, 4]}


def test_dataset_without_splits_is_split(admin):
    files = {"classes.txt": "tree"}
    for number in range(10):
        pixels = np.random.default_rng(number).integers(0, 256, (64, 64, 3), np.uint8)
        files |= {
            f"{'abcdefghij'[number]}.png": encode_image(pixels),
            f"{'abcdefghij'[number]}.txt": "0 0.5 0.5 0.2 0.2",
        }
    assert [split["images"] for split in upload_dataset(admin, files)["splits"].values()] == [8, 1, 1]


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ({"../up.txt": ""}, 422),
        ({"/root.txt": ""}, 422),
        ({"a\\..\\..\\up": ""}, 422),
        ({LINK: ".."}, 422),
        (None, 415),
    ],
)
def test_zip_with_path_outside_archive_is_rejected(admin, files, status):
    assert admin.post("/v1/datasets", content=make_zip(files) if files else b"text").status_code == status


def test_zip_bomb_is_rejected(admin):
    assert admin.post("/v1/datasets", content=make_zip({"zeros": bytes(300 << 20)})).status_code == 413


@pytest.mark.parametrize("entry", ["{directory}", "list.txt"])
def test_dataset_cannot_read_outside_files(admin, tmp_path, entry):
    (tmp_path / "private.png").write_bytes(encode_image(draw_markers((64, 64))))
    (tmp_path / "private.txt").write_text("0 0.5 0.5 0.1 0.1")
    manifest = f"val: {entry.format(directory=tmp_path)}\nnames: [red]"
    failed = upload_dataset(admin, {"data.yaml": manifest, "list.txt": str(tmp_path / "private.png")}, "failed")
    assert "does not exist" in failed["error"]


def test_model_is_evaluated_on_test_split(admin, dataset, stored_markers):
    params = {"model": stored_markers, "dataset": dataset["id"]}
    started, again = (admin.request_json("POST", "/v1/evaluations", json=params) for _ in range(2))
    assert again["id"] == started["id"]
    scored = admin.wait_for_task("evaluations", started)
    assert (scored["split"], scored["images"], scored["scores"]["ap50"]["value"]) == ("test", 2, 1)
    assert scored["species"]["red"]["counted"]["value"] == 6
    assert "mAP50" in admin.get(f"/v1/evaluations/{scored['id']}/report").text


@pytest.mark.parametrize("bad", [{"arch": "resnet"}, {"without": ["asff"]}, {"name": "--out=/"}, {"recipe": "/etc/a"}])
def test_invalid_hyperparameters_are_rejected(admin, dataset, bad):
    assert admin.post("/v1/runs", json={"name": "marks", "dataset": dataset["id"]} | bad).status_code == 422


def test_run_has_low_priority_survives_worker_restart_and_can_be_cancelled(service, admin, dataset):
    def find_training_process():
        (worker,) = service.find_children("worker")
        return worker.children(recursive=True)[-1]

    def count_epochs():
        return len(admin.request_json("GET", f"/v1/runs/{run['id']}")["epochs"])

    def has_exited(process):
        return not psutil.pid_exists(process.pid) or process.status() == "zombie"

    params = {"name": "endless", "dataset": dataset["id"], "arch": "yolov8n", "epochs": 2000, "imgsz": 64, "batch": 4}
    run = admin.request_json("POST", "/v1/runs", json=params)
    assert run["from_bundled"]
    wait_until(count_epochs, 300, interval_s=0.2)
    first = find_training_process()
    assert first.nice() == 19 and "CROWNCOUNT_ADMIN_KEY" not in first.environ()
    assert admin.delete(f"/v1/datasets/{dataset['id']}").status_code == 409

    service.find_children("worker")[0].kill()
    wait_until(lambda: has_exited(first))
    wait_until(lambda: len(admin.read_log("training", action="run.started", text=run["id"])) == 2, 300, interval_s=0.2)
    assert "from epoch 0 " not in admin.read_log("training", action="run.started")[0]["detail"]

    second = find_training_process()
    admin.request_json("POST", f"/v1/runs/{run['id']}/cancel")
    wait_until(lambda: has_exited(second))
    assert "endless" not in admin.get("/v1/versions").text
