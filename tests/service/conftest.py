import pytest

from crowncount.service.settings import Settings
from crowncount.service.store.migration import migrate_database
from crowncount.service.store.state import Store
from tests.support.clients import ADMIN_KEY, TRUE_10_CM, WITH_ADMIN_KEY, ApiClient
from tests.support.images import write_geotiff
from tests.support.models import draw_markers, make_lattice, write_marker_model
from tests.support.receiver import WebhookReceiver
from tests.support.server import Server


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    """A service with an admin key, small quotas and loopback webhooks. Tests must roll back their promotions."""
    env = WITH_ADMIN_KEY | {"CROWNCOUNT_QUOTA_BYTES": 20_000_000, "CROWNCOUNT_MAX_PIXELS": 25_000_000}
    env |= {"CROWNCOUNT_WEBHOOK_HOSTS": "127.0.0.1"}
    with Server(tmp_path_factory.mktemp("service"), env=env) as running:
        yield running


@pytest.fixture
def store(tmp_path):
    """A private store with no running service."""
    settings = Settings(data_dir=tmp_path / "data", webhook_hosts="127.0.0.1")
    migrate_database(settings)
    return Store(settings)


@pytest.fixture
def receiver():
    with WebhookReceiver() as listening:
        yield listening


@pytest.fixture(scope="package")
def admin(service):
    return ApiClient(service, ADMIN_KEY)


@pytest.fixture(scope="package")
def stored_markers(admin, markers):
    return admin.upload_model(markers, "markers")["reference"]


@pytest.fixture(scope="package")
def small_markers(tmp_path_factory):
    """A model with small tiles, so that a small raster has many blocks."""
    return write_marker_model(tmp_path_factory.mktemp("small") / "small.onnx", (160, 160), gsd_m=0.1, crown_px=16)


@pytest.fixture(scope="package")
def mosaic(tmp_path_factory):
    """3,000 trees, in 13 parts for `small_markers`."""
    pixels = draw_markers((3200, 3200), make_lattice(3000, step=56, column_count=56))
    return write_geotiff(
        tmp_path_factory.mktemp("mosaic") / "mosaic.tif", pixels, TRUE_10_CM, tiled=True, compress="deflate"
    )
