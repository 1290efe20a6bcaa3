import pytest
from network.secure import trusting_host


@pytest.fixture(scope="session")
def trusting():
    with trusting_host() as host:
        yield host
