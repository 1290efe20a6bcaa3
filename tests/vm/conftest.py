import functools

import pytest
from vm import cached


@pytest.fixture
def new_vm(host):
    """Like `client.computer`, on the shared host."""
    cached.install(host)
    return functools.partial(host.client.computer, backends=[cached.BACKEND])


@pytest.fixture
def vm(new_vm):
    with new_vm() as made:
        yield made


@pytest.fixture
def own_vm(own_host):
    """A Computer named `vm`, on a host that the test may kill."""
    cached.install(own_host)
    return own_host.client.computer("vm", backends=[cached.BACKEND])
