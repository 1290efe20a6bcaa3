"""Finding files by a glob, in path order and only as far as the reply needs."""

from __future__ import annotations

import os
import time

from hutch.guest import scan
from hutch.guest.files.ignoring import Filter
from hutch.guest.files.paths import SHORTAGES, check_folder, on_path, shown
from hutch.guest.files.patterns import Glob

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply

NOT_SEARCHED = ("proc", "sys", "dev", ".hutch")
"""A search of `/` leaves these out: they are not the Computer's files."""


def children(root: str, folder: scan.Entry) -> dict[str, bool]:
    """Whether each name is a folder, in the order of whole paths. An unreadable folder has none."""
    try:
        with os.scandir(folder.fd()) as entries:
            names = sorted(entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in entries)
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        return {}
    skipped = {".git/"}
    if not folder.path and os.path.realpath(root) == "/":
        skipped |= {f"{name}/" for name in NOT_SEARCHED}
    return {name.removesuffix("/"): name.endswith("/") for name in names if name not in skipped}


def matching(root: str, glob: Glob, asked: headers.Search, too_deep: list[int]) -> Iterator[str | None]:
    """Yields None for each entry that does not match, so that the caller can watch the time.

    `too_deep` gets the depth of each folder that is left out for the length of its path.
    """
    folders: list[tuple[set[int], dict[str, bool], Filter]] = []  # What holds at each depth.
    kept = Filter.above(root, asked.get("gitignore", False), asked.get("exclude", []))
    for entry in scan.walk(f"{root}/."):
        states, is_folder = glob.start, True
        if entry.depth:
            before, siblings, kept = folders[entry.depth - 1]
            if kept.leaves_out(entry.name, siblings[entry.name]):
                yield None
                continue
            states, is_folder = glob.after(before, entry.name), siblings[entry.name]
            yield entry.path[1:] if glob.accepts(states, "folder" if is_folder else "file") else None
        if is_folder and glob.goes_on(states):
            if len(entry.path) > scan.MAX_PATH_BYTES:
                too_deep.append(entry.depth)
                continue
            entry.enter(inside := children(root, entry))
            folders[entry.depth :] = [(states, inside, kept.inside(entry) if inside else kept)]


@on_path
def find(call: Call[headers.Search], root: str) -> Reply:
    check_folder(root)
    os.scandir(root).close()
    deadline = time.monotonic() + call.header["seconds"]
    room = call.header["room"]
    matches: list[str] = []
    too_deep: list[int] = []
    for path in matching(root, Glob(call.header["pattern"]), call.header, too_deep):
        if path is not None:
            matches.append(call.header["prefix"] + shown(path))
            room -= len(matches[-1].encode())
            if len(matches) > call.header["limit"] or room < 0:
                return {"matches": matches[:-1], "truncated": True}
        if call.closed or time.monotonic() > deadline:
            return {"matches": matches, "truncated": True}
    return {"matches": matches, "truncated": bool(too_deep)}
