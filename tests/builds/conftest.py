import pytest
from builds.contexts import add_base
from images.conftest import registry, subordinate_host  # noqa: F401


@pytest.fixture
def builder(host):
    """The shared host's client, with the image `base`."""
    return add_base(host)


@pytest.fixture
def each_builder(each_host):
    return add_base(each_host)
