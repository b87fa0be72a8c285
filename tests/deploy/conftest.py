import pytest

from tests.deploy.cluster import Cluster


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with Cluster.start(tmp_path_factory.mktemp("cluster")) as running:
        yield running
