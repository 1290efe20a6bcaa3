"""Describing a guest's files, so that the host can compare them with a snapshot's."""

from __future__ import annotations

import hashlib
import os
import stat
import time

from hutch.guest import scan
from hutch.guest.calls import Refused, threaded
from hutch.guest.files.ignoring import Filter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply

_NOT_IN_SNAPSHOTS = ("/proc", "/sys", "/dev", "/tmp", "/run", "/.hutch", "/.hutch-run")


def _fingerprint(call: Call, entry: scan.Entry, status: os.stat_result) -> bytes | None:
    if stat.S_ISREG(status.st_mode):
        with open(os.open(entry.name, scan.FILE_FLAGS, dir_fd=entry.parent_fd()), "rb", buffering=0) as file:
            digest = hashlib.sha256()
            while not call.closed and (data := file.read(1 << 16)):
                digest.update(data)
    elif stat.S_ISLNK(status.st_mode):
        digest = hashlib.sha256(os.fsencode(os.readlink(entry.name, dir_fd=entry.parent_fd())))
    elif stat.S_ISDIR(status.st_mode):
        return b"-"
    else:
        return None
    return digest.hexdigest().encode()


def _is_compared(folder: str, name: str) -> bool:
    if name == ".git":
        return False
    if folder != "/":
        return True
    if (path := f"/{name}") in _NOT_IN_SNAPSHOTS:
        return False
    # What is mounted read-only is the `host` image, or the guest's own.
    return not (os.path.isdir(path) and os.statvfs(path).f_flag & os.ST_RDONLY)


def _rows(call: Call[headers.Manifest], top: str) -> Iterator[bytes]:
    filters: list[Filter | None] = [Filter.above(top, call.header.get("gitignore", False), [])]
    """By depth. None inside a folder that is ignored."""
    for entry in scan.walk(f"{top}/." if os.path.isdir(top) else top):
        path = top.rstrip("/") + entry.path if entry.path else top
        try:
            scan.check_length(path)
            fingerprint = _fingerprint(call, entry, status := entry.status())
            is_folder, above = stat.S_ISDIR(status.st_mode), filters[entry.depth]
            ignored = not above or bool(entry.depth and above.leaves_out(entry.name, is_folder))
            if is_folder:
                filters[entry.depth + 1 :] = [above.inside(entry) if above and not ignored else None]
                entry.enter([name for name in entry.names() if _is_compared(path, name)])
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:  # Leaving it out could hide a change.
            message = f"{path[:200]} cannot be compared: {error.strerror}. Compare another path, or make it readable."
            raise Refused("conflict", message) from None
        if fingerprint:
            mode = -status.st_mode if ignored else status.st_mode
            yield b"%d %d %b %b\0" % (mode, status.st_size, fingerprint, os.fsencode(path))


@threaded
def manifest(call: Call[headers.Manifest]) -> Reply:
    """Stream `mode size fingerprint path` and a NUL for everything at and under a path, in order of its parts."""
    batch, sent_at = bytearray(), time.monotonic()
    for row in _rows(call, call.header["path"]):
        batch += row
        if len(batch) > 32_768 or time.monotonic() - sent_at > 1:
            call.write(bytes(batch))
            batch, sent_at = bytearray(), time.monotonic()
    call.write(bytes(batch))
    return {}


@threaded
def read(call: Call[headers.ReadEntry]) -> Reply:
    """Stream up to `limit` bytes of the file, or of the link's target, whose path is the body."""
    try:
        with scan.ShortPath(os.fsdecode(call.body)) as path:
            if os.path.islink(path):
                data = os.fsencode(os.readlink(path))
            else:
                with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                    data = file.read(call.header["limit"])
    except OSError as error:
        raise Refused("conflict", f"{os.fsdecode(call.body)} cannot be read now: {error.strerror}.") from None
    call.write(data)
    return {}
