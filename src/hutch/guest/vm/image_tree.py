"""An image's layers, laid over each other in a folder.

The process may have a single user id, so the files cannot take their owners. What they cannot hold is kept beside them.
"""

from __future__ import annotations

import os
import stat
import tarfile

from hutch.guest import scan
from hutch.guest.images import prepare_image

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import IO

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_XATTR = "SCHILY.xattr."
_LINUX_XATTRS = ("user.", "trusted.", "security.", "system.posix_acl_access", "system.posix_acl_default")
_BUILDERS_XATTRS = ("security.selinux", "trusted.overlay.")
_SPECIAL = {tarfile.CHRTYPE: stat.S_IFCHR, tarfile.BLKTYPE: stat.S_IFBLK, tarfile.FIFOTYPE: stat.S_IFIFO}
_PIECE = 1 << 16
_ZEROS = bytes(_PIECE)


class Inode:
    """What a layer says of a file, besides its content."""

    __slots__ = ("device", "gid", "mode", "mtime", "uid", "xattrs")

    def __init__(self, member: tarfile.TarInfo, kind: int) -> None:
        self.mode = kind | (0o777 if member.issym() else stat.S_IMODE(member.mode))
        self.uid, self.gid, self.mtime = member.uid, member.gid, member.mtime
        self.device = os.makedev(member.devmajor, member.devminor) if member.ischr() or member.isblk() else 0
        named = [(key[len(_XATTR) :], value) for key, value in member.pax_headers.items() if key.startswith(_XATTR)]
        self.xattrs = [
            (name, os.fsencode(value))
            for name, value in named
            if name.startswith(_LINUX_XATTRS) and not name.startswith(_BUILDERS_XATTRS)
        ]


class Tree:
    def __init__(self, root: str) -> None:
        os.mkdir(root)
        self._root = root
        self._inodes: dict[int, Inode] = {}
        self._from_this_layer: set[str] = set()
        """Real paths, with the folders above them. A whiteout hides only what earlier layers brought."""

    def add_layer(self, stream: IO[bytes]) -> None:
        self._from_this_layer = {self._root}
        with tarfile.open(fileobj=stream, mode="r|", encoding="utf-8") as layer:
            while member := layer.next():
                layer.members.clear()  # type: ignore[attr-defined]
                folder, name = os.path.split(path := self._locate(member.name))
                if not name:  # As in Docker, the root keeps its own mode and owner.
                    continue
                if name == _OPAQUE:
                    self._note(folder)
                    self._hide(folder)
                elif name.startswith(_WHITEOUT):
                    if (hidden := name.removeprefix(_WHITEOUT)) not in ("", ".", ".."):
                        self._hide(f"{folder}/{hidden}")
                else:
                    os.makedirs(folder, exist_ok=True)
                    self._note(path)
                    self._add(layer, member, path)

    def _locate(self, path: str) -> str:
        """Where a path of the image is. Links are followed within the tree, but for one in its last name."""
        folder, name = os.path.split(os.path.normpath(f"/{path.lstrip('/')}"))
        return f"{prepare_image.resolve(self._root, folder)}/{name}"

    def _note(self, path: str) -> None:
        while path not in self._from_this_layer:
            self._from_this_layer.add(path)
            path = os.path.dirname(path)

    def _hide(self, path: str) -> None:
        if path not in self._from_this_layer:
            self._remove(path)
        elif _is_folder(path):
            for name in os.listdir(path):
                self._hide(os.path.join(path, name))

    def _remove(self, top: str) -> None:
        for path in reversed([*_walk(top)]) if os.path.lexists(top) else ():
            status = os.lstat(path)
            is_folder = stat.S_ISDIR(status.st_mode)
            if is_folder or status.st_nlink == 1:  # A new file may get its number.
                self._inodes.pop(status.st_ino, None)
            (os.rmdir if is_folder else os.unlink)(path)

    def _add(self, layer: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
        if not (member.isdir() and _is_folder(path)):
            self._remove(path)
        if member.islnk():
            os.link(self._locate(member.linkname), path, follow_symlinks=False)
            return
        if member.isdir():
            kind = stat.S_IFDIR
            os.makedirs(path, exist_ok=True)
        elif member.issym():
            kind = stat.S_IFLNK
            os.symlink(member.linkname, path)
        elif member.isdev():
            kind = _SPECIAL[member.type]
            os.mkfifo(path)  # It takes no privilege, and ext4 keeps a device in the same way.
        else:
            kind = stat.S_IFREG
            _write(layer.extractfile(member), path)
        self._inodes[os.lstat(path).st_ino] = Inode(member, kind)

    def finish(self, working_dir: str) -> Iterator[tuple[str, int, Inode]]:
        """Give the files their times and what is harmless of their modes. Yields a path, its mode now, and the rest."""
        for path in prepare_image.FILES:  # Their replacements must not take on what was said of them.
            self._remove(self._locate(path))
        prepare_image.prepare(working_dir, self._root)
        for path in _walk(self._root):
            status = os.lstat(path)
            if inode := self._inodes.pop(status.st_ino, None):
                os.utime(path, (inode.mtime, inode.mtime), follow_symlinks=False)
                bits = inode.mode & 0o777 | (0o700 if stat.S_ISDIR(inode.mode) else 0o400)
                if not stat.S_ISLNK(inode.mode):
                    os.chmod(path, bits)
                yield path.removeprefix(self._root), stat.S_IFMT(status.st_mode) | bits, inode


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _walk(top: str) -> Iterator[str]:
    for entry in scan.walk(top):
        yield top + entry.path
        if stat.S_ISDIR(entry.status().st_mode):
            entry.enter(entry.names())


def _write(content: IO[bytes] | None, path: str) -> None:
    """Runs of zeros become holes: /var/log/lastlog can be far larger than any disk."""
    with open(path, "xb") as file:
        while content and (piece := content.read(_PIECE)):
            if piece == _ZEROS:
                file.seek(_PIECE, os.SEEK_CUR)
            else:
                file.write(piece)
        file.truncate()
