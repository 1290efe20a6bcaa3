import os

import pytest
from e2b_code_interpreter import Sandbox
from e2b_protocol.pointing import add_pocket, point_at
from network.secure import trusting_host


@pytest.fixture(scope="session")
def e2b_host():
    """An unprivileged user's, with the image `pocket`."""
    with trusting_host(ordinary_user=not os.geteuid()) as running:
        add_pocket(running)
        yield running


@pytest.fixture(autouse=True)
def access(e2b_host, monkeypatch):
    return point_at(e2b_host, monkeypatch)


@pytest.fixture
def sandbox():
    with Sandbox.create() as made:
        yield made
