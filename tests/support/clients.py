"""An HTTP client for a running service, and the inputs that service tests share."""

import io
import json
import re
import uuid
import zipfile

import httpx
import numpy as np

from crowncount.survey.geo.ground import get_lonlat_transformer
from tests.support.images import EAST, NORTH, UTM, encode_image
from tests.support.models import draw_markers, make_lattice
from tests.support.server import wait_until

ADMIN_KEY, PASSWORD = "a-key-for-tests", "a long enough password"
TRUE_10_CM = 0.09996  # 10 cm on the ground in UTM metres, so that no resampling moves the marks
WITH_ADMIN_KEY = {"CROWNCOUNT_ADMIN_KEY": ADMIN_KEY}


class ApiClient(httpx.Client):
    """Opens a new connection for each request, so that requests reach every HTTP process."""

    def __init__(self, server, key=None):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_keepalive_connections=0)
        super().__init__(
            base_url=server.url, headers=headers, limits=limits, timeout=120, trust_env=False, verify=False
        )
        self.server = server

    def request_json(self, method, path, **request):
        response = self.request(method, path, **request)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def sign_in(self, name, password=PASSWORD):
        self.name = name
        self.headers["x-csrf-token"] = self.request_json(
            "POST", "/v1/session", json={"name": name, "password": password}
        )["csrf_token"]
        return self

    def create_user(self, name=None, role="user"):
        account = {"name": name or uuid.uuid4().hex, "password": PASSWORD, "role": role}
        user = ApiClient(self.server)
        user.id = self.request_json("POST", "/v1/users", json=account)["id"]
        return user.sign_in(account["name"])

    def upload_model(self, path, name):
        return self.request_json("POST", "/v1/versions", content=path.read_bytes(), params={"name": name})

    def wait_for_task(self, kind, task, state="done"):
        def read_if_ended():
            current = self.request_json("GET", f"/v1/{kind}/{task['id']}")
            return current if current["ended_at"] else None

        current = wait_until(read_if_ended, 300, interval_s=0.2)
        assert current["state"] == state, current
        return current

    def run_job(self, content=None, files=None, state="done", **options):
        return self.wait_for_task(
            "jobs", self.request_json("POST", "/v1/jobs", content=content, files=files, params=options), state
        )

    def get_result(self, job, **options):
        return self.get(f"/v1/jobs/{job['id']}/result", params=options)

    def read_log(self, name, **filters):
        return self.request_json("GET", f"/v1/logs/{name}", params=filters)["entries"]


def read_setup_code(server):
    return wait_until(lambda: re.search(r"/#/setup/([\w-]+)", server.log.read_text()))[1]


def list_completed_parts(program, job):
    return [entry["part"] for entry in program.read_log_entries() if entry.get("job") == job["id"]]


def make_plots_geojson(**boxes_m):
    """Return GeoJSON rectangles, given in metres east and south of a test raster's corner."""
    features = []
    for name, (west, north, east, south) in boxes_m.items():
        corners = np.array([[west, north], [east, north], [east, south], [west, south], [west, north]], float)
        ring = np.column_stack(get_lonlat_transformer(UTM).transform(EAST + corners[:, 0], NORTH - corners[:, 1]))
        geometry = {"type": "Polygon", "coordinates": [ring.tolist()]}
        features.append({"type": "Feature", "properties": {"name": name}, "geometry": geometry})
    return json.dumps({"type": "FeatureCollection", "features": features}).encode()


def draw_graded_marks(size, count, across):
    """Draw red marks, whose scores are spread evenly from about 0.1 to 0.99, and some blue marks."""
    corners = make_lattice(count, step=40, column_count=across)
    pixels = draw_markers(size, blue=corners[::7])
    for number, (x, y) in enumerate(corners):
        if number % 7:
            pixels[y : y + 8, x : x + 8] = 163 + number * 37 % 90, 0, 0
    return pixels


def make_zip(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def make_marker_dataset():
    """Return the files of a YOLO dataset, inside a top-level directory, that the marker model labels exactly."""
    files = {
        "marks/data.yaml": "train: images/train\nval: images/val\ntest: images/test\nnames: [red, blue]\ngsd_m: 0.1"
    }
    for number, split in enumerate(["train"] * 4 + ["val", "val", "test", "test"]):
        *red, blue = np.random.default_rng(number).permutation(make_lattice(9, column_count=3))[:4].tolist()
        labelled = [*((0, corner) for corner in red), (1, blue)]
        files[f"marks/images/{split}/plot-{number * 100}.png"] = encode_image(draw_markers((128, 128), red, [blue]))
        lines = (f"{label} {(x + 4) / 128} {(y + 4) / 128} 0.125 0.125\n" for label, (x, y) in labelled)
        files[f"marks/labels/{split}/plot-{number * 100}.txt"] = "".join(lines)
    return files
