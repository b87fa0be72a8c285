"""Schemathesis sends what the OpenAPI document allows, and what it forbids, to every operation."""

import subprocess
import sys
from pathlib import Path

from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice
from tests.support.server import Server, wait_until

KEY = "the-key-of-these-tests"
CONFIGURATION = """
headers = {{ Authorization = "Bearer {key}", Tus-Resumable = "1.0.0" }}
suppress-health-check = ["all"]
request-timeout = 120
generation = {{ deterministic = true, max-examples = 10 }}
# No schema can say that bytes must be an image, so a valid request may well be refused.
checks.positive_data_acceptance.enabled = false

[[operations]]
include-path-regex = "^/v2/models/"
parameters = {{ "path.name" = "markers", "path.version" = "1" }}

# The real id also replaces the malformed ones, which would then seem to be accepted.
[[operations]]
include-name-regex = "^GET /v1/jobs/"
parameters = {{ "path.id" = "{job}" }}
checks.negative_data_rejection.enabled = false

# An unknown header counts as invalid data here, and HTTP requires that it be ignored.
[[operations]]
include-name = "POST /v1/uploads"
checks.negative_data_rejection.enabled = false

# DELETE on this path is that of a version with a malformed id.
[[operations]]
include-path = "/v1/versions/rollback"
checks.unsupported_method.enabled = false
"""


def test_every_response_is_documented_and_none_is_a_server_error(tmp_path, markers):
    with Server(tmp_path, "--model", markers, "--workers", 1, env={"CROWNCOUNT_ADMIN_KEY": KEY}) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        job = server.http.post("/v1/jobs", content=encode_image(draw_markers((640, 640), make_lattice(3)))).json()["id"]
        wait_until(lambda: server.http.get(f"/v1/jobs/{job}").json()["state"] == "done")
        (tmp_path / "schemathesis.toml").write_text(CONFIGURATION.format(key=KEY, job=job))
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["--phases=coverage,fuzzing", "--no-color"]
        process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    print(process.stdout, process.stderr)
    assert process.returncode == 0
    assert '"level":"error"' not in server.log.read_text()
