"""Which URLs a grant covers. No URL here is requested."""

from crowncount.service.accounts.grants import Grants, check_read_grant, check_write_grant
from crowncount.service.errors import NotGranted
from crowncount.service.store.tables import ADMIN_KEY_USER, User
from crowncount.service.telemetry.audit import Actor

ADMIN = Actor(ADMIN_KEY_USER, "admin-key", admin=True)
COVERED = [
    "s3://lake/flights/a.tif",
    "s3://lake/flights/100% 杉?.tif",
    "s3://forest/crowncount-inbox/a.tif",
    "https://HOST.example/flights/a%20b.tif?signature=../..",
]
NOT_COVERED = [
    "s3://lake/flights-private/a.tif",
    "s3://lake/flights/../private/a.tif",
    "s3://lake/trees/a.tif",
    "s3://forest/crowncount/tasks/a.tif",
    "s3://forest//crowncount/tasks/a.tif",
    "http://host.example/flights/a.tif",
    "https://host.example:8443/flights/a.tif",
    "https://host.example.other.example/flights/a.tif",
    "https://host.example@other.example/flights/a.tif",
    "https://host.example/flights/../a.tif",
    "https://host.example/flights/%2e%2e/a.tif",
    "https://host.example/flights/%252e%252e/a.tif",
    "https://host.example/flights/..%2fa.tif",
    "https://host.example/flights/..;/a.tif",
    "https://host.example/flights/..\\a.tif",
    "https://host.example/a.tif?/flights/",
    "/vsicurl/https://host.example/flights/a.tif",
    "file:///flights/a.tif",
]


def is_granted(check_grant, store, url):
    try:
        check_grant(store, ADMIN, url)
    except NotGranted:
        return False
    return True


def test_grant_covers_only_urls_that_resolve_under_its_prefix(store):
    assert not any(is_granted(check_read_grant, store, url) for url in COVERED)
    store.settings.s3_bucket = "forest"
    grants = Grants(
        read=["s3://lake/flights", "s3://forest", "https://host.example/flights/"], write=["s3://lake/trees/"]
    )
    with store.database.open_session() as session:
        session.get_one(User, ADMIN_KEY_USER).grants = grants.model_dump()
    assert [url for url in COVERED + NOT_COVERED if is_granted(check_read_grant, store, url)] == COVERED
    outputs = ["s3://lake/trees", "s3://lake/trees/2026/", "s3://lake/trees2/", "s3://lake/flights/"]
    assert [url for url in outputs if is_granted(check_write_grant, store, url)] == outputs[:2]
