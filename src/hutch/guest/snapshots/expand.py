"""Copying layers into one whole tree, where no overlay can be mounted. A program of its own, run in a sandbox.

The tree looks as an overlay of /upper, /base and /image would. Any may be absent. It is written as `files`, beside
`stamps`, which tells `subtract.py` which files are still the image's. As in `flatten.py`, no link is followed.
"""

from __future__ import annotations

import os
import resource
import stat
import sys

from hutch.guest.scan import FOLDER_FLAGS, Entry, walk
from hutch.guest.snapshots import flatten, stand_ins

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    Layers = list[tuple[str, int]]
    """From the top down: each one's name, and its folder at the place that is being filled."""


_LAYERS = ("/upper", "/base", "/image")


class Expansion:
    def __init__(self, top: int, with_stand_ins: str) -> None:
        self._top, self._with_stand_ins = top, with_stand_ins
        self._layers: list[Layers] = []
        self._paths: dict[tuple[int, int], list[str]] = {}
        """Of each file's copy, by the device and inode of the original."""
        self._from_image: dict[tuple[int, int], os.stat_result] = {}

    def run(self, layers: Layers) -> None:
        self._layers = [layers]
        for folder in walk(".", self._top):
            folder.enter(self._fill(folder))

    def stamps(self) -> Iterator[str]:
        for inode, status in self._from_image.items():
            if flatten.has_exact_time(status):
                yield from (flatten.stamp(path, status) for path in self._paths[inode])

    def _open_layers(self, folder: Entry) -> Layers:
        """Those whose folder of this name shows."""
        opened = []
        for layer, above in self._layers[-1]:
            if not (status := flatten.status_of(above, folder.name)):
                continue
            if not stat.S_ISDIR(status.st_mode):
                break
            opened.append((layer, fd := os.open(folder.name, FOLDER_FLAGS, dir_fd=above)))
            if folder.depth and (flatten.is_opaque(fd) or self._is_stand_in(layer, status)):
                break
        return opened

    def _is_stand_in(self, layer: str, status: os.stat_result) -> bool:
        return layer == self._with_stand_ins and stand_ins.is_one(status.st_mode)

    def _fill(self, folder: Entry) -> Iterator[str]:
        """Yields the name of each folder that it makes, and goes on once the walk has filled that."""
        self._layers.append(layers := self._open_layers(folder))
        seen: set[str] = set()
        for layer, source in layers:
            for name in sorted(set(os.listdir(source)) - seen):
                seen.add(name)
                status = os.lstat(name, dir_fd=source)
                if stat.S_ISDIR(status.st_mode):
                    os.mkdir(name, 0o700, dir_fd=folder.fd())
                    yield name
                elif not (flatten.is_deletion(status) or self._is_stand_in(layer, status)):
                    self._add(f"{folder.path}/{name}", name, source, folder.fd(), status)
                    if layer == "/image":
                        self._from_image[status.st_dev, status.st_ino] = os.lstat(name, dir_fd=folder.fd())
        layer, source = layers[0]
        flatten.copy_attributes(source, folder.fd(), status := os.fstat(source), has_mode=False)
        if self._is_stand_in(layer, status):
            stand_ins.unmark(folder.fd())
        for _, source in self._layers.pop():
            os.close(source)

    def _add(self, path: str, name: str, source: int, into: int, status: os.stat_result) -> None:
        if paths := self._paths.setdefault((status.st_dev, status.st_ino), []):
            flatten.link_within(self._top, paths[0], name, into)
        else:
            flatten.copy(name, source, into, status)
        paths.append(path)


def main() -> None:
    into, layer_with_stand_ins = sys.argv[1:]
    os.umask(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        os.mkdir(into, 0o755)
        os.mkdir(f"{into}/files", 0o755)
        expansion = Expansion(os.open(f"{into}/files", FOLDER_FLAGS), layer_with_stand_ins)
        expansion.run([(path, os.open(path, FOLDER_FLAGS)) for path in _LAYERS if os.path.isdir(path)])
        flatten.write_stamps(f"{into}/stamps", expansion.stamps())
    except OSError as error:
        raise SystemExit(str(error)) from None
