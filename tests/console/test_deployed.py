"""The console as it is deployed: behind HTTPS on a proxy, under a prefix, with two replicas on PostgreSQL and S3."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect

from loadtest.servers import find_free_port
from tests.console.steps import TILE, click_button, click_link, download_csv, fill_fields, make_file, to_canvas_position
from tests.support.clients import ADMIN_KEY, PASSWORD, WITH_ADMIN_KEY, ApiClient
from tests.support.server import Server, wait_until
from tests.support.stores import find_program, run_postgres, run_s3_server

NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off; client_body_temp_path body; proxy_temp_path proxy;
    upstream replicas {{ server 127.0.0.1:{0}; server 127.0.0.1:{1}; }}
    server {{
        listen 127.0.0.1:{port} ssl; ssl_certificate certificate.pem; ssl_certificate_key key.pem;
        client_max_body_size 0; proxy_http_version 1.1; proxy_set_header Host $http_host;
        proxy_set_header X-Forwarded-Proto https; proxy_set_header X-Forwarded-For $remote_addr;
        location /trees/ {{ proxy_pass http://replicas/; }}
    }}
}}"""
COMMAND = sys.executable, Path(__file__).with_name("slow_builds.py")
CERTIFICATE = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out certificate.pem"


@pytest.fixture(scope="module")
def build_flag(tmp_path_factory):
    return tmp_path_factory.mktemp("builds") / "building"


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, build_flag):
    """The proxy's URL and the replicas, which are balanced round-robin and share no disk."""
    directory, port, nginx = tmp_path_factory.mktemp("site"), find_free_port(), find_program("nginx")
    subprocess.run([find_program("openssl"), *CERTIFICATE.split()], cwd=directory, check=True, capture_output=True)
    with ExitStack() as stack:
        database = stack.enter_context(run_postgres())
        s3_env, _ = stack.enter_context(run_s3_server())
        env = (
            WITH_ADMIN_KEY
            | s3_env
            | {
                "BUILDING": build_flag,
                "CROWNCOUNT_DATABASE_URL": database.url,
                "CROWNCOUNT_DEADLINE_S": 1,
            }
        )
        replicas = [
            stack.enter_context(Server(tmp_path_factory.mktemp("replica"), "--workers", 1, env=env, command=COMMAND))
            for _ in range(2)
        ]
        (directory / "nginx.conf").write_text(NGINX.format(*(replica.port for replica in replicas), port=port))
        proxy = subprocess.Popen([nginx, "-p", directory, "-c", "nginx.conf", "-e", "stderr"])
        stack.callback(proxy.wait)
        stack.callback(proxy.terminate)
        wait_until((directory / "nginx.pid").exists)
        yield f"https://127.0.0.1:{port}/trees/", replicas


def test_promotion_survey_correction_and_check_work_across_replicas(deployment, build_flag, open_page, markers):
    origin, replicas = deployment
    clients = [ApiClient(replica, ADMIN_KEY) for replica in replicas]

    def get_default_models():
        return {client.request_json("GET", "/v1/models")["models"][0]["name"] for client in clients}

    with open_page("", origin=origin) as page:
        fill_fields(
            page, {"Set-up code": ADMIN_KEY, "Name": "Ingrid", "Password": PASSWORD, "Password again": PASSWORD}
        )
        click_button(page, "Create administrator")
        click_link(page, "Models")
        assert [cookie["secure"] for cookie in page.context.cookies()] == [True]

        build_flag.touch()
        fill_fields(page, {"Model file": markers})
        click_button(page, "Upload model")
        click_button(page, "Promote markers@1")
        with page.expect_response("**/promote") as response:
            click_button(page, "Yes, promote it")
        assert (response.value.status, response.value.headers["retry-after"]) == (503, "30")
        expect(page.get_by_role("dialog")).to_contain_text("Nothing has changed yet")
        assert get_default_models() == {"crowns"} and not clients[0].read_log("actions", action="model.promote")
        build_flag.unlink()
        expect(page.locator("#toast")).to_have_text("markers@1 is promoted.")
        assert get_default_models() == {"markers"}

        click_link(page, "Surveys")
        fill_fields(page, {"Photos or a GeoTIFF": make_file("wood.png", TILE)})
        click_button(page, "Count trees")
        expect(page.locator(".total strong")).to_have_text("3")
        assert [tree["species"] for tree in download_csv(page, "Tree list")] == ["red"] * 3

        click_button(page, "Correct trees")
        expect(page.get_by_text("Everything is saved.")).to_be_visible()
        for pixel in (200, 300), (400, 300):
            page.locator(".viewer canvas").click(position=to_canvas_position(page, pixel, (0, 0, 640, 640)))
        expect(page.locator(".total strong")).to_have_text("5")
        click_link(page, "Check a sample")
        click_button(page, "Right, next")
        expect(page.get_by_role("progressbar", name="Patches done")).to_have_attribute("value", "1")
        click_link(page, "Surveys")
        click_link(page, "wood.png")
        assert len(download_csv(page, "Tree list")) == 5
