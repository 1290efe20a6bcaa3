import os

import pytest
from e2b_code_interpreter import Sandbox
from e2b_protocol.pointing import point_at
from hosts import Host


@pytest.fixture(scope="session")
def e2b_host():
    """An unprivileged user's."""
    with Host(ordinary_user=not os.geteuid()) as running:
        yield running


@pytest.fixture(autouse=True)
def access(e2b_host, monkeypatch):
    return point_at(e2b_host, monkeypatch)


@pytest.fixture
def sandbox():
    with Sandbox.create() as made:
        yield made
