"""Where a home is and how its sockets are reached. Both a host and its clients need to know."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

SOCKET = "host.sock"
SOCKET_BUFFER_BYTES = 512 * 1024
"""For each end of a connection to it. Unlike TCP's, the default never grows, and holds less than a transfer's piece."""
LOG = "host.log"
EXIT_HOME_IN_USE = 3
"""The exit code of `hutch serve` when another host owns the home."""
EXIT_RESTART = 75
"""The exit code of a service's host when a signal has ended it, and its guests wait for the next."""


def find_home(home: str | os.PathLike[str] | None = None) -> str:
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return os.path.realpath(os.path.expanduser(home or os.environ.get("HUTCH_HOME") or f"{data}/hutch"))


@contextmanager
def socket_address(path: str | os.PathLike[str]) -> Iterator[str]:
    """An address for the unix socket at `path`. An address holds 107 bytes, so it goes by the open folder."""
    folder, name = os.path.split(path)
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)
