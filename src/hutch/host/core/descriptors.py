"""The file descriptors that the host keeps in reserve for its own work.

The kernel gives each new descriptor the lowest number that is free. Connections are refused the highest numbers, which
so stay in reserve, whatever else this process has open.
"""

import resource

_RESERVE = 256
"""Or a quarter of the limit, if that is less."""


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def in_reserve(fd: int, times: int = 1) -> bool:
    """Whether a new descriptor is in the reserve, or would be if that were so many times as large."""
    most = limit()
    return fd >= most - times * min(_RESERVE, most // 4)
