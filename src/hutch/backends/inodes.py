"""The floor of free inodes, and a reserve of them for when a Computer has taken all the rest.

A guest needs a few to start, and only a guest can remove the files that took them.
"""

import contextlib
import os
from pathlib import Path

FLOOR = 16_384
"""Or an eighth of the disk's, if that is less."""
_RESERVED = 128
_BLOCK = 4096
_FOR_A_START = 32
"""A guest's socket and log, a new Computer's folders, and an overlay's work folders."""


def measure(path: Path) -> tuple[int, int]:
    """The free inodes, and the floor. Both are 0 on a file system that makes inodes as it needs them."""
    disk = os.statvfs(path)
    return disk.f_favail, min(FLOOR, disk.f_files // 8)


class Reserve:
    """Small files in a folder, each of which holds an inode, and the block that a new folder would take."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def fill(self) -> None:
        free, floor = measure(self._folder.parent)
        if floor and free > floor + _RESERVED:
            with contextlib.suppress(OSError):
                self._folder.mkdir(exist_ok=True)
                for name in {str(number) for number in range(_RESERVED)}.difference(os.listdir(self._folder)):
                    (self._folder / name).write_bytes(bytes(_BLOCK))

    def draw(self) -> None:
        """Free as many as a start lacks."""
        free, floor = measure(self._folder.parent)
        disk = os.statvfs(self._folder.parent)
        if floor and (free := min(free, disk.f_bavail * disk.f_frsize // _BLOCK)) < _FOR_A_START:
            with contextlib.suppress(FileNotFoundError):
                for name in os.listdir(self._folder)[: _FOR_A_START - free]:
                    (self._folder / name).unlink(missing_ok=True)
