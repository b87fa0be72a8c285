"""The first start, passwords, cookies and keys."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from crowncount.service.accounts.first_run import prepare_first_run
from tests.support.clients import PASSWORD, ApiClient, read_setup_code
from tests.support.images import encode_image
from tests.support.models import draw_markers
from tests.support.server import Server, wait_until

TILE = encode_image(draw_markers((64, 64)))
FRESH = {"CROWNCOUNT_NO_AUTH": "false"}


def read_first_run_key(server):
    return wait_until(lambda: re.search(r"Bearer (cc_[\w-]+)", server.log.read_text()))[1]


def collect_detection_statuses(client):
    """Return the statuses of enough detections to reach every HTTP process."""
    return {client.post("/v1/detect", content=TILE).status_code for _ in range(8)}


def test_setup_code_creates_exactly_one_administrator(tmp_path, markers):
    with Server(tmp_path, "--model", markers, "--workers", 3, env=FRESH) as server:
        anonymous, code = ApiClient(server), read_setup_code(server)
        assert collect_detection_statuses(anonymous) == {401}  # as a proxy on the same machine would send them
        first_run = ApiClient(server, read_first_run_key(server))
        assert collect_detection_statuses(first_run) == {200}
        assert first_run.get("/v1/users").status_code == first_run.post("/v1/jobs", content=TILE).status_code == 403
        assert anonymous.post("/v1/jobs", content=TILE).status_code == 401
        assert anonymous.post("/v1/session", json={"name": "admin-key", "password": ""}).status_code == 401

        def post_setup(name, code=code):
            return (
                ApiClient(server).post("/v1/setup", json={"code": code, "name": name, "password": PASSWORD}).status_code
            )

        assert post_setup("mallory", "cc_guess") == 403
        assert ApiClient(server, code).get("/v1/users").status_code == 401
        with ThreadPoolExecutor() as pool:
            statuses = dict(zip("abc", pool.map(post_setup, "abc"), strict=True))
        assert sorted(statuses.values()) == [201, 409, 409]
        assert collect_detection_statuses(first_run) == {200}

        first = ApiClient(server).sign_in(min(statuses, key=statuses.get))
        (account,) = first.request_json("GET", "/v1/users")["users"]
        for change in ({"role": "user"}, {"disabled": True}):
            assert "only administrator" in first.patch(f"/v1/users/{account['id']}", json=change).text
        key = first.request_json("POST", "/v1/keys", json={"name": "script"})["key"]
        stored = b"".join(file.read_bytes() for file in tmp_path.glob("data/crowncount.db*"))
        assert b"$argon2id$" in stored
        assert not [
            secret for secret in (PASSWORD, key, code, first.cookies["crowncount_session"]) if secret.encode() in stored
        ]

        command = [sys.executable, "-m", "crowncount", "administrator", first.name, "--data-dir", tmp_path / "data"]
        subprocess.run(command, input=b"a new password\n" * 2, check=True, capture_output=True, start_new_session=True)
        assert first.get("/v1/session").status_code == 401
        assert (
            ApiClient(server).sign_in(first.name, "a new password").request_json("GET", "/v1/session")["role"]
            == "admin"
        )


def test_session_cookie_is_httponly_and_samesite(service, admin):
    account = {"name": admin.create_user().name, "password": PASSWORD}
    plain, secure = (
        ApiClient(service).post("/v1/session", json=account, headers=headers).headers["set-cookie"].lower()
        for headers in ({}, {"x-forwarded-proto": "https"})
    )
    assert "httponly" in plain and "samesite=strict" in plain and "; secure" not in plain and "; secure" in secure
    assert (
        ApiClient(service).post("/v1/session", json=account, headers={"sec-fetch-site": "cross-site"}).status_code
        == 403
    )


def test_sign_out_invalidates_copies_of_the_cookie(service, admin):
    user, cookie_copy = admin.create_user(), ApiClient(service)
    cookie_copy.cookies = dict(user.cookies)
    assert cookie_copy.get("/v1/jobs").status_code == 200
    user.request_json("DELETE", "/v1/session")
    assert cookie_copy.get("/v1/jobs").status_code == 401


def test_password_attempts_are_rate_limited_per_address_across_processes(service, admin):
    name = admin.create_user().name

    def post_sign_in(password, address="198.51.100.7"):
        account = {"name": name, "password": password}
        return ApiClient(service).post("/v1/session", json=account, headers={"x-forwarded-for": address})

    with ThreadPoolExecutor(12) as pool:
        assert (
            sorted(response.status_code for response in pool.map(post_sign_in, "abcdefghijkl")) == [401] * 5 + [429] * 7
        )
    assert int(post_sign_in(PASSWORD).headers["retry-after"]) > 600
    assert post_sign_in(PASSWORD, "198.51.100.8").status_code == 200
    assert len(admin.read_log("actions", user=name, action="password.refused")) == 5


def test_password_change_ends_other_sessions(service, admin):
    here = admin.create_user()
    elsewhere = ApiClient(service).sign_in(here.name)
    assert here.put("/v1/session/password", json={"current": "wrong", "new": "another password"}).status_code == 422
    here.request_json("PUT", "/v1/session/password", json={"current": PASSWORD, "new": "another password"})
    assert [client.get("/v1/session").status_code for client in (here, elsewhere)] == [200, 401]
    assert ApiClient(service).sign_in(here.name, "another password").get("/v1/jobs").status_code == 200


@pytest.mark.parametrize("ending", ["revoked", "disabled", "expired"])
def test_key_works_in_every_process_until_invalidated(service, admin, ending):
    user = admin.create_user()
    key = user.request_json(
        "POST", "/v1/keys", json={"name": "script", "expires_in_days": 1e-9 if ending == "expired" else None}
    )
    script = ApiClient(service, key["key"])
    if ending != "expired":
        assert collect_detection_statuses(script) == {200}
        assert key["key"] not in user.get("/v1/keys").text
    if ending == "revoked":
        user.request_json("DELETE", f"/v1/keys/{key['id']}")
    if ending == "disabled":
        admin.request_json("PATCH", f"/v1/users/{user.id}", json={"disabled": True})
        assert user.get("/v1/session").status_code == 401
    assert script.get("/v1/jobs").status_code == 401
    wait_until(lambda: collect_detection_statuses(script) == {401})


def test_disabled_user_gets_specific_error_and_enabling_resets_rate_limit(service, admin):
    user = admin.create_user()
    admin.request_json("PATCH", f"/v1/users/{user.id}", json={"disabled": True})

    def post_sign_in(password):
        return ApiClient(service).post("/v1/session", json={"name": user.name, "password": password})

    assert post_sign_in(PASSWORD).json()["detail"].startswith("This account is disabled")
    assert [post_sign_in("a guess").status_code for _ in range(6)] == [401] * 5 + [429]
    assert len(admin.read_log("actions", user=user.name, text="refused")) == 6
    admin.request_json("PATCH", f"/v1/users/{user.id}", json={"disabled": False})
    assert post_sign_in(PASSWORD).status_code == 200


def test_demotion_takes_effect_immediately(admin):
    _, demoted = admin.create_user(role="admin"), admin.create_user(role="admin")
    admin.request_json("PATCH", f"/v1/users/{demoted.id}", json={"role": "user"})
    assert {demoted.get("/v1/users").status_code for _ in range(8)} == {403}


@pytest.mark.parametrize(
    ("account", "status", "cause"),
    [
        ({"name": "short", "password": "123"}, 422, "at least 10 characters"),
        ({"name": "<b>", "password": PASSWORD}, 422, "name"),
        ({"name": " ADMIN-KEY", "password": PASSWORD}, 409, "taken"),
        ({"name": "large", "password": "x" * 100_000}, 413, "too large"),
    ],
)
def test_invalid_accounts_are_rejected(admin, account, status, cause):
    response = admin.post("/v1/users", json=account)
    assert (response.status_code, cause in response.json()["detail"]) == (status, True)


def test_key_lifetime_that_rounds_to_zero_expires(admin):
    key = admin.request_json("POST", "/v1/keys", json={"name": "brief", "expires_in_days": 1e-15})
    assert ApiClient(admin.server, key["key"]).get("/v1/jobs").status_code == 401


def test_first_run_key_is_private_and_survives_restarts(store):
    first, second = (prepare_first_run(store.database, store.settings, "http://host")[-1] for _ in range(2))
    path = store.settings.data_dir / "first-run.key"
    assert first == second and f"Bearer {path.read_text()}'" in first
    assert path.stat().st_mode & 0o777 == 0o600


SCOPED_REQUESTS = {
    "POST /v1/detect": {"detect"},
    "POST /v2/models/crowns/infer": {"detect"},
    "GET /v1/models": {"detect", "jobs", "read"},
    "POST /v1/jobs": {"jobs"},
    f"DELETE /v1/jobs/{'0' * 32}": {"jobs"},
    "GET /v1/jobs": {"jobs", "read"},
    "GET /v1/webhooks/secret": {"jobs"},
    "GET /v1/users": {"read"},
    "POST /v1/keys": set(),
    "POST /v1/versions/rollback": set(),
}


@pytest.mark.parametrize("scopes", [["detect"], ["jobs"], ["read"], ["detect", "jobs"]], ids="+".join)
def test_scopes_limit_even_an_administrators_key(service, admin, scopes):
    key = admin.request_json("POST", "/v1/keys", json={"name": "scoped", "scopes": scopes})
    assert key["scopes"] == scopes
    client = ApiClient(service, key["key"])
    for request, allowing_scopes in SCOPED_REQUESTS.items():
        assert (client.request(*request.split()).status_code == 403) == allowing_scopes.isdisjoint(scopes), request


def test_grants_are_empty_until_an_administrator_sets_them(admin):
    user = admin.create_user()
    path, grants = f"/v1/users/{user.id}/grants", {"read": ["HTTPS://Host.example/a"], "write": ["s3://lake/trees/"]}
    assert user.request_json("GET", "/v1/grants") == {"read": [], "write": []}
    assert user.put(path, json=grants).status_code == 403
    admin.request_json("PUT", path, json=grants)
    assert user.request_json("GET", "/v1/grants") == grants | {"read": ["https://host.example/a/"]}
    for invalid in {"read": ["/etc/"]}, {"read": ["s3://lake/*"]}, {"write": ["https://host.example/"]}:
        assert admin.put(path, json=invalid).json()["parameter"] == next(iter(invalid))
