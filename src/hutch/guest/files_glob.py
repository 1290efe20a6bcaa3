"""Finding files by a glob, in path order and only as far as the reply needs."""

from __future__ import annotations

import fnmatch
import os
import re
import time
from typing import TYPE_CHECKING

from hutch.guest.calls import Refused
from hutch.guest.files_paths import check_folder, on_path, shown

if TYPE_CHECKING:
    from collections.abc import Iterator

    from hutch.guest.calls import Call, Handler, Header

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


def _children(root: str, folder: str) -> list[str]:
    """A folder's name ends with a slash, so that sorting names sorts whole paths. An unreadable folder has none."""
    try:
        with os.scandir(f"{root}/{folder}") as entries:
            return sorted(entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in entries)
    except OSError:
        return []


def _walk(root: str, glob: Glob) -> Iterator[str | None]:
    """Yields None for each entry that does not match, so that the caller can watch the time."""
    skipped = {f"{name}/" for name in NOT_SEARCHED} if os.path.realpath(root) == "/" else set()
    stack = [("", glob.start, iter(_children(root, "")))]
    while stack:
        folder, states, children = stack[-1]
        if (child := next(children, None)) is None:
            stack.pop()
        elif child != ".git/" and (path := folder + child) not in skipped:
            is_folder = child.endswith("/")
            following = glob.after(states, child.removesuffix("/"))
            yield path.removesuffix("/") if glob.accepts(following, "folder" if is_folder else "file") else None
            if is_folder and glob.goes_on(following):
                stack.append((path, following, iter(_children(root, path))))


def find(call: Call, root: str) -> Header:
    check_folder(root)
    os.scandir(root).close()
    deadline = time.monotonic() + call.header["seconds"]
    room = call.header["room"]
    matches: list[str] = []
    for path in _walk(root, Glob(call.header["pattern"])):
        if path is not None:
            matches.append(call.header["prefix"] + shown(path))
            room -= len(matches[-1].encode())
            if len(matches) > call.header["limit"] or room < 0:
                return {"matches": matches[:-1], "truncated": True}
        if call.closed or time.monotonic() > deadline:
            return {"matches": matches, "truncated": True}
    return {"matches": matches, "truncated": False}


HANDLERS: dict[str, Handler] = {"find": on_path(find)}
