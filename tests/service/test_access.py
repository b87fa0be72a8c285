"""Access control on every route: anonymously, as another user and as an administrator."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.clients import ApiClient
from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice

PUBLIC_ROUTES = {
    "GET /healthz",
    "GET /readyz",
    "GET /metrics",
    "GET /v1/setup",
    "POST /v1/setup",
    "POST /v1/session",
    "OPTIONS /v1/uploads",
    "GET /v2",
    "GET /v2/health/live",
    "GET /v2/health/ready",
}
USER_PATHS = re.compile(
    r"/v1/(detect|models|capacity|grants|session(/password)?|keys|jobs|adaptations|classifications|uploads)"
    r"|/v1/webhooks/secret|/v2/models/.*"
)
OWNER_PATHS = re.compile(r"/v1/(jobs|adaptations|classifications|keys)/\{.*")
TUS = {"tus-resumable": "1.0.0", "upload-offset": "0"}
PAGES = {"/", "/console", "/docs", "/docs/oauth2-redirect", "/openapi.json", "/static-offline-docs"}


@pytest.fixture(scope="module")
def routes(admin):
    """Every route, ordered so that deletions come last, and sign-out after them."""
    paths = admin.request_json("GET", "/openapi.json")["paths"]
    pairs = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    return sorted(
        pairs, key=lambda route: (route[0] == "DELETE", route[1] == "/v1/session", route[1] == "/v1/jobs/{id}")
    )


def request_all_routes(client, routes, job, key):
    values = {
        "key_id": key["id"],
        "image": 0,
        "patch": 1,
        "user_id": 999,
        "log": "actions",
        "name": "crowns",
        "version": "2",
    }
    values["upload_id"] = "0" * 32  # test_resumable.py tries another user's
    for method, path in routes:
        url = path.format(id=job["id"], **values)
        yield f"{method} {path}", path, client.request(method, url, json={} if method != "GET" else None, headers=TUS)


def test_every_route_enforces_authentication_and_ownership(service, admin, routes, stored_markers):
    owner, other_user, other_admin = admin.create_user(), admin.create_user(), admin.create_user(role="admin")
    job = owner.run_job(
        encode_image(draw_markers((640, 640), make_lattice(1))), model=stored_markers, name="the owner's secret"
    )
    key = owner.request_json("POST", "/v1/keys", json={"name": "the owner's secret"})

    for route, _, response in request_all_routes(ApiClient(service), routes, job, key):
        assert (response.status_code == 401) == (route not in PUBLIC_ROUTES), route
        assert "owner's secret" not in response.text and owner.name not in response.text, route

    for route, path, response in request_all_routes(other_user, routes, job, key):
        if route in PUBLIC_ROUTES or USER_PATHS.fullmatch(path):
            assert response.status_code in (200, 204, 400, 415, 422), route
        elif "upload_id" in path:
            assert response.status_code == 404, route
        else:
            assert response.status_code == (404 if OWNER_PATHS.fullmatch(path) else 403), route
        assert "owner's secret" not in response.text and owner.name not in response.text, route
    assert owner.get_result(job).json()["count"] == 1

    for route, path, response in request_all_routes(
        other_admin, [pair for pair in routes if "rollback" not in pair[1]], job, key
    ):
        if OWNER_PATHS.fullmatch(path):
            is_incomplete = response.status_code == 422 and "required" in response.text  # the requests have no fields
            is_incomplete |= response.status_code == 422 and bool(
                re.search("no examples|not a classifier|logo", response.text)
            )
            absent = (
                re.search(r"/adaptations/|/classifications/|/model$|/classifier$", path) and response.status_code == 404
            )
            assert (
                is_incomplete or absent or response.status_code in ((409,) if path.endswith("cancel") else (200, 204))
            ), route
        assert response.status_code not in (401, 403) and response.status_code < 500, route
    assert owner.get_result(job).status_code == 404


def test_openapi_document_lists_every_data_route(routes, tmp_path):
    """Routes missing from the OpenAPI document must be static pages that contain no user data."""
    script = "\n".join(
        [
            "import pathlib, fastapi.routing",
            "from crowncount.service.http.app import create_app",
            "from crowncount.service.processes.topology import Topology",
            "from crowncount.service.settings import Settings",
            f"app = create_app(Topology(Settings(), (), (), pathlib.Path({str(tmp_path)!r})), bool, bool)",
            "print(*(route.path for route in fastapi.routing.iter_route_contexts(app.routes)))",
        ]
    )
    env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    paths = subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()
    assert set(paths) - {path for _, path in routes} == PAGES


@pytest.mark.parametrize("path", ["/v1/jobs", "/v1/keys"])
def test_listing_all_users_resources_requires_admin(admin, path):
    assert admin.create_user().get(path, params={"everyone": True}).status_code == 403
    assert admin.get(path, params={"everyone": True}).status_code == 200


def test_cookie_writes_require_csrf_token(admin, routes):
    user = admin.create_user(role="admin")
    user.headers["x-csrf-token"] = admin.create_user().headers["x-csrf-token"]
    changing = [
        (method, path)
        for method, path in routes
        if method not in ("GET", "HEAD") and f"{method} {path}" not in PUBLIC_ROUTES
    ]
    for route, _, response in request_all_routes(user, changing, {"id": "0" * 32}, {"id": "0" * 32}):
        assert (response.status_code, "X-CSRF-Token" in response.text) == (403, True), route


def test_routes_accept_every_documented_parameter(admin):
    for path, methods in admin.request_json("GET", "/openapi.json")["paths"].items():
        for method, operation in methods.items():
            parameters = {
                parameter["name"]: "1" for parameter in operation.get("parameters", ()) if parameter["in"] == "query"
            }
            if parameters:
                response = admin.request(method, re.sub(r"{\w+}", "1", path), params=parameters | {"colour": "green"})
                assert re.findall(r"no option '(\w+)'", response.text) in ([], ["colour"]), (method, path)


def test_every_route_rejects_unknown_parameters(admin, routes):
    for method, path in routes:
        url = re.sub(r"{\w+}", "1", path)
        response = admin.request(method, url, params={"colour": "green"})
        assert response.status_code == 422, (method, path)
        assert method == "HEAD" or "There is no option 'colour'" in response.text, (method, path)
    assert "given twice" in admin.get("/v1/jobs?limit=1&limit=2").text
