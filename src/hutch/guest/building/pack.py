"""Turning the overlay layer /layer, which lies on /image, into an OCI layer on stdout.

What only the Computer needed is first removed from /layer itself, so the folder and the archive say the same.
"""

from __future__ import annotations

import json
import os
import stat
import subprocess
import sys
import tarfile

from hutch.guest import scan
from hutch.guest.images import prepare_image
from hutch.guest.snapshots import flatten, stand_ins
from hutch.guest.state import KEPT_RUN, REBUILDING_PATH, STAGING_PATHS
from hutch.guest.users import faked_owners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LAYER, IMAGE = "/layer", "/image"
_WHITEOUT = ".wh."
_NOT_OF_THE_IMAGE = (
    "/proc", "/sys", "/dev", "/.hutch", "/tmp/hutch-output", "/run/hutch", REBUILDING_PATH, *STAGING_PATHS,
    *prepare_image.FILES,
)  # fmt: skip
_PIECE_BYTES = 1 << 20


def _in_layer(path: str) -> str | None:
    """Where the layer has this path, if it does and no link leads there."""
    place = LAYER + path
    return (
        place if os.path.lexists(place) and os.path.realpath(os.path.dirname(place)) == os.path.dirname(place) else None
    )


def _remove(path: str) -> None:
    if not (place := _in_layer(path)):
        return
    if not stat.S_ISDIR(os.lstat(place).st_mode):
        os.unlink(place)
    elif os.listdir(place):
        subprocess.run(["rm", "-rf", "--", place], check=True)
    else:
        os.rmdir(place)


def _remove_made_folders(path: str) -> None:
    """This one and those above it, as far as they are empty and new."""
    while path != "/" and (place := _in_layer(path)) and not os.path.lexists(IMAGE + path):
        if not stat.S_ISDIR(os.lstat(place).st_mode) or os.listdir(place):
            return
        os.rmdir(place)
        path = os.path.dirname(path)


def _real(path: str) -> str:
    return prepare_image.resolve(IMAGE, path).removeprefix(IMAGE) or "/"


def _tidy(asked: dict[str, Any]) -> None:
    for path in _NOT_OF_THE_IMAGE:
        _remove(path)
    if asked["mount_points"]:
        _remove("/tmp")
        _remove("/run")
        if kept := _in_layer(KEPT_RUN):
            os.rename(kept, f"{LAYER}/run")
    for path in asked["lent_files"]:
        folder = _real(os.path.dirname(path))
        _remove(os.path.join(folder, os.path.basename(path)))
        _remove_made_folders(folder)
    for path in (*sorted(map(_real, asked["lent_folders"]), reverse=True), "/tmp", "/run"):
        _remove_made_folders(path)


class _Archive:
    def __init__(self, has_stand_ins: bool, fakes_owners: bool) -> None:
        self._has_stand_ins, self._fakes_owners = has_stand_ins, fakes_owners
        self._first_names: dict[int, str] = {}
        self._out = open(sys.stdout.fileno(), "wb", _PIECE_BYTES)  # noqa: SIM115

    def write(self) -> None:
        for entry in scan.walk(LAYER):
            if not entry.depth or self._add(entry):
                entry.enter(entry.names())
        self._out.write(bytes(2 * tarfile.BLOCKSIZE))
        self._out.flush()

    def _header(self, member: tarfile.TarInfo) -> None:
        self._out.write(member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))

    def _add(self, entry: scan.Entry) -> bool:
        """Whether it is a folder."""
        status, member = entry.status(), tarfile.TarInfo(entry.path[1:])
        if entry.name.startswith(_WHITEOUT):
            raise SystemExit(f"{entry.path[:200]} cannot be in an image, where a name with {_WHITEOUT} is a deletion")
        is_stand_in = self._has_stand_ins and stand_ins.is_one(status.st_mode)
        if flatten.is_deletion(status) or (is_stand_in and not stat.S_ISDIR(status.st_mode)):
            if stat.S_ISSOCK(status.st_mode):
                os.unlink(entry.name, dir_fd=entry.parent_fd())
            else:
                self._header(tarfile.TarInfo(member.name.removesuffix(entry.name) + _WHITEOUT + entry.name))
            return False
        member.mode = stat.S_IMODE(status.st_mode) & ~(stat.S_ISUID * is_stand_in)
        member.uid, member.gid, member.mtime = status.st_uid, status.st_gid, int(status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            _let_in(entry, os.R_OK | os.X_OK)
            member.type = tarfile.DIRTYPE
            self._describe(member, entry.fd())
            self._header(member)
            if is_stand_in or flatten.is_opaque(entry.fd()):
                self._header(tarfile.TarInfo(f"{member.name}/{_WHITEOUT}{_WHITEOUT}.opq"))
            return True
        if stat.S_ISREG(status.st_mode):
            self._add_file(entry, status, member)
            return False
        member.type = tarfile.FIFOTYPE
        if stat.S_ISLNK(status.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(entry.name, dir_fd=entry.parent_fd())
        self._header(member)
        return False

    def _add_file(self, entry: scan.Entry, status: os.stat_result, member: tarfile.TarInfo) -> None:
        _let_in(entry, os.R_OK)
        with open(os.open(entry.name, scan.FILE_FLAGS, dir_fd=entry.parent_fd()), "rb", buffering=0) as file:
            self._describe(member, file.fileno())
            if (
                status.st_nlink > 1
                and (first := self._first_names.setdefault(status.st_ino, member.name)) != member.name
            ):
                member.type, member.linkname = tarfile.LNKTYPE, first
                return self._header(member)
            if entry.path == "/etc/gitconfig":  # An import adds that again.
                identity = prepare_image.GIT_IDENTITY.encode()
                file.seek(len(identity) * (file.read(len(identity)) == identity))
            member.size = status.st_size - file.tell()
            self._header(member)
            while piece := file.read(_PIECE_BYTES):
                self._out.write(piece)
        self._out.write(bytes(-member.size % tarfile.BLOCKSIZE))
        return None

    def _describe(self, member: tarfile.TarInfo, fd: int) -> None:
        if self._fakes_owners:
            member.uid, member.gid = faked_owners.of(fd)
        kept = attributes(fd).items()
        member.pax_headers = {f"SCHILY.xattr.{name}": os.fsdecode(value) for name, value in kept}


def attributes(place: int | str) -> dict[str, bytes]:
    """The extended attributes that an image keeps."""
    left_out = ("user.overlay.", faked_owners.ATTRIBUTE)
    names = [name for name in flatten.attribute_names(place) if name.startswith(flatten.KEPT_ATTRIBUTES)]
    return {name: os.getxattr(place, name) for name in names if not name.startswith(left_out)}


def _let_in(entry: scan.Entry, access: int) -> None:
    """Where root has no capabilities, modes bind it. An import opens them too."""
    if not os.access(entry.name, access, dir_fd=entry.parent_fd()):
        mode = stat.S_IMODE(entry.status().st_mode) | (access | os.W_OK) << 6
        os.chmod(entry.name, mode, dir_fd=entry.parent_fd())


def main() -> None:
    asked = json.loads(sys.argv[1])
    try:
        _tidy(asked)
        _Archive(asked["stand_ins"], asked["fakes_owners"]).write()
    except OSError as error:
        raise SystemExit(str(error)) from None
