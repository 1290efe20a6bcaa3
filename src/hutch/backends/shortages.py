"""Running out of descriptors, memory or threads. Each passes, so the answer is a refusal or a wait."""

import asyncio
import errno
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_LACKING = {
    errno.EMFILE: "file descriptors (see `ulimit -n`)",
    errno.ENFILE: "file descriptors (see `sysctl fs.file-max`)",
    errno.ENOMEM: "memory",
    errno.ENOBUFS: "memory",
    errno.EAGAIN: "processes or threads (see `ulimit -u`)",
}


def lacking(error: BaseException) -> str | None:
    """What has run out, if that is what the error means."""
    if isinstance(error, MemoryError):
        return _LACKING[errno.ENOMEM]
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return _LACKING[errno.EAGAIN]
    return _LACKING.get(error.errno or 0) if isinstance(error, OSError) else None


def is_disk_full(error: BaseException) -> bool:
    """Unlike the others, that does not pass by itself."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


async def wait_out(work: Callable[[], Awaitable[T]]) -> T:
    """Try again for as long as something has run out. For cleaning up, which nobody would ask for a second time."""
    while True:
        try:
            return await work()
        except Exception as error:
            if not lacking(error):
                raise
        await asyncio.sleep(0.1)
