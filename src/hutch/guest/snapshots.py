"""The guest's part in snapshots: holding its processes still, and describing its files so that they can be compared."""

from __future__ import annotations

import _signal
import os
import stat
import time

from hutch.guest.calls import Refused, threaded
from hutch.guest.children import living, read_proc, signal_each

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from hutch.guest.calls import Call, Handler, Header

_PAUSE_SECONDS = 20
_PASSING = ("/proc", "/sys", "/dev", "/tmp", "/run", "/.hutch")


def _is_still(pid: int) -> bool:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return True
    states = [read_proc(f"/proc/{pid}/task/{thread}/stat").rpartition(b") ")[2][:1] for thread in threads]
    return all(state in b"TtZX" for state in states)


def _stop_all(stopped: list[int]) -> None:
    """A generation at a time, parents first, so that no shell sees its job stop. `stopped` gets them in that order."""
    deadline = time.monotonic() + _PAUSE_SECONDS
    seen = {os.getpid()}
    while fresh := {pid: parent for pid, parent in living().items() if pid not in seen}:
        generation = [pid for pid, parent in fresh.items() if parent not in fresh]
        seen.update(generation)
        moving = [pid for pid in generation if not _is_still(pid)]  # One that its user has stopped stays stopped.
        stopped += moving
        signal_each(moving, _signal.SIGSTOP)
        while moving := [pid for pid in moving if not _is_still(pid)]:
            if time.monotonic() > deadline:
                raise Refused("conflict", f"Process {moving[0]} does not pause, so no snapshot was taken. Try again.")
            time.sleep(0.001)


def _may_write_through_memory(pid: int) -> bool:
    """Such a write marks its file as changed only if the page has been flushed since the write before."""
    lines = read_proc(f"/proc/{pid}/maps").decode(errors="replace").splitlines()
    shared = [line.split(maxsplit=5)[-1] for line in lines if line.split()[1][1::2] == "ws"]
    return not lines or any(not path.startswith(("/dev/", "/tmp/", "/run/", "/memfd:", "/SYSV")) for path in shared)


def pause(call: Call) -> Header:
    """Stop every process, send one byte, and let them go on when the host ends its stream, or goes away."""
    children = call.agent.children
    stopped: list[int] = []
    tag = children.new_tag()
    try:
        _stop_all(stopped)
        if any(_may_write_through_memory(pid) for pid in living() if pid != os.getpid()):
            os.sync()
        call.write(b"\0")
        call.read()
        return {"disturbed": children.new_tag() != tag + 1}  # A job that was on its way has begun meanwhile.
    finally:
        signal_each(reversed(stopped), _signal.SIGCONT)


def _fingerprint(call: Call, path: str, status: os.stat_result) -> bytes | None:
    import hashlib

    if stat.S_ISREG(status.st_mode):
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
            digest = hashlib.sha256()
            while not call.closed and (data := file.read(1 << 16)):
                digest.update(data)
    elif stat.S_ISLNK(status.st_mode):
        digest = hashlib.sha256(os.fsencode(os.readlink(path)))
    elif stat.S_ISDIR(status.st_mode):
        return b"-"
    else:
        return None
    return digest.hexdigest().encode()


def _entries(call: Call, top: str) -> Iterator[bytes]:
    pending = [top]
    while pending:
        path = pending.pop()
        try:
            status = os.stat(path) if path == top and os.path.isdir(path) else os.lstat(path)
            fingerprint = _fingerprint(call, path, status)
            names = os.listdir(path) if stat.S_ISDIR(status.st_mode) else []
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:  # Leaving it out could hide a change.
            message = f"{path[:200]} cannot be compared: {error.strerror}. Compare another path, or make it readable."
            raise Refused("conflict", message) from None
        if fingerprint:
            yield b"%d %d %b %b\0" % (status.st_mode, status.st_size, fingerprint, os.fsencode(path))
        for name in sorted(names, key=os.fsencode, reverse=True):
            child = f"{path.rstrip('/')}/{name}"
            # What is mounted read-only is the `host` image, or the guest's own.
            if name != ".git" and child not in _PASSING and not (path == "/" and _is_lent(child)):
                pending.append(child)


def _is_lent(path: str) -> bool:
    return os.path.isdir(path) and bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def manifest(call: Call) -> Header:
    """Stream `mode size fingerprint path` and a NUL for everything at and under a path, in order of its parts."""
    if call.header.get("passing"):  # This guest is on no record, so no later host would end it.
        call.agent.orphan_seconds = 0
    batch, sent_at = bytearray(), time.monotonic()
    for entry in _entries(call, call.header["path"]):
        batch += entry
        if len(batch) > 32_768 or time.monotonic() - sent_at > 1:
            call.write(bytes(batch))
            batch, sent_at = bytearray(), time.monotonic()
    call.write(bytes(batch))
    return {}


def read(call: Call) -> Header:
    """Stream up to `limit` bytes of the file, or of the link's target, whose path is the body."""
    try:
        if os.path.islink(call.body):
            data = os.readlink(call.body)
        else:
            with open(os.open(call.body, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                data = file.read(call.header["limit"])
    except OSError as error:
        raise Refused("conflict", f"{os.fsdecode(call.body)} cannot be read now: {error.strerror}.") from None
    call.write(data)
    return {}


HANDLERS: dict[str, Handler] = {work.__name__: threaded(work) for work in (pause, manifest, read)}
