"""Jobs and their results, on a service with default settings."""

import csv
import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyogrio
import pytest
from affine import Affine
from PIL import Image
from PIL.ExifTags import Base

from crowncount.engines.probe import draw_canopy
from crowncount.service.settings import Settings
from crowncount.service.store.database import Database
from crowncount.service.store.tables import ResumableUploadRow
from crowncount.survey.export.formats import FORMATS
from crowncount.survey.inventory.survey import OVERLAP_NOTE
from tests.support.clients import TRUE_10_CM, list_completed_parts, make_plots_geojson
from tests.support.images import EAST, NORTH, encode_image, make_north_up_transform, write_geotiff
from tests.support.models import GROUND, RED, draw_markers, make_lattice, write_marker_model
from tests.support.server import wait_until
from tests.survey.test_drone import make_photo

TILE = encode_image(draw_markers((640, 640), make_lattice(3)))


def parse_csv(response):
    return list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))


@pytest.mark.filterwarnings("ignore:.*non conformant file extension")
def test_job_result_matches_detect_in_every_format(user, woodland):
    files, job = woodland
    assert (job["progress"], job["name"]) == (1, "wood.tif") and job["count"] > 20
    for format in FORMATS:
        stored = user.get_result(job, format=format)
        direct = user.post(
            "/v1/detect", files=files, params={"format": format, "confidence": 0.4, "model": "markers@1"}
        )
        assert (stored.status_code, stored.headers["content-type"]) == (200, direct.headers["content-type"])
        if format == "gpkg":
            stored_crowns, direct_crowns = (pyogrio.raw.read(item.content, "crowns")[2] for item in (stored, direct))
            assert stored_crowns.tolist() == direct_crowns.tolist()
        elif format in ("parquet", "fgb"):
            assert job["id"].encode() in stored.content and job["id"].encode() not in direct.content
        elif format == "html":
            assert all(f"{job['count']} trees, unchecked" in item.text for item in (stored, direct))
        elif format == "jpeg":
            assert Image.open(io.BytesIO(stored.content)).size == Image.open(io.BytesIO(direct.content)).size
        else:
            assert stored.content == direct.content, format


def test_summary_layers_and_downloads_agree_at_every_threshold(user, woodland):
    _, job = woodland
    scores = np.float32(user.request_json("GET", f"/v1/jobs/{job['id']}/images/0/layers")["confidences"])
    counts = []
    for confidence in (0.2, 0.4, float(np.median(scores)), 1):
        summary = user.request_json("GET", f"/v1/jobs/{job['id']}/summary", params={"confidence": confidence})["result"]
        trees, plots = (
            parse_csv(user.get_result(job, format=item, confidence=confidence)) for item in ("csv", "plots_csv")
        )
        assert summary["count"] == len(trees) == np.count_nonzero(scores >= np.float32(confidence))
        assert [plot["count"] for plot in summary["plots"]] == [int(plot["count"]) for plot in plots]
        double_count = sum(plot["count"] for plot in summary["plots"]) - sum(bool(tree["plot"]) for tree in trees)
        assert [f"is {double_count} too high" in warning for warning in summary["warnings"]] == [True] * bool(
            double_count
        )
        counts.append(summary["count"])
    assert counts[0] > counts[1] == job["count"] and counts[-1] == 0
    assert "down to a confidence of 0.2" in user.get_result(job, confidence=0.1).text


def test_drone_photo_keeps_its_coordinates(user):
    drone = Image.open(io.BytesIO(make_photo(yaw=30)))
    content = encode_image(draw_canopy(800, 600, 1), "JPEG", exif=drone.info["exif"], xmp=drone.info["xmp"])
    job = user.run_job(content, format="geojson")
    assert job["count"] > 10 and "estimates" in job["warnings"][0]
    responses = (
        user.get_result(job).json(),
        user.request_json("POST", "/v1/detect", content=content, params={"format": "geojson"}),
    )
    stored, direct = ([tree["geometry"]["coordinates"] for tree in response["features"]] for response in responses)
    assert np.allclose(stored, direct, rtol=0, atol=1e-7)


def test_set_has_no_total_and_lists_failures(user, stored_markers):
    cut_short = encode_image(draw_markers((640, 640), make_lattice(9)), "JPEG")[:-3000] + b"\xff\xd9"
    images = [("a.png", TILE), ("notes.txt", b"text"), ("../../a.png", TILE), ("cut.jpg", cut_short)]
    job = user.run_job(files=[("file", image) for image in images], model=stored_markers)
    assert (job["images"], job["count"], job["failures"]) == (4, None, 2)
    result = user.get_result(job).json()
    assert [(image["file"], image["count"]) for image in result["images"]] == [("a.png (1)", 3), ("a.png (3)", 3)]
    assert [failure["file"] for failure in result["failures"]] == ["notes.txt", "cut.jpg"]
    assert "count" not in result and result["warnings"] == [OVERLAP_NOTE]
    table = user.get_result(job, format="csv")
    lost, overlap, *_ = json.loads(table.headers["x-crowncount-warnings"])
    assert lost.startswith("2 of 4 images could not") and overlap == OVERLAP_NOTE
    assert [user.get_result(job, format="jpeg", **item).status_code for item in ({}, {"image": 1}, {"image": 2})] == [
        422,
        404,
        200,
    ]


def test_raster_too_large_for_detect_is_surveyed_with_detail_pictures(user, stored_markers, tmp_path):
    corners, south_up = [(16, 16), (5200, 800), (2560, 4960)], Affine(TRUE_10_CM, 0, EAST, 0, TRUE_10_CM, NORTH)
    pixels = draw_markers((5600, 5120), corners)
    content = write_geotiff(tmp_path / "a.tif", pixels, transform=south_up, tiled=True, compress="deflate").read_bytes()
    assert "POST /v1/jobs" in user.post("/v1/detect", content=content).json()["detail"]
    job = user.run_job(iter([content[:1000], content[1000:]]), model=stored_markers)
    assert job["count"] == 3
    details = user.request_json("GET", f"/v1/jobs/{job['id']}/images/0/layers")["details"]
    for x, y in corners:
        number, left, top, *_ = next(
            item for item in details if item[1] <= x < item[3] - 8 and item[2] <= y < item[4] - 24
        )
        response = user.get(f"/v1/jobs/{job['id']}/images/0/picture", params={"detail": number})
        colours = [
            Image.open(io.BytesIO(response.content)).getpixel((x + 4 - left, y + down - top)) for down in (4, 20)
        ]
        assert np.allclose(colours, [RED, GROUND], atol=50)
    overview = np.asarray(Image.open(io.BytesIO(user.get(f"/v1/jobs/{job['id']}/images/0/picture").content)))
    marks = np.rint((np.add(corners, 4)) * overview.shape[1] / 5600).astype(int)
    assert np.allclose(overview[marks[:, 1], marks[:, 0]], RED, atol=80)
    assert np.count_nonzero(overview[..., 1] < 100) < 200, "the blocks of the overview leave no seams"


def test_photo_overview_applies_exif_orientation(service, user, stored_markers):
    exif = Image.Exif()
    exif[Base.Orientation] = 6
    Image.fromarray(draw_markers((640, 320), [(16, 16)])).save(file := io.BytesIO(), "JPEG", quality=95, exif=exif)
    job = user.run_job(file.getvalue(), model=stored_markers)
    overview = Image.open(io.BytesIO(user.get(f"/v1/jobs/{job['id']}/images/0/picture").content))
    assert overview.size == (320, 640) and np.allclose(overview.getpixel((300, 20)), RED, atol=60)
    assert user.get_result(job, format="jpeg").is_success
    assert not (service.log.parent / "data/files/tasks" / job["id"] / "pictures").exists()


def test_result_is_stored_without_pickle_and_counts_against_quota(service, woodland):
    directory = service.log.parent / "data/files/tasks" / woodland[1]["id"]
    wait_until(lambda: not (directory / "work").exists())
    sizes = {
        path.relative_to(directory).as_posix(): path.stat().st_size for path in directory.rglob("*") if path.is_file()
    }
    assert sorted(sizes) == ["images/0", "pictures/0.jpg", "result.npz"]
    assert woodland[1]["bytes"] == sum(sizes.values())
    assert json.loads(zipfile.ZipFile(directory / "result.npz").read("about.json"))["version"] == 3
    assert len(np.load(directory / "result.npz", allow_pickle=False)["0/boxes"]) > woodland[1]["count"]


def test_repeated_idempotency_key_returns_same_job(admin, stored_markers):
    first, second = admin.create_user(), admin.create_user()

    def submit_job(user, content=TILE):
        return user.post(
            "/v1/jobs", content=content, params={"model": stored_markers}, headers={"idempotency-key": "7"}
        )

    with ThreadPoolExecutor() as pool:
        responses = list(pool.map(submit_job, [first] * 6))
    (job,) = first.request_json("GET", "/v1/jobs")["jobs"]
    assert {(response.status_code, response.json()["id"]) for response in responses} == {(202, job["id"])}
    assert submit_job(first, encode_image(draw_markers((64, 64)))).status_code == 409
    assert submit_job(second).json()["id"] != job["id"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ({"content": b""}, 400, "empty"),
        ({"content": b"<VRTDataset/>"}, 415, "points to other files"),
        ({"content": TILE, "params": {"format": "gpkg"}}, 422, "needs coordinates"),
        ({"content": TILE, "params": {"conf": 1}}, 422, "no option 'conf'"),
        ({"content": TILE, "params": {"model": "oaks@9"}}, 404, "no model 'oaks@9'"),
        ({"content": TILE, "params": {"metadata": "[7]"}}, 422, "JSON object of strings"),
        ({"content": TILE, "params": {"min_height_m": 2}}, 422, "needs `heights`"),
        ({"files": {"image": TILE}}, 422, "'image' is not known"),
        ({"files": {"file": TILE, "plots": b"{}"}}, 422, "plots file"),
        ({"params": {"object": "inbox/a.tif"}}, 422, "needs a bucket"),
        ({"content": iter([bytes(1_000_000)] * 21)}, 413, "too large"),
    ],
)
def test_invalid_job_is_rejected_and_leaves_no_files(service, user, arguments, status, cause):
    before = user.request_json("GET", "/v1/jobs")
    response = user.post("/v1/jobs", **arguments)
    assert (response.status_code, cause in response.json()["detail"]) == (status, True), response.text
    assert user.request_json("GET", "/v1/jobs") == before
    assert not list(service.log.parent.glob("data/scratch/*/upload-*"))


def test_truncated_raster_fails_job_with_cause(user, mosaic, stored_markers):
    content = mosaic.read_bytes()
    job = user.run_job(content[: len(content) // 2], state="failed", model=stored_markers)
    assert "cut short" in job["error"] and job["bytes"] == 0
    assert (user.get_result(job).status_code, "cut short" in user.get_result(job).text) == (409, True)


def test_blank_plots_field_means_no_plots(user, stored_markers):
    name = "杉\u3000林\u202f1.png"
    parts = (f'name="file"; filename="{name}"', TILE), ('name="plots"; filename=""', b"")
    body = b"".join(
        b"--b\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % (item.encode(), content) for item, content in parts
    )
    request = {"content": body + b"--b--\r\n", "headers": {"content-type": "multipart/form-data; boundary=b"}}
    job = user.wait_for_task("jobs", user.request_json("POST", "/v1/jobs", params={"model": stored_markers}, **request))
    assert (job["count"], job["name"]) == (3, name)
    assert user.post("/v1/jobs", files={"file": TILE, "plots": ("stands.geojson", b"")}).status_code == 422


def test_cached_pictures_vary_by_cookie(user, woodland):
    for part in ("picture", "layers"):
        assert "Cookie" in user.get(f"/v1/jobs/{woodland[1]['id']}/images/0/{part}").headers["vary"]


def test_job_survives_deletion_of_default_model_during_upload(service, admin, user, tmp_path):
    version = admin.upload_model(write_marker_model(tmp_path / "a.onnx", names=("fir", "box")), "fleeting")
    admin.request_json("POST", f"/v1/versions/{version['id']}/promote")

    def stream_image():
        yield TILE[:100]
        wait_until(lambda: list(service.log.parent.glob("data/scratch/*")))
        admin.request_json("POST", "/v1/versions/rollback")
        admin.request_json("DELETE", f"/v1/versions/{version['id']}")
        yield TILE[100:]

    assert user.run_job(stream_image())["model"]["name"] == "crowns"


def test_job_reports_each_reason_when_every_image_fails(user, stored_markers):
    images = [("a.txt", b"text"), ("empty.jpg", b""), ("b.txt", b"more")]
    job = user.run_job(files=[("file", image) for image in images], state="failed", model=stored_markers)
    _, texts, empty = job["error"].splitlines()
    assert texts.startswith("a.txt, b.txt: The file is not an image") and empty.startswith(
        "empty.jpg: The image is empty"
    )


def test_set_larger_than_one_batch_keeps_image_order(user, stored_markers):
    files = [
        ("file", (f"{count}.png", encode_image(draw_markers((640, 640), make_lattice(count))))) for count in range(18)
    ]
    job = user.run_job(files=files, model=stored_markers, metadata='{"flight": "7"}')
    assert [image["count"] for image in user.request_json("GET", f"/v1/jobs/{job['id']}/summary")["images"]] == list(
        range(18)
    )
    assert job["metadata"] == {"flight": "7"}


def test_map_of_set_omits_photo_without_position(user, woodland, stored_markers):
    job = user.run_job(files=[("file", woodland[0]["file"]), ("file", ("a.png", TILE))], model=stored_markers)
    response = user.get_result(job, format="geojson")
    assert [failure["file"] for failure in response.json()["survey"]["failures"]] == ["a.png"]
    assert "1 of 2 images" in response.headers["x-crowncount-warnings"]


def test_single_strip_tiff_is_one_part(service, admin, user, small_markers, tmp_path):
    pixels = draw_markers((320, 3200), make_lattice(40, step=72, column_count=1))
    content = write_geotiff(tmp_path / "a.tif", pixels, TRUE_10_CM, compress="deflate", blockysize=3200).read_bytes()
    job = user.run_job(content, model=admin.upload_model(small_markers, "strips")["reference"])
    assert (job["count"], list_completed_parts(service, job)) == (40, [0])


def test_tiles_are_counted_as_one_site_with_heights_and_gaps(user, stored_markers, tmp_path):
    trees = make_lattice(400, step=40, column_count=20)
    pixels = draw_markers((800, 800), trees[:210] + trees[211:])
    heights = np.full((80, 80, 1), 12, np.float32)
    heights[:4] = 1  # the first row is shrubs
    files = [("heights", write_geotiff(tmp_path / "chm.tif", heights, 10 * TRUE_10_CM).read_bytes())]
    for left, right in (0, 420), (420, 800):  # through the middle of a column of trees
        transform = make_north_up_transform(TRUE_10_CM) @ Affine.translation(left, 0)
        files.append(
            ("file", write_geotiff(tmp_path / "a.tif", pixels[:, left:right], transform=transform).read_bytes())
        )
    files.append(("plots", make_plots_geojson(all=(0, 0, 79, 79))))
    job = user.run_job(files=files, model=stored_markers, as_one=True, min_height_m=2, gaps=True, name="site")
    result = user.get_result(job).json()
    assert (job["images"], job["count"], result["plots"][0]["count"]) == (2, 379, 379)
    assert {tree["height_m"] for tree in result["trees"]} == {12}
    assert [(gap["x"], gap["y"]) for gap in result["gaps"]] == [pytest.approx(np.add(trees[210], 4), abs=3)]
    change, path = {name: result["gaps"][0][name] for name in "xy"}, f"/v1/jobs/{job['id']}"
    for revision, (op, gap_count) in enumerate([("remove", 0), ("restore", 1)]):
        user.request_json("POST", f"{path}/images/0/gaps", json=change | {"op": op, "revision": revision})
        assert len(user.request_json("GET", f"{path}/result")["gaps"]) == gap_count

    files[0] = "heights", ("far.tif", write_geotiff(tmp_path / "far.tif", heights, crs="EPSG:32612").read_bytes())
    rejected = user.request("POST", "/v1/jobs", files=files, params={"model": stored_markers, "as_one": True})
    assert rejected.status_code == 422 and rejected.json()["detail"].startswith("far.tif covers none")
    picture = user.get(f"/v1/jobs/{job['id']}/images/0/picture", params={"box": "400,0,440,40"})
    assert np.allclose(Image.open(io.BytesIO(picture.content)).getpixel((20, 20)), RED, atol=60)


def create_upload(user, content):
    tus = {"tus-resumable": "1.0.0"}
    location = user.post("/v1/uploads", headers=tus | {"upload-length": str(len(content))}).headers["location"]
    headers = tus | {"upload-offset": "0", "content-type": "application/offset+octet-stream"}
    user.patch(f"/v1/{location}", content=content, headers=headers).raise_for_status()
    return location.rpartition("/")[2]


def test_idempotency_key_returns_first_job_after_its_upload_has_expired(service, user, stored_markers):
    params = {"upload": create_upload(user, TILE), "model": stored_markers}
    request = {"params": params, "headers": {"idempotency-key": "expired"}}
    job = user.wait_for_task("jobs", user.request_json("POST", "/v1/jobs", **request))
    with Database(Settings(data_dir=service.log.parent / "data")).open_session() as session:
        session.delete(session.get_one(ResumableUploadRow, params["upload"]))
    assert user.request_json("POST", "/v1/jobs", **request)["id"] == job["id"]
    params["upload"] = create_upload(user, TILE)
    assert user.post("/v1/jobs", **request).status_code == 409


def test_deleting_failed_job_frees_its_uploads(admin, stored_markers):
    user = admin.create_user()
    upload_ids = [create_upload(user, content) for content in (b"text", b"more")]
    job = user.run_job(state="failed", upload=upload_ids, model=stored_markers)
    assert user.request_json("GET", "/v1/capacity")["bytes"] == 8
    user.request_json("DELETE", f"/v1/jobs/{job['id']}")
    assert user.request_json("GET", "/v1/capacity")["bytes"] == 0
