import os

import pytest
import unprivileged
from hosts import Host, scratch
from images import samples
from needs import needs, needs_root

from hutch.backends import ids


@pytest.fixture(scope="session")
def registry():
    with scratch() as data, samples.registry(data) as address:
        yield address


@pytest.fixture(scope="session")
def subordinate_host():
    """An unprivileged host with subordinate ids, which are listed only in its own mount namespace."""
    needs_root("to give a user subordinate ids")
    needs("newuidmap", "newgidmap")
    with scratch() as etc:
        (etc / "subuid").write_text(f"tester:{0x6000_0000}:65536\n")
        (etc / "subgid").write_text(f"{unprivileged.UID}:{0x6001_0000}:65536\n")
        (etc / "passwd").write_text(
            f"root:x:0:0::/:/bin/sh\ntester:x:{unprivileged.UID}:{unprivileged.UID}::/:/bin/sh\n"
        )
        script = 'for name in subuid subgid passwd; do mount --bind "$0/$name" /etc/$name || exit; done; exec "$@"'
        with Host(ordinary_user=True, prefix=["unshare", "--mount", "sh", "-c", script, str(etc)]) as host:
            yield host


@pytest.fixture(params=["host", "ordinary_host", "subordinate_host"])
def any_host(request):
    """With `has_users` if it has more ids than one."""
    if request.param == "host":
        needs_root("for a host that runs as root")
    host = request.getfixturevalue(request.param)
    host.has_users = request.param != "ordinary_host" or bool(os.geteuid() and ids.has_subordinates())
    return host
