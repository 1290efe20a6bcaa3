"""The least that a machine may have: a bubblewrap with no overlays, and a user with no subordinate ids.

scripts/test unpacks Debian 12's 0.8.0. To try another version, name its folder in OLD_BUBBLEWRAP.
"""

import contextlib

from places import Place

FILES = (
    "test_commands",
    "test_files",
    "test_limits",
    "test_network",
    "test_processes",
    "test_snapshots",
    "test_terminals",
)
"""The core of the behaviour suite. The rest does not depend on how a sandbox is made."""


@contextlib.contextmanager
def prepare(request):
    host = request.getfixturevalue("old_bubblewrap_host")
    yield Place("old_bubblewrap", host, host.client.computer)
