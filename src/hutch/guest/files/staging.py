"""Content on its way to a file. It has no name until it is whole and on disk, so a kill leaves nothing behind."""

from __future__ import annotations

import errno
import os
import stat

from hutch.guest.state import STAGING_PATHS
from hutch.guest.users import acting, faked_owners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_WRITE_BEHIND_BYTES = 8 * 1024 * 1024
_HELD_BYTES = 256 * 1024
"""A larger file is not held, since whoever replaces it may count on its space at once."""


def fill(fd: int, parts: Iterable[bytes | memoryview]) -> int:
    size = flushed = 0
    for part in parts:
        view = memoryview(part)
        size += len(view)
        while view:
            view = view[os.write(fd, view) :]
        del part, view  # The next may be long in coming.
        if size - flushed >= _WRITE_BEHIND_BYTES:  # The disk works while more arrives, and the last sync is short.
            os.posix_fadvise(fd, flushed, size - flushed, os.POSIX_FADV_DONTNEED)
            flushed = size
    return size


class Staged:
    """Content beside `token`, with the owner and mode of the file at `path`. Name it within the `with` block."""

    def __init__(self, path: str, token: str, parts: Iterable[bytes | memoryview], mode: int | None) -> None:
        self._path, self._token = path, token
        try:
            before: os.stat_result | None = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            before = None
        self._replaces_small = before is not None and before.st_size <= _HELD_BYTES
        if before and stat.S_ISREG(before.st_mode) and not acting.may_write(path):
            raise OSError(errno.EROFS if os.statvfs(path).f_flag & os.ST_RDONLY else errno.EACCES, "")
        try:
            self._fd, self._named = os.open(os.path.dirname(token), os.O_WRONLY | os.O_TMPFILE, 0o600), False
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            self._fd, self._named = os.open(token, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), True
        try:
            fill(self._fd, parts)
            if before and stat.S_ISREG(before.st_mode):
                mode = stat.S_IMODE(before.st_mode) if mode is None else mode
                try:
                    os.fchown(self._fd, before.st_uid, before.st_gid)
                except OSError:
                    pass  # Only a guest that is truly root can give a file away.
                if (owner := faked_owners.of(path)) != faked_owners.ROOT:
                    faked_owners.assign(self._fd, owner)
            else:
                acting.claim(self._fd)
            os.fchmod(self._fd, 0o644 if mode is None else mode)
            os.fsync(self._fd)
        except BaseException:
            os.close(self._fd)
            raise

    def __enter__(self) -> Staged:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def hold_replaced(self) -> int | None:
        """A descriptor of the file at `path`, if that is small. Its closing then frees the file, and not the rename.

        None where there are no nameless files, as on NFS, which would give the held one a name.
        """
        try:
            return os.open(self._path, os.O_PATH | os.O_NOFOLLOW) if self._replaces_small and not self._named else None
        except OSError:
            return None

    def name(self) -> str:
        return self._token if self._named else self._link(self._token)

    def name_at_staging_path(self) -> str:
        """For a holder of the renaming lock. On another mount, or in a closed folder, the name is the token."""
        if not self._named:
            try:
                same_mount = (path for path in STAGING_PATHS if self._token.startswith(path.rpartition(".")[0]))
                return self._link(next(same_mount))
            except OSError:
                pass
        return self.name()

    def _link(self, name: str) -> str:
        # Python calls linkat, which can follow this link, only if it is given a descriptor.
        os.link(f"/proc/self/fd/{self._fd}", name, src_dir_fd=self._fd)
        return name
