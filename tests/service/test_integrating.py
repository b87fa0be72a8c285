"""The integrators' guide, run as it is written: curl, a generated client, tus and a webhook to loopback."""

import csv
import io
import re
import subprocess
from pathlib import Path

from crowncount.engines.probe import draw_canopy
from tests.support.images import ROOT, write_geotiff
from tests.support.models import draw_markers, make_lattice
from tests.support.server import wait_until
from tests.support.stores import find_program

GUIDE = (ROOT / "docs/guide/integrating.md").read_text()


def extract_examples(language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL))


def test_guide_examples_run_as_written(service, admin, receiver, tmp_path, monkeypatch):
    for name in "curl", "jq", "openapi-python-client":
        find_program(name)
    user = admin.create_user()
    site = write_geotiff(tmp_path / "site.tif", draw_canopy(640, 640, seed=0))
    count = user.request_json("POST", "/v1/detect", content=site.read_bytes())["count"]
    assert count >= 20
    key = user.request_json("POST", "/v1/keys", json={"name": "guide"})["key"]
    for name, value in {"URL": service.url, "KEY": key, "HOOK": receiver.url, "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    generator = Path(find_program("openapi-python-client")).resolve().parent
    monkeypatch.setenv("PATH", str(generator), prepend=":")  # it formats its code with the ruff beside it

    shell = subprocess.run(["bash", "-euo", "pipefail", "-c", extract_examples("sh")], capture_output=True, text=True)
    assert (shell.returncode, shell.stderr) == (0, ""), "the generator writes its warnings to standard error"
    assert shell.stdout.split()[:4] == [str(count), "[]", "done", "10"]
    assert (tmp_path / "trees.gpkg").read_bytes().startswith(b"SQLite")

    monkeypatch.syspath_prepend(tmp_path)
    exec(extract_examples("python"), namespace := {})
    job, client = namespace["job"], namespace["client"]
    assert job.count == namespace["summary"].result.count == count
    assert len(list(csv.DictReader(io.StringIO(namespace["table"].decode("utf-8-sig"))))) == count
    assert user.wait_for_task("jobs", {"id": namespace["resumed"].id})["count"] == count
    (message,) = wait_until(lambda: receiver.received)
    job_data = namespace["verify_webhook"](message.body, message.headers)
    assert (job_data["count"], job_data["metadata"]) == (count, {"flight": "7"})

    from crowncount_client import models
    from crowncount_client.api.detection import detect_trees
    from crowncount_client.api.jobs import delete_job, list_trees, read_layers, read_picture

    def open_site_file():
        return namespace["File"](io.BytesIO(site.read_bytes()), "site.tif")

    package = namespace["download_result"].sync(job.id, client=client, format_=namespace["Format"].GPKG)
    assert package.payload.read(6) == b"SQLite"
    assert len(list_trees.sync(job.id, client=client).trees) == count
    assert read_layers.sync(job.id, 0, client=client).width == 640
    assert read_picture.sync(job.id, 0, client=client).payload.read(2) == b"\xff\xd8"
    assert detect_trees.sync(client=client, body=models.DetectTreesFilesBody(file=open_site_file())).count == count
    pair = namespace["submit_job"].sync(
        client=client, body=models.SubmitJobFilesBody(file=[open_site_file(), open_site_file()])
    )
    assert pair.images == 2
    delete_job.sync(job.id, client=client)
    assert namespace["read_job"].sync(job.id, client=client).type_ == "urn:crowncount:problem:not-found"
    client.get_httpx_client().close()


def test_job_parameters_are_accepted_as_form_fields(admin, receiver, stored_markers, tmp_path):
    pixels = draw_markers((640, 640), make_lattice(3))
    files = [("file", write_geotiff(tmp_path / f"{name}.tif", pixels).read_bytes()) for name in "ab"]
    fields = {"as_one": "true", "name": "杉林", "metadata": '{"flight": "7"}', "webhook": receiver.url}
    job = admin.request_json("POST", "/v1/jobs", files=files, data=fields | {"model": stored_markers})
    assert (job["as_one"], job["name"], job["metadata"]) == (True, "杉林", {"flight": "7"})
    wait_until(lambda: receiver.received)
    rejected = admin.post("/v1/jobs", files=files, data={"model_of": job["id"]})
    assert (rejected.status_code, "adapted model" in rejected.text) == (422, True)
