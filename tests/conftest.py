import os

import pytest
from hosts import Host, denying, plain_environment, scratch
from hypothesis import settings
from needs import lacking

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

for _name in os.environ.keys() - plain_environment().keys():
    del os.environ[_name]


@pytest.fixture(scope="session")
def host():
    """Shared by the tests that neither kill nor configure it."""
    with Host() as running:
        yield running


@pytest.fixture(scope="session")
def ordinary_host(host):
    """The same, run by an unprivileged user."""
    if os.geteuid():
        yield host
        return
    with Host(ordinary_user=True) as running:
        yield running


@pytest.fixture(scope="session")
def old_bubblewrap_env():
    """Variables with which a host finds the bubblewrap of `places/old_bubblewrap.py`."""
    found = os.environ.get("OLD_BUBBLEWRAP", f"/var/tmp/hutch-test-cache-{os.geteuid()}/old-bubblewrap/usr/bin")
    if not os.path.exists(f"{found}/bwrap"):
        lacking(f"no old bubblewrap is in {found}")
    return {"PATH": f"{found}:{os.environ['PATH']}"}


@pytest.fixture(scope="session")
def old_bubblewrap_host(old_bubblewrap_env):
    """An unprivileged user's. It cannot fork guests, so that bubblewrap builds every sandbox."""
    unstarted = Host(ordinary_user=True, env=old_bubblewrap_env)
    unstarted.prefix += denying(clone3="ENOSYS")
    with unstarted as running:
        yield running


@pytest.fixture(scope="session")
def tls_host():
    """An unprivileged user's, which speaks TLS. `remote_env` sends the command line to it over TCP."""
    with Host("--tls-name", "hutch.example.com", "--tls-name", "192.0.2.7", ordinary_user=not os.geteuid()) as running:
        running.ca_cert = running.home / "host-ca.pem"
        running.remote_env = {
            "HUTCH_URL": running.url, "HUTCH_TOKEN": running.token, "HUTCH_CA_CERT": str(running.ca_cert),
        }  # fmt: skip
        yield running


@pytest.fixture(params=["own-user", "ordinary-user"])
def each_host(request):
    """A shared host of each kind of user."""
    return request.getfixturevalue("host" if request.param == "own-user" else "ordinary_host")


@pytest.fixture
def own_host():
    """One that a test may kill."""
    with Host() as running:
        yield running


@pytest.fixture
def client(host):
    return host.client


@pytest.fixture
def computer(client):
    with client.computer() as made:
        yield made


@pytest.fixture
def folder():
    with scratch() as made:
        yield made
