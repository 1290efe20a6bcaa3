import pytest
from compose.projects import import_image


@pytest.fixture
def client(host):
    import_image(host)
    return host.client


@pytest.fixture
def each_client(each_host):
    import_image(each_host)
    return each_host.client
