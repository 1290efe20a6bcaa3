"""Finding files by a glob, in path order and only as far as the reply needs."""

from __future__ import annotations

import fnmatch
import os
import re
import time

from hutch.guest import scan
from hutch.guest.calls import Refused
from hutch.guest.files.paths import SHORTAGES, check_folder, on_path, shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from hutch.channel import headers
    from hutch.guest.calls import Call, Reply

NOT_SEARCHED = ("proc", "sys", "dev", ".hutch")
"""A search of `/` leaves these out: they are not the Computer's files."""

_MAX_ALTERNATIVES = 256
_TOKENS = re.compile(r"\\.|\[[!^]?+\]?+[^\]/]*+\]|.", re.DOTALL)


def _bad(pattern: str, why: str) -> Refused:
    return Refused("invalid_request", f"The glob {pattern!r} {why}.")


def alternatives(pattern: str) -> list[str]:
    """The pattern with its braces multiplied out, in the dialect of `fnmatch`."""
    current = [""]
    groups: list[tuple[list[str], list[str]]] = []  # For each open brace: what came before it, and its choices so far.
    for token in _TOKENS.findall(pattern):
        if token in ("[", "\\"):
            raise _bad(pattern, f"has an unfinished {token}. For the character itself, put a backslash before it")
        if token == "{":
            groups.append((current, []))
            current = [""]
        elif token == "," and groups:
            groups[-1][1].extend(current)
            current = [""]
        elif token == "}" and groups:
            before, choices = groups.pop()
            if len(before) * len(choices + current) > _MAX_ALTERNATIVES:
                raise _bad(pattern, f"has more than {_MAX_ALTERNATIVES} alternatives. Use fewer braces")
            current = [start + choice for start in before for choice in choices + current]
        elif token.startswith("\\"):
            current = [start + (f"[{token[1]}]" if token[1] in "*?[" else token[1]) for start in current]
        else:
            current = [start + ("[!" + token[2:] if token.startswith("[^") else token) for start in current]
    if groups:
        raise _bad(pattern, "has a { that is not closed. For the character itself, put a backslash before it")
    return current


class Glob:
    """A pattern as a machine that takes a path one name at a time. Its states index `parts`, so it never backtracks."""

    def __init__(self, pattern: str) -> None:
        self.parts: list[re.Pattern[str] | str] = []
        """A name's pattern, `**`, or what a match is: `file` or `folder`."""
        starts = []
        for alternative in alternatives(pattern):
            names = [name for name in alternative.split("/") if name not in ("", ".")]
            if alternative.startswith("/") or ".." in names:
                raise _bad(pattern, "leaves the folder. Make it relative to `path`, with no `..`")
            starts.append(len(self.parts))
            for name in [*names, "*"] if names[-1:] == ["**"] else names:
                if name.startswith("**"):  # So `**.py` crosses folders too.
                    self.parts.append("**")
                if name != "**":
                    self.parts.append(re.compile(fnmatch.translate(name)))
            self.parts.append("folder" if alternative.endswith("/") else "file")
        self.start = self._closed(starts)

    def _closed(self, states: list[int]) -> set[int]:
        """With the states that follow if a `**` stands for no folder at all."""
        closed = set()
        while states:
            if (state := states.pop()) not in closed:
                closed.add(state)
                if self.parts[state] == "**":
                    states.append(state + 1)
        return closed

    def after(self, states: set[int], name: str) -> set[int]:
        following = []
        for state in states:
            part = self.parts[state]
            if part == "**":
                following.append(state)
            elif not isinstance(part, str) and part.match(name):
                following.append(state + 1)
        return self._closed(following)

    def accepts(self, states: set[int], kind: str) -> bool:
        return any(self.parts[state] == kind for state in states)

    def goes_on(self, states: set[int]) -> bool:
        return any(self.parts[state] not in ("file", "folder") for state in states)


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


def _matches(root: str, glob: Glob, too_deep: list[int]) -> Iterator[str | None]:
    """Yields None for each entry that does not match, so that the caller can watch the time.

    `too_deep` gets the depth of each folder that is left out for the length of its path.
    """
    folders: list[tuple[set[int], dict[str, bool]]] = []  # The states and the children at each depth.
    for entry in scan.walk(f"{root}/."):
        states, is_folder = glob.start, True
        if entry.depth:
            before, siblings = folders[entry.depth - 1]
            states, is_folder = glob.after(before, entry.name), siblings[entry.name]
            yield entry.path[1:] if glob.accepts(states, "folder" if is_folder else "file") else None
        if is_folder and glob.goes_on(states):
            if len(entry.path) > scan.MAX_PATH_BYTES:
                too_deep.append(entry.depth)
                continue
            entry.enter(inside := children(root, entry))
            folders[entry.depth :] = [(states, inside)]


@on_path
def find(call: Call[headers.Search], root: str) -> Reply:
    check_folder(root)
    os.scandir(root).close()
    deadline = time.monotonic() + call.header["seconds"]
    room = call.header["room"]
    matches: list[str] = []
    too_deep: list[int] = []
    for path in _matches(root, Glob(call.header["pattern"]), too_deep):
        if path is not None:
            matches.append(call.header["prefix"] + shown(path))
            room -= len(matches[-1].encode())
            if len(matches) > call.header["limit"] or room < 0:
                return {"matches": matches[:-1], "truncated": True}
        if call.closed or time.monotonic() > deadline:
            return {"matches": matches, "truncated": True}
    return {"matches": matches, "truncated": bool(too_deep)}
