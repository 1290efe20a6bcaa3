"""Splitting off what a snapshot does not share with another, and putting the two together again.

A program of its own, which the host runs in a sandbox. The part is a tree of what differs, with the folders above that,
and a list of the base's paths that the snapshot lacks. Files are shared by hard links, since no snapshot ever changes.
Everything is opened from its folder's descriptor and no link is followed, so nothing in a tree can lead out of it.
"""

from __future__ import annotations

import os
import resource
import stat
import sys

from hutch.guest.scan import FILE_FLAGS, Opened
from hutch.guest.snapshots import flatten, stand_ins

_OPAQUE = "user.overlay.opaque"
_PIECE_BYTES = 1 << 20


def _traits(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns


def _same_attributes(one: int, other: int) -> bool:
    def attributes(fd: int) -> dict[str, bytes]:
        return {name: os.getxattr(fd, name) for name in flatten.attribute_names(fd)}

    return _traits(os.fstat(one)) == _traits(os.fstat(other)) and attributes(one) == attributes(other)


def _is_shared(name: str, whole: int, base: int, status: os.stat_result) -> bool:
    """For what is no folder."""
    old = flatten.status_of(base, name)
    if not old or (_traits(old), old.st_size) != (_traits(status), status.st_size):
        return False
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(name, dir_fd=whole) == os.readlink(name, dir_fd=base)
    if old.st_ino == status.st_ino or not stat.S_ISREG(status.st_mode):
        return True
    with Opened(name, whole, FILE_FLAGS) as one, Opened(name, base, FILE_FLAGS) as other:
        while piece := os.read(one, _PIECE_BYTES):
            if piece != os.read(other, _PIECE_BYTES):
                return False
        return _same_attributes(one, other)


def _share(name: str, folder: int, into: int, status: os.stat_result) -> None:
    if flatten.is_deletion(status):
        os.mknod(name, stat.S_IFCHR, 0, dir_fd=into)
    elif stand_ins.is_one(status.st_mode):
        stand_ins.make_deletion(name, into)
    elif not flatten.hard_link(name, folder, into):
        flatten.copy(name, folder, into, status)


def _finish_folder(source: int, target: int) -> None:
    if flatten.is_opaque(source):
        os.setxattr(target, _OPAQUE, b"y")
    flatten.copy_attributes(source, target, os.fstat(source), has_mode=False)


def _share_folder(name: str, folder: int, into: int) -> None:
    os.mkdir(name, 0o700, dir_fd=into)
    with Opened(name, folder) as source, Opened(name, into) as target:
        for inside in os.listdir(source):
            if stat.S_ISDIR((status := os.lstat(inside, dir_fd=source)).st_mode):
                _share_folder(inside, source, target)
            else:
                _share(inside, source, target, status)
        _finish_folder(source, target)


def _is_folder(folder: int, name: str) -> bool:
    status = flatten.status_of(folder, name)
    return bool(status and stat.S_ISDIR(status.st_mode))


def _split(whole: int, base: int, part: int, path: str, absent: list[str]) -> bool:
    """Fill `part`, and say whether it is needed."""
    names = set(os.listdir(whole))
    gone = [f"{path}/{name}" for name in sorted(set(os.listdir(base)) - names)]
    absent += gone
    for name in sorted(names):
        if not stat.S_ISDIR((status := os.lstat(name, dir_fd=whole)).st_mode):
            if not _is_shared(name, whole, base, status):
                _share(name, whole, part, status)
        elif not _is_folder(base, name):
            _share_folder(name, whole, part)
        else:
            os.mkdir(name, 0o700, dir_fd=part)
            with Opened(name, whole) as one, Opened(name, base) as other, Opened(name, part) as inside:
                if not _split(one, other, inside, f"{path}/{name}", absent):
                    os.rmdir(name, dir_fd=part)
    if not (gone or os.listdir(part)) and _same_attributes(whole, base) and path.count("/") > 1:
        return False  # The top two always stay, since a reader checks that they are folders.
    _finish_folder(whole, part)
    return True


def _join(part: int, base: int, path: str, absent: set[str]) -> None:
    times = os.fstat(part)
    for name in os.listdir(base):
        status = os.lstat(name, dir_fd=base)
        if f"{path}/{name}" in absent:
            continue
        if flatten.status_of(part, name):
            if stat.S_ISDIR(status.st_mode) and _is_folder(part, name):
                with Opened(name, part) as inside, Opened(name, base) as other:
                    _join(inside, other, f"{path}/{name}", absent)
        elif stat.S_ISDIR(status.st_mode):
            _share_folder(name, base, part)
        else:
            _share(name, base, part, status)
    os.utime(part, ns=(times.st_atime_ns, times.st_mtime_ns))


def main() -> None:
    """`split BASE PART LIST WHOLE`, or `join BASE PART LIST STAMPS`, where STAMPS is a name to leave behind."""
    verb, base_path, part_path, list_path, last = sys.argv[1:]
    os.umask(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.setrecursionlimit(4 * flatten.MAX_DEPTH)
    try:
        with Opened(base_path, None) as base, Opened(part_path, None) as part:
            if verb == "join":
                _join(part, base, "", flatten.read_stamps(list_path) | {f"/{last}"})
                return
            absent: list[str] = []
            with Opened(last, None) as whole:
                _split(whole, base, part, "", absent)
            flatten.write_stamps(list_path, absent)
    except (OSError, RecursionError) as error:
        raise SystemExit(str(error)) from None
