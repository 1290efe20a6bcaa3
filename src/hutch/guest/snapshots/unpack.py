"""Unpacking an exported snapshot whose paths are too long for tar. A program of its own, run in a sandbox.

It reads a plain archive from stdin, and keeps what tar is asked to: owners, modes, times, holes and attributes.
"""

from __future__ import annotations

import os
import stat
import sys
import tarfile

from hutch.channel import tar
from hutch.guest import scan
from hutch.guest.snapshots.flatten import KEPT_ATTRIBUTES

_ATTRIBUTE = "SCHILY.xattr."
_PIECE_BYTES = 1024 * 1024


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
    content = archive.extractfile(member)
    assert content is not None
    extents: list[tuple[int, int]] = member.sparse or [(0, member.size)]  # type: ignore[assignment]
    with open(path, "xb") as file:
        for offset, size in extents:
            file.seek(offset)
            for start in range(offset, offset + size, _PIECE_BYTES):
                content.raw.seek(start)  # type: ignore[attr-defined]
                file.write(content.raw.read(min(_PIECE_BYTES, offset + size - start)))  # type: ignore[attr-defined]
        file.truncate(member.size)


def _make(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
    if member.isdir():
        os.mkdir(path, 0o700)
    elif member.issym():
        os.symlink(member.linkname, path)
    elif member.isfifo():
        os.mkfifo(path)
    elif member.ischr():
        os.mknod(path, stat.S_IFCHR, os.makedev(member.devmajor, member.devminor))
    elif member.isreg():
        _write(archive, member, path)
    else:
        raise tar.Malformed("holds a device")


def _set_attributes(member: tarfile.TarInfo, path: str) -> None:
    os.chown(path, member.uid, member.gid, follow_symlinks=False)
    for key, value in member.pax_headers.items():
        if key.startswith(_ATTRIBUTE) and (name := key.removeprefix(_ATTRIBUTE)).startswith(KEPT_ATTRIBUTES):
            name = name.replace("%3D", "=").replace("%25", "%")
            os.setxattr(path, name, os.fsencode(value), follow_symlinks=False)
    if not member.issym():
        os.chmod(path, member.mode)
    seconds, _, fraction = member.pax_headers.get("mtime", str(int(member.mtime))).partition(".")
    time = int(seconds + fraction.ljust(9, "0")[:9])
    os.utime(path, ns=(time, time), follow_symlinks=False)


def _unpack(archive: tarfile.TarFile, into: str, excluded: str) -> None:
    folders: dict[str, tarfile.TarInfo] = {}
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        name = "/".join(tar.split_name(member.name))
        if name == excluded or name.startswith(f"{excluded}/"):
            continue
        if "/" in name and os.path.dirname(name) not in folders:  # So nothing is written through a symlink.
            raise tar.Malformed(f"names {name[:200]!r}, which is not in one of its folders")
        with scan.ShortPath(f"{into}/{name}") as path:
            if member.islnk():
                if os.path.dirname(first := "/".join(tar.split_name(member.linkname))) not in folders:
                    raise tar.Malformed(f"links to {first[:200]!r}, which is not in one of its folders")
                with scan.ShortPath(f"{into}/{first}") as source:
                    os.link(source, path, follow_symlinks=False)
                continue
            _make(archive, member, path)
            if member.isdir():
                folders[name] = member
            else:
                _set_attributes(member, path)
    for name, member in reversed(folders.items()):
        with scan.ShortPath(f"{into}/{name}") as path:
            _set_attributes(member, path)


def main() -> None:
    into, excluded = sys.argv[1:]
    try:
        with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as archive:
            _unpack(archive, into, excluded)
        while sys.stdin.buffer.read(_PIECE_BYTES):  # What decompresses it checks its sum only at the end.
            pass
    except (OSError, ValueError, tarfile.TarError, tar.Malformed) as error:
        raise SystemExit(str(getattr(error, "strerror", None) or error)) from None
