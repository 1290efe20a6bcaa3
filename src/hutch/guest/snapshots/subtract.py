"""Making the layer that turns /image into the whole tree in /upper. A program of its own, run in a sandbox.

It undoes `expand.py`, so that a snapshot of a copy is like any other. Its arguments are those of `flatten.py`, after
the stamps that the expansion left and whether to write stand-ins.
"""

from __future__ import annotations

import os
import sys

from hutch.guest.snapshots import flatten, stand_ins

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from hutch.guest.scan import Entry


class Subtraction(flatten.Flattening):
    _keeps_stand_ins = False  # A whole tree has none, so that would turn a file into a deletion.

    def __init__(self, top: int, known: set[str]) -> None:
        super().__init__(top, known)
        self._from_image, self._writes_stand_ins = flatten.read_stamps(sys.argv[1]), bool(sys.argv[2])

    def _written(self, folder: Entry, upper: int | None, image: int | None) -> set[str]:
        names = super()._written(folder, upper, image)
        original = set() if image is None else set(os.listdir(image))
        for name in original - names:
            self._hide(name, folder.fd())
        for name in original & names:
            status = flatten.status_of(upper, name)
            if status and flatten.stamp(f"{folder.path}/{name}", status) in self._from_image:
                names.remove(name)
        return names

    def _hide(self, name: str, into: int) -> None:
        if self._writes_stand_ins:
            stand_ins.make_deletion(name, into)
        else:
            super()._hide(name, into)

    def _fill(
        self, folder: Entry, upper: int | None, base: int | None, image: int | None, previous: int | None
    ) -> Iterator[str]:
        yield from super()._fill(folder, upper, base, image, previous)
        if self._writes_stand_ins:
            stand_ins.unmark(folder.fd())


def main() -> None:
    flatten.write_layer(Subtraction, *sys.argv[3:])
