"""The syntax of globs, and matching them. A guest and an upload leave out files by the same ones."""

from __future__ import annotations

import fnmatch
import re

_MAX_ALTERNATIVES = 256
TOKENS = re.compile(r"\\.|\[[!^]?+\]?+[^\]/]*+\]|.", re.DOTALL)


class Malformed(Exception):
    pass


def _bad(pattern: str, why: str) -> Malformed:
    return Malformed(f"The glob {pattern!r} {why}.")


def alternatives(pattern: str) -> list[str]:
    """The pattern with its braces multiplied out, in the dialect of `fnmatch`."""
    current = [""]
    groups: list[tuple[list[str], list[str]]] = []  # For each open brace: what came before it, and its choices so far.
    for token in TOKENS.findall(pattern):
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

    def __init__(self, pattern: str, anywhere: bool = False) -> None:
        """With `anywhere`, a pattern that has no slash before its end matches at any depth."""
        self.parts: list[re.Pattern[str] | str] = []
        """A name's pattern, `**`, or what a match is: `file` or `folder`."""
        starts = []
        for alternative in alternatives(pattern):
            names = [name for name in alternative.split("/") if name not in ("", ".")]
            if alternative.startswith("/") or ".." in names:
                raise _bad(pattern, "leaves the folder. Make it relative to `path`, with no `..`")
            starts.append(len(self.parts))
            if anywhere and "/" not in alternative.rstrip("/"):
                self.parts.append("**")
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

    def names(self, states: set[int], is_folder: bool) -> bool:
        """As a rule for leaving things out, in which a pattern with no last slash stands for folders too."""
        return self.accepts(states, "file") or (is_folder and self.accepts(states, "folder"))

    def goes_on(self, states: set[int]) -> bool:
        return any(self.parts[state] not in ("file", "folder") for state in states)
