"""Reading a file, and describing files and folders."""

from __future__ import annotations

import _thread
import os
import stat

from hutch.channel.payloads import PIECE_BYTES
from hutch.guest.calls import Refused
from hutch.guest.files.paths import check_folder, kind, on_path, open_regular, read_up_to, shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply

_sending = _thread.allocate_lock()
"""Held from reading a piece to sending it, so that any number of downloads have one in memory between them."""


@on_path
def read(call: Call[headers.ReadFile], path: str) -> tuple[Reply, bytes]:
    offset = call.header["offset"]
    fd, status = open_regular(path)
    try:
        size = status.st_size
        if offset > size > 0:
            return {"size": size}, b""
        if size:
            os.lseek(fd, offset, os.SEEK_SET)
        else:  # It is empty, or it is one of those in /proc that say so and are not.
            while size < offset and (skipped := os.read(fd, min(offset - size, PIECE_BYTES))):
                size += len(skipped)
                if call.closed:
                    break
        data = read_up_to(fd, call.header["length"])
    finally:
        os.close(fd)
    return {"size": max(size, offset + len(data)) if data else size}, data


@on_path
def export(call: Call[headers.Download], path: str) -> Reply:
    """Stream a file. What is appended meanwhile is left out, so that a growing log has an end."""
    if os.path.isdir(path):
        raise Refused("invalid_request", f"{shown(path)} is a folder. Download it as an archive.", errno="EISDIR")
    fd, status = open_regular(path)
    try:
        if status.st_size:
            send_content(call, fd, status.st_size, path)
        else:
            while data := os.read(fd, PIECE_BYTES):
                call.write(data)
    finally:
        os.close(fd)
    return {}


def send_content(call: Call[headers.Download], fd: int, size: int, path: str) -> None:
    if size > call.header["limit"]:
        message = f"{shown(path)} is {size} bytes, and a download holds {call.header['limit']}. Split it first."
        raise Refused("file_too_large", message, size=size)
    while size:
        if (sent := call.write_from(fd, size)) is None:
            call.wait_for_credit()
            with _sending:
                call.write_pieces(data := os.read(fd, min(size, PIECE_BYTES)))
                sent = len(data)
                del data
        if not sent:
            raise Refused("file_conflict", f"{shown(path)} shrank while it was read. Try again once it is at rest.")
        size -= sent


def _facts(status: os.stat_result) -> Reply:
    return {"type": kind(status.st_mode), "size": status.st_size, "modifiedAt": status.st_mtime_ns // 1_000_000}


@on_path
def describe(call: Call[headers.StatFile], path: str) -> Reply:
    status = os.stat(path, follow_symlinks=call.header["follow"])
    target = shown(os.readlink(path)) if stat.S_ISLNK(status.st_mode) else None
    return _facts(status) | {"path": call.header["path"], "mode": stat.S_IMODE(status.st_mode), "target": target}


@on_path
def list_folder(call: Call[headers.ListFolder], path: str) -> Reply:
    """Only the entries of the page are looked at, so the last page of a large folder costs one listing and a sort."""
    check_folder(path)
    folder = os.fsencode(path)
    names = os.listdir(folder)
    names.sort()
    end = call.header["offset"] + call.header["limit"]
    entries = []
    for name in names[call.header["offset"] : end]:
        try:
            facts = _facts(os.lstat(folder + b"/" + name))
        except FileNotFoundError:
            continue
        entries.append(facts | {"name": shown(name), "type": facts["type"].replace("other", "file")})
    return {"path": call.header["path"], "entries": entries, "nextOffset": end if end < len(names) else None}
