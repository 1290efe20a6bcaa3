"""Writing an overlay layer by hand, as it would come out if these files were written through a mount of /image."""

from __future__ import annotations

import os
import shutil
import stat

from hutch.guest.building.pack import IMAGE, LAYER, attributes
from hutch.guest.images import prepare_image
from hutch.guest.users import faked_owners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO

    Owner = tuple[int, int]


class Metadata:
    def __init__(
        self, mode: int, owner: Owner, mtime_ns: int | None = None, extended: dict[str, bytes] | None = None
    ) -> None:
        self.mode, self.owner, self.mtime_ns, self.extended = mode, owner, mtime_ns, extended or {}


class NewLayer:
    """Paths are the image's, with no link before their last name: `resolve` makes them so."""

    def __init__(self, fakes_owners: bool) -> None:
        self._fakes_owners = fakes_owners
        self._folders: dict[str, Metadata] = {}
        """They get it last, since it may shut out even root."""

    def locate(self, path: str) -> str:
        """The file that shows there."""
        return LAYER + path if os.path.lexists(LAYER + path) else IMAGE + path

    def resolve(self, path: str) -> str:
        return prepare_image.follow(self.locate, path) or "/"

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(self.locate(self.resolve(path)))

    def metadata_of(self, place: str) -> Metadata:
        status = os.lstat(place)
        owner = faked_owners.of(place, follow=False) if self._fakes_owners else (status.st_uid, status.st_gid)
        extended = {} if stat.S_ISLNK(status.st_mode) else attributes(place)
        return Metadata(stat.S_IMODE(status.st_mode), owner, status.st_mtime_ns, extended)

    def make_folders(self, path: str, owner: Owner) -> None:
        """Those that are new get this owner."""
        if path == "/" or path in self._folders:
            return
        self.make_folders(os.path.dirname(path), owner)
        exists = os.path.lexists(found := self.locate(path))
        if exists and not os.path.isdir(found):
            raise SystemExit(f"{path} is a file in the image, so it cannot be a folder")
        self._folders[path] = self.metadata_of(found) if exists else Metadata(0o755, owner)
        os.mkdir(LAYER + path, 0o700)

    def add_folder(self, path: str, metadata: Metadata) -> str:
        """Returns where it really is: a link to a folder, such as /bin, stays one."""
        real = self.resolve(path)
        self.make_folders(real, metadata.owner)
        if real == path != "/":
            self._folders[path] = metadata
        return real

    def _clear(self, path: str) -> str:
        if os.path.isdir(found := self.locate(path)) and not os.path.islink(found):
            raise SystemExit(f"{path} is a folder in the image, so it cannot be a file")
        if found == LAYER + path:
            os.unlink(found)
        return LAYER + path

    def add_file(self, path: str, content: IO[bytes], metadata: Metadata) -> None:
        with open(place := self._clear(path), "xb", buffering=0) as file:
            shutil.copyfileobj(content, file, 1 << 20)
        self._apply(place, metadata)

    def add_symlink(self, path: str, target: str, metadata: Metadata) -> None:
        os.symlink(target, place := self._clear(path))
        if not self._fakes_owners:
            os.chown(place, *metadata.owner, follow_symlinks=False)

    def add_hard_link(self, path: str, first: str) -> None:
        if path != first:
            os.link(LAYER + first, self._clear(path), follow_symlinks=False)

    def add_fifo(self, path: str, metadata: Metadata) -> None:
        os.mkfifo(place := self._clear(path))
        self._apply(place, metadata)

    def _apply(self, place: str, metadata: Metadata) -> None:
        if metadata.owner != faked_owners.ROOT and self._fakes_owners:
            faked_owners.assign(place, metadata.owner)
        elif metadata.owner != faked_owners.ROOT:
            os.chown(place, *metadata.owner)
        for name, value in metadata.extended.items():
            os.setxattr(place, name, value)
        os.chmod(place, metadata.mode)
        if metadata.mtime_ns is not None:
            os.utime(place, ns=(metadata.mtime_ns, metadata.mtime_ns))

    def finish(self) -> None:
        for path in sorted(self._folders, reverse=True):
            self._apply(LAYER + path, self._folders[path])
