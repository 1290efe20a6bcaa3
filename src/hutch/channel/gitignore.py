"""The rules of git's ignore files, and matching them one folder at a time."""

from __future__ import annotations

import re

from hutch.channel.globs import TOKENS, Glob, Malformed

MAX_FILE_BYTES = 1024 * 1024


class Rule:
    """A line of an ignore file."""

    def __init__(self, line: str) -> None:
        self.negated = line.startswith("!")
        tokens = TOKENS.findall(line.removeprefix("!"))
        while tokens[-1:] == [" "]:
            tokens.pop()
        # To git, braces are characters, and stars cross folders only as a whole name.
        text = "".join(f"\\{token}" if token in ("{", "}") else token for token in tokens)
        names = [re.sub(r"^\*+", "*", name) if name.strip("*") else name[:2] for name in text.split("/")]
        self.glob = Glob("/".join(names).removeprefix("/"))
        self.folders_only = text.endswith("/")
        last = self.glob.parts[-2] if len(self.glob.parts) > 1 and "/" not in text.rstrip("/") else ""
        self.name = None if isinstance(last, str) else last
        """Set if it goes by a name alone, at any depth."""


def rules_in(text: str) -> list[Rule]:
    rules = []
    for line in re.split("\r?\n|\r$", text.removeprefix("\ufeff")):
        try:
            rules += [Rule(line)] if line.strip("!/ ") and not line.startswith("#") else []
        except Malformed:  # To git too, a malformed pattern matches nothing.
            pass
    return rules


class Ignored:
    """The rules that hold in one folder, each with its rank. The highest that matches decides."""

    def __init__(
        self, by_name: list[tuple[int, Rule]], by_path: list[tuple[int, Rule, set[int]]], ranks: int,
        any_name: re.Pattern[str] | None = None,
    ) -> None:  # fmt: skip
        self._by_name, self._by_path, self._ranks = by_name, by_path, ranks
        # One search settles most names, however many rules there are.
        self._any_name = any_name or re.compile("|".join(rule.name.pattern for _, rule in by_name if rule.name))

    def has(self, name: str, is_folder: bool) -> bool:
        found = [
            (rank, rule)
            for rank, rule in (self._by_name if self._any_name.match(name) else ())
            if rule.name and rule.name.match(name) and (is_folder or not rule.folders_only)
        ]
        found += [
            (rank, rule)
            for rank, rule, states in self._by_path
            if rule.glob.names(rule.glob.after(states, name), is_folder)
        ]
        return bool(found) and not max(found)[1].negated

    def below(self, name: str) -> Ignored:
        moved = [(rank, rule, rule.glob.after(states, name)) for rank, rule, states in self._by_path]
        alive = [(rank, rule, states) for rank, rule, states in moved if rule.glob.goes_on(states)]
        return Ignored(self._by_name, alive, self._ranks, self._any_name)

    def with_rules(self, rules: list[Rule]) -> Ignored:
        """With those of this folder's own files."""
        if not rules:
            return self
        ranked = list(enumerate(rules, self._ranks))
        by_name = self._by_name + [(rank, rule) for rank, rule in ranked if rule.name]
        by_path = self._by_path + [(rank, rule, rule.glob.start) for rank, rule in ranked if not rule.name]
        return Ignored(by_name, by_path, self._ranks + len(rules))


NOTHING = Ignored([], [], 0)
