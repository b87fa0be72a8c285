"""Writes store.zip: a small data directory as commit 358635c left it, with the answers that it gave.

Run it in a checkout of that commit, whose service and test helpers it uses: `PYTHONPATH=. python THIS_FILE`.
"""

import io
import json
import sqlite3
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

from PIL import Image

from tests.support.clients import ADMIN_KEY, TRUE_10_CM, WITH_ADMIN_KEY, Client, graded_marks, parts_done, plots_file
from tests.support.images import encode, geotiff
from tests.support.models import lattice, marked, marker_model
from tests.support.server import Server, eventually
from tests.survey.test_drone import photo

TILE = encode(marked((160, 160), lattice(3)))
RESULT_PATHS = {
    "wood": [
        "result",
        "result?confidence=0.25",
        "result?format=geojson",
        "result?format=csv",
        "result?format=plots_csv",
        "summary",
        "images/0/layers",
    ],
    "set": ["result", "result?image=2", "result?format=csv", "summary"],
    "photo": ["result", "result?format=geojson"],
}


def make_drone_photo():
    about = Image.open(io.BytesIO(photo(yaw=30, height=66.564))).info
    return encode(marked((800, 600), lattice(12, step=64, across=4)), "JPEG", exif=about["exif"], xmp=about["xmp"])


def populate_store(directory):
    model = marker_model(directory / "small.onnx", (160, 160), gsd_m=0.1, crown_px=16)
    wood = geotiff(directory / "wood.tif", graded_marks((400, 304), 60, 9), TRUE_10_CM, compress="deflate")
    pixels = marked((3200, 3200), lattice(100, step=320, across=10))
    mosaic = geotiff(directory / "mosaic.tif", pixels, TRUE_10_CM, tiled=True, compress="deflate")
    plots = plots_file(west=(0, 0, 20, 24), east=(15, 0, 50, 24))
    photos = [("a.png", TILE), ("notes.txt", b"text"), ("b.png", encode(marked((160, 160), blue=lattice(2))))]

    with Server(directory, "--workers", 1, env=WITH_ADMIN_KEY | {"CROWNCOUNT_JOB_CONCURRENCY": 1}) as server:
        admin = Client(server, ADMIN_KEY)
        version = admin.upload_model(model, "small")
        admin.ok("POST", f"/v1/versions/{version['id']}/promote")
        admin.new_user("chief", "admin")
        user = admin.new_user("forester")
        key = user.ok("POST", "/v1/keys", json={"name": "scripts"})["key"]
        jobs = {
            "wood": user.survey(files={"file": ("wood.tif", wood.read_bytes()), "plots": plots}, confidence=0.4),
            "set": user.survey(files=[("file", upload) for upload in photos]),
            "photo": user.survey(make_drone_photo(), name="photo.jpg"),
        }
        paths = [f"/v1/jobs/{job['id']}" for job in jobs.values()]
        paths += [f"/v1/jobs/{jobs[name]['id']}/{path}" for name, suffixes in RESULT_PATHS.items() for path in suffixes]
        responses = {path: user.get(path).raise_for_status().content.decode("utf-8-sig") for path in paths}
        jobs["interrupted"] = user.ok("POST", "/v1/jobs", content=mosaic.read_bytes())
        eventually(lambda: len(parts_done(server, jobs["interrupted"])) >= 2)
        server.kill()
    with Server(directory, "--workers", 1, env=WITH_ADMIN_KEY | {"CROWNCOUNT_WORK": "none"}) as server:
        jobs["queued"] = Client(server, key).ok("POST", "/v1/jobs", content=TILE, headers={"idempotency-key": "7"})
    (directory / "queued.png").write_bytes(TILE)
    return {"key": key, "jobs": {name: job["id"] for name, job in jobs.items()}, "answers": responses}


def main():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        about = populate_store(directory)
        with closing(sqlite3.connect(directory / "data/crowncount.db", isolation_level=None)) as database:
            database.execute("UPDATE workers SET host = 'host'")
        for file in (directory / "data").glob("*.db"):
            with closing(sqlite3.connect(file, isolation_level=None)) as database:
                database.execute("VACUUM")
        stored_files = [directory / "queued.png", *directory.glob("data/*.db"), *directory.glob("data/files/**/*")]
        with zipfile.ZipFile(Path(__file__).with_name("store.zip"), "w", zipfile.ZIP_LZMA) as archive:
            archive.writestr("about.json", json.dumps(about))
            for path in filter(Path.is_file, stored_files):
                archive.write(path, path.relative_to(directory))


if __name__ == "__main__":
    main()
