import pytest
from local.attached import Attached, Line


@pytest.fixture
def attached(host, computer):
    with Attached(host, computer) as running:
        yield running


@pytest.fixture
def line(host):
    with Line(host) as made:
        yield made


@pytest.fixture
def remote(host, computer, line):
    """Attached with a token, over a connection that `line` can cut."""
    with Attached(host, computer, env=line.env) as running:
        yield running
