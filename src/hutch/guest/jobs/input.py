"""Input to a running process. Each write has an id, by which it is delivered once."""

from __future__ import annotations

import os
import termios

from hutch.guest.calls import Refused
from hutch.guest.jobs.handlers import find

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call

_REMEMBERED_WRITES = 1024
_TERMINAL_LINE_BYTES = 4095
"""While a terminal gathers lines for its program, Linux drops what is typed past this."""


def _as_keys(terminal: int, data: bytes, end: bool) -> bytes:
    """A terminal cannot be closed. Its input is ended by Ctrl+D at the start of a line."""
    by_line = termios.tcgetattr(terminal)[3] & termios.ICANON
    if by_line and max(map(len, data.splitlines()), default=0) > _TERMINAL_LINE_BYTES:
        message = f"A terminal takes lines of up to {_TERMINAL_LINE_BYTES} bytes, so nothing was written."
        raise Refused("invalid_request", f"{message} Send shorter lines, or put the text in a file.")
    mid_line = by_line and data[-1:] not in (b"", b"\n", b"\r")
    return data + b"\x04" * (2 if mid_line else 1) if end else data


def write(call: Call[headers.WriteInput]) -> None:
    """It is answered before the program reads it."""
    job, asked = find(call), call.header
    if job.writes is None:
        message = "This process has no open input, so nothing was written."
        raise Refused("conflict", f"{message} Start it again with open stdin, or on a terminal.")
    if asked["id"] not in job.writes:
        if asked["again"] and len(job.writes) == _REMEMBERED_WRITES:
            raise RuntimeError("this write may be one of those that are no longer remembered")
        if not job.stdin or (fd := job.stdin.open_fd) is None:
            why = "This process has exited" if job.pid is None else "This process's input has been closed"
            raise Refused("conflict", f"{why}, so nothing was written.")
        printed = job.logs[0].total
        if os.isatty(fd):
            job.stdin.write(_as_keys(fd, call.body, asked["end"]), None, end=False)
        else:
            job.stdin.write(call.body, None, asked["end"])
        if len(job.writes) == _REMEMBERED_WRITES:
            del job.writes[next(iter(job.writes))]
        job.writes[asked["id"]] = {"bytes": len(call.body), "open": job.stdin.open_fd is not None, "logOffset": printed}
    call.finish(job.writes[asked["id"]])
