"""COPY, ADD and WORKDIR: fills the empty /layer, which lies on /image, from /source and the heredocs in /inline."""

from __future__ import annotations

import fnmatch
import json
import os
import stat
import subprocess
import sys
import tarfile

from hutch.guest.building.new_layer import Metadata, NewLayer
from hutch.guest.images import prepare_image

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hutch.guest.building.new_layer import Owner

_SOURCE, _INLINE = "/source", "/inline"
_DECOMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


def _matches(pattern: str) -> list[str]:
    """The paths of the source that a pattern names. As in Go, `*` takes in a leading dot."""
    found = [""]
    for part in filter(None, os.path.normpath(f"/{pattern}").split("/")):
        within = []
        for path in found:
            folder = prepare_image.resolve(_SOURCE, path)
            if os.path.lexists(f"{folder}/{part}"):
                within.append(f"{path}/{part}")
            elif os.path.isdir(folder):
                within += [
                    f"{path}/{name}" for name in fnmatch.filter(sorted(os.listdir(folder)), part.replace("[^", "[!"))
                ]
        found = within
    return found


class _Copying:
    def __init__(self, asked: dict[str, Any]) -> None:
        self.layer = NewLayer(asked["fakes_owners"])
        self._asked = asked
        self.owner = self._find_owner(asked["chown"]) if asked["chown"] else None
        self._first_names: dict[tuple[int, int], str] = {}

    def _account(self, file: str, name: str) -> list[str]:
        try:
            with open(self.layer.locate(self.layer.resolve(f"/etc/{file}")), errors="replace") as lines:
                return next(row for line in lines if (row := line.split(":"))[0] == name and len(row) > 3)
        except (OSError, StopIteration):
            if name == "root":
                return [name, "", "0", "0"]
            raise SystemExit(f"the image's /etc/{file} has no {name}") from None

    def _find_owner(self, text: str) -> Owner:
        user, _, group = text.partition(":")
        uid, gid = (user, user) if user.isdecimal() else self._account("passwd", user)[2:4]
        return int(uid), int(group if group.isdecimal() else self._account("group", group)[2] if group else gid)

    def _as_asked(self, metadata: Metadata) -> Metadata:
        metadata.owner = self.owner or metadata.owner
        metadata.mode = metadata.mode if self._asked["chmod"] is None else self._asked["chmod"]
        return metadata

    def make_folders(self, path: str) -> str:
        self.layer.make_folders(real := self.layer.resolve(path), self.owner or (0, 0))
        return real

    def copy(self, source: str, name: str, may_unpack: bool) -> None:
        """A folder gives what is in it."""
        target = self._asked["target"]
        if os.path.isdir(source):
            self._copy_contents(source, self.make_folders(target))
        elif not (may_unpack and self._unpack(source, target)):
            is_into = target.endswith("/") or self.layer.is_folder(target)
            folder, name = (target, name) if is_into else os.path.split(self.layer.resolve(target))
            self._copy_entry(source, os.path.join(self.make_folders(folder), name))

    def _copy_contents(self, source: str, folder: str) -> None:
        left = [(source, folder)]
        while left:
            source, folder = left.pop()
            for name in sorted(os.listdir(source)):
                if inner := self._copy_entry(f"{source}/{name}", os.path.join(folder, name)):
                    left.append((f"{source}/{name}", inner))

    def _copy_entry(self, source: str, path: str) -> str | None:
        """For a folder, returns where what is in it belongs."""
        status, metadata = os.lstat(source), self._as_asked(self.layer.metadata_of(source))
        inode = status.st_dev, status.st_ino
        if stat.S_ISDIR(status.st_mode):
            return self.layer.add_folder(path, metadata)
        if stat.S_ISLNK(status.st_mode):
            self.layer.add_symlink(path, os.readlink(source), metadata)
        elif stat.S_ISFIFO(status.st_mode):
            self.layer.add_fifo(path, metadata)
        elif status.st_nlink > 1 and (first := self._first_names.setdefault(inode, path)) != path:
            self.layer.add_hard_link(path, first)
        elif stat.S_ISREG(status.st_mode):
            with open(source, "rb", buffering=0) as content:
                self.layer.add_file(path, content, metadata)
        return None

    def _unpack(self, source: str, target: str) -> bool:
        """False if it is no tar archive."""
        with open(source, "rb") as file:
            start = file.read(8)
        program = next(([tool, "-dc"] for magic, tool in _DECOMPRESSORS.items() if start.startswith(magic)), ["cat"])
        with subprocess.Popen([*program, source], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as reader:
            try:
                archive = tarfile.open(fileobj=reader.stdout, mode="r|")  # noqa: SIM115
            except tarfile.ReadError:
                return False
            if not (member := archive.next()):
                return False
            self.make_folders(target)
            while member:
                self._add_member(archive, member, target)
                archive.members.clear()  # type: ignore[attr-defined]
                member = archive.next()
            reader.communicate()
        if reader.returncode:
            raise tarfile.ReadError(f"{os.path.basename(source)} is damaged")
        return True

    def _add_member(self, archive: tarfile.TarFile, member: tarfile.TarInfo, target: str) -> None:
        def place(name: str) -> str:
            folder, last = os.path.split(os.path.normpath(f"/{name.lstrip('/')}"))
            return os.path.join(self.make_folders(target + folder), last)

        path = place(member.name)
        metadata = self._as_asked(Metadata(member.mode, (member.uid, member.gid), int(member.mtime) * 10**9))
        if path.endswith("/"):  # The archive's own top.
            return
        if member.isdir():
            self.layer.add_folder(path, metadata)
        elif member.issym():
            self.layer.add_symlink(path, member.linkname, metadata)
        elif member.islnk():
            self.layer.add_hard_link(path, place(member.linkname))
        elif member.isfifo():
            self.layer.add_fifo(path, metadata)
        elif content := archive.extractfile(member):
            self.layer.add_file(path, content, metadata)


def _carry_out(asked: dict[str, Any]) -> None:
    copying = _Copying(asked)
    for pattern in asked["sources"]:
        found = [(prepare_image.resolve(_SOURCE, path), os.path.basename(path)) for path in _matches(pattern)]
        found = [(source, name) for source, name in found if os.path.exists(source)]
        if not found and set(pattern).isdisjoint("*?["):
            raise SystemExit(f"{pattern} is not in {asked['source_name']}")
        for source, name in found:
            copying.copy(source, name, asked["unpacks"])
    for number, name in enumerate(asked["inline"]):
        copying.copy(f"{_INLINE}/{number}", name, may_unpack=False)
    if asked["target"].endswith("/"):
        copying.make_folders(asked["target"])
    copying.layer.finish()


def main() -> None:
    try:
        _carry_out(json.loads(sys.argv[1]))
    except (OSError, ValueError, tarfile.TarError) as error:
        raise SystemExit(str(error)) from None
