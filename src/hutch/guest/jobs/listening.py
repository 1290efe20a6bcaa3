"""Whether a TCP port is listened on, and by whom. Connecting to find out would be seen by the server."""

from __future__ import annotations

import os

from hutch.guest.children import living, read_proc
from hutch.guest.jobs.job import JOBS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from hutch.channel import headers
    from hutch.guest.calls import Call


def _listeners(port: int) -> set[str]:
    """Each as the link of a descriptor names it."""
    rows = [line.split() for name in ("tcp", "tcp6") for line in read_proc(f"/proc/net/{name}").splitlines()[1:]]
    return {f"socket:[{int(row[9])}]" for row in rows if row[1].endswith(b":%04X" % port) and row[3] == b"0A"}


def _open_files(pids: Iterable[int]) -> tuple[set[str], bool]:
    """What the processes have open, and whether one hides that, as a process does that has changed its user."""
    files, hidden = set(), False
    for pid in pids:
        try:
            for fd in os.listdir(f"/proc/{pid}/fd"):
                try:
                    files.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
                except FileNotFoundError:
                    continue
        except PermissionError:
            hidden = True
        except OSError:
            continue
    return files, hidden


def _holds_one(own: set[int], listeners: set[str]) -> bool:
    files, hidden = _open_files(own)
    if files & listeners:
        return True
    return hidden and bool(listeners - _open_files(living().keys() - own)[0])


def listening(call: Call[headers.Listening]) -> None:
    """With a `key`, only that job's processes count."""
    listeners = _listeners(call.header["port"])
    found = bool(listeners)
    if found and "key" in call.header:
        job = JOBS.get(call.header["key"])
        found = job is not None and _holds_one(call.guest.children.tree(job.tag, job.pid), listeners)
    call.finish({"listening": found})
