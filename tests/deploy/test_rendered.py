"""Runs the rendered containers' commands as local processes, with local paths and hosts substituted."""

import base64
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urljoin

import httpx
import pytest

from loadtest.servers import find_free_port, get_http_status, run_server
from tests.deploy.cluster import EVERYTHING, get_container, get_output, render_chart
from tests.support import stores
from tests.support.images import ROOT, encode_image
from tests.support.models import draw_markers, make_lattice
from tests.support.server import wait_until

TILE = encode_image(draw_markers((640, 640), make_lattice(3)))
DOCS = (ROOT / "docs/guide/deployment.md").read_text()


class Release:
    def __init__(self, directory, values, secrets=None):
        self.objects, self.directory, self.port = (
            render_chart("--set", f"drainSeconds=2,{values}"),
            directory,
            find_free_port(),
        )
        self.key = base64.b64decode(self.objects["Secret", "crowncount"]["data"]["admin-key"]).decode()
        self._secrets = {("crowncount", "admin-key"): self.key} | (secrets or {})

    def get_command(self, kind, name):
        """Return the command and the environment that Kubernetes would start the container with."""
        container = get_container(self.objects[kind, name])
        env = {}
        for variable in container["env"]:
            secret = variable.get("valueFrom", {}).get("secretKeyRef")
            env[variable["name"]] = self._secrets[secret["name"], secret["key"]] if secret else variable["value"]
        local = {
            "DATA_DIR": ("/data", self.directory / name),
            "HOST": ("0.0.0.0", "127.0.0.1"),
            "PORT": ("8000", self.port),
        }
        for setting, (rendered, local_value) in local.items():
            assert env.setdefault(f"CROWNCOUNT_{setting}", rendered) == rendered
            env[f"CROWNCOUNT_{setting}"] = str(local_value)
        entry = ["python", "-m", "loadtest.run"] if container["image"].endswith("-loadtest") else ["crowncount"]
        first, *rest = container.get("command", entry) + container["args"]
        replacements = {
            "http://crowncount:80": f"http://127.0.0.1:{self.port}",
            "/data/reports": str(self.directory / "reports"),
        }
        return [str(Path(sys.executable).with_name(first)), *(replacements.get(word, word) for word in rest)], env

    def run_container(self, kind, name):
        command, env = self.get_command(kind, name)
        return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)

    @contextmanager
    def run_server(self, key=None):
        command, env = self.get_command("Deployment", "crowncount")
        with run_server(
            command, self.port, self.get_probe_path("startup"), env, self.directory / "serving.log"
        ) as self.server:
            headers = {"Authorization": f"Bearer {key or self.key}"}
            with httpx.Client(base_url=self.server.url, headers=headers, trust_env=False, timeout=60) as http:
                wait_until(
                    lambda: all(
                        get_http_status(self.server.url + self.get_probe_path("readiness")) == 200 for _ in range(12)
                    )
                )
                yield http

    def get_probe_path(self, kind):
        container = get_container(self.objects["Deployment", "crowncount"])
        http_get = container[f"{kind}Probe"]["httpGet"]
        assert container["ports"] == [{"name": http_get["port"], "containerPort": 8000}]
        return http_get["path"]


def wait_for_trees(http, job):
    wait_until(lambda: http.get(f"/v1/jobs/{job}").json()["state"] not in ("queued", "running"))
    return http.get(f"/v1/jobs/{job}/result").json()["trees"]


def test_the_probes_the_helm_test_and_the_locust_job_pass_on_a_gpu_and_a_stopping_pod_drains(
    tmp_path, simulate_gpu, monkeypatch
):
    for name, value in simulate_gpu().env.items():
        monkeypatch.setenv(name, value)
    release = Release(tmp_path, "loadtest.enabled=true,loadtest.users=2,loadtest.seconds=1")
    with release.run_server() as http:
        assert [
            get_http_status(release.server.url + release.get_probe_path(kind)) for kind in ("readiness", "liveness")
        ] == [
            200,
            200,
        ]
        assert get_http_status(f"{release.server.url}/v1/models") == 401
        assert_routes_publish_everything_but_metrics(http)
        tested = release.run_container("Pod", "crowncount-test")
        assert tested.returncode == 0 and re.search(r"found [1-9]\d* trees .* tensorrt", tested.stdout), tested.stderr
        assert release.run_container("Job", "crowncount-locust").stderr.count("0 failures") == 2

        release.server.process.terminate()
        wait_until(lambda: http.get(release.get_probe_path("readiness")).status_code == 503)
        assert http.get(release.get_probe_path("liveness")).status_code == 200
        assert release.server.process.wait(90) == 0


def assert_routes_publish_everything_but_metrics(http):
    objects = render_chart(*EVERYTHING)
    ingress_paths = objects["Ingress", "crowncount"]["spec"]["rules"][0]["http"]["paths"]
    route_paths = [rule["matches"][0]["path"] for rule in objects["HTTPRoute", "crowncount"]["spec"]["rules"]]
    root, *prefixes = [path["value"] for path in route_paths]
    assert [path["path"] for path in ingress_paths] == [root, *prefixes]
    assert (root, route_paths[0]["type"], ingress_paths[0]["pathType"]) == ("/", "Exact", "Exact")
    links = re.findall(r"""(?:src=|href=|url: )["']([^"'#]+)""", http.get("/").text + http.get("/docs").text)
    paths = [*http.get("/openapi.json").json()["paths"], "/docs", *(urljoin("/", link) for link in links)]
    assert {path for path in paths if f"/{path.split('/')[1]}" not in prefixes} == {"/metrics"}


def read_documented_script(command, data):
    """Return the `kubectl exec` script from docs/guide/deployment.md, rewritten for the directory `data`."""
    match = re.search(rf"{command} deployment/crowncount -- (sh -ec .*?) [<>] backup.tar", DOCS, re.DOTALL)
    return shlex.split(re.sub(r"/(data|tmp)\b", lambda path: str(data if path[1] == "data" else data.parent), match[1]))


def test_the_documented_backup_of_one_replica_restores_into_another_release(tmp_path, markers):
    stores.find_program("sqlite3")
    old, new = (Release(tmp_path / name, "device=cpu,settings.workers=1") for name in ("old", "new"))
    with old.run_server() as http:
        key = http.post("/v1/keys", json={"name": "kept"}).json()["key"]
        version = http.post("/v1/versions", files={"file": ("markers.onnx", markers.read_bytes())}).json()["id"]
        http.post(f"/v1/versions/{version}/promote").raise_for_status()
        job = http.post("/v1/jobs", content=TILE).json()["id"]
        trees = wait_for_trees(http, job)
        backup = subprocess.check_output(read_documented_script("kubectl exec", old.directory / "crowncount"))

    (data := new.directory / "crowncount").mkdir(parents=True)
    (data / "crowncount.db").write_text("the new release's database")
    restore = read_documented_script("kubectl exec --stdin", data)
    assert subprocess.run(restore, input=backup[:20_000], capture_output=True).returncode
    assert (data / "crowncount.db").read_text() == "the new release's database"
    subprocess.run(restore, input=backup, check=True)
    with new.run_server(key) as http:
        assert wait_for_trees(http, job) == trees and len(trees) == 3
        assert http.post("/v1/detect", content=TILE).json()["trees"] == trees


@pytest.fixture
def servers():
    with stores.run_postgres() as database, stores.run_s3_server() as (bucket, _):
        yield database, bucket


def test_after_a_migration_and_a_restore_a_worker_finishes_what_a_serving_pod_accepted(tmp_path, markers, servers):
    database, bucket = servers
    values = f"device=cpu,replicas=2,workers.jobs.replicas=1,settings.workers=1,models={{{markers}}}"
    values += ",database.type=postgresql,database.secretName=database,s3.secretName=bucket"
    values += f",s3.bucket={bucket['CROWNCOUNT_S3_BUCKET']},s3.endpoint={bucket['CROWNCOUNT_S3_ENDPOINT']}"

    def install_release(name, url):
        secrets = {
            ("database", "url"): url,
            ("bucket", "access-key-id"): bucket["CROWNCOUNT_S3_ACCESS_KEY_ID"],
            ("bucket", "secret-access-key"): bucket["CROWNCOUNT_S3_SECRET_ACCESS_KEY"],
        }
        release = Release(tmp_path / name, values, secrets)
        assert "up to date" in release.run_container("Job", "crowncount-migrate").stdout
        return release

    dump, empty = tmp_path / "crowncount.dump", f"{database.url.rpartition('/')[0]}/restored"
    with install_release("old", database.url).run_server() as http:
        job = http.post("/v1/jobs", content=TILE).json()["id"]
        assert http.get("/v1/capacity").json()["job_workers"] == 0
        get_output("pg_dump", "--format=custom", "--exclude-schema=dbos", f"--file={dump}", database.url)
    get_output("psql", database.url, "--command=CREATE DATABASE restored")
    get_output("pg_restore", "--no-owner", "--dbname", empty, dump)

    release = install_release("new", empty)
    command, env = release.get_command("Deployment", "crowncount-jobs")
    assert env["CROWNCOUNT_WORKER_METRICS_PORT"] == "8000"
    env["CROWNCOUNT_WORKER_METRICS_PORT"] = str(metrics_port := find_free_port())
    with subprocess.Popen(command, env=env) as worker:
        try:
            with release.run_server() as http:
                assert len(wait_for_trees(http, job)) == 3
            assert get_http_status(f"http://127.0.0.1:{metrics_port}/metrics") == 200
        finally:
            worker.terminate()
    assert worker.returncode == 0
