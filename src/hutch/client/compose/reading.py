"""One compose file, or a dict in its place, as plain values with its variables filled in.

Every scalar but null stays text, as it was written, and the key that has it decides what it means. So `22:22` is no
number in base 60, `no` is not false, and `1.10` keeps its zero. Only the values of `x-` keys get YAML's types.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from hutch.client.compose.variables import Variables, read_text

MAX_VALUES = 200_000
MAX_DEPTH = 50
_MAX_TEXT = 8 << 20
_YAML = "tag:yaml.org,2002:"


class Override(NamedTuple):
    """It replaces what earlier files said, and is not merged with it. `!reset` is one whose value is None."""

    value: Any


def _text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return str(os.fspath(value))
    if not isinstance(value, str | int | float):
        raise ValueError(f"a {type(value).__name__} cannot be in a compose file")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _is_extension(path: tuple[str, ...]) -> bool:
    return any(key.startswith("x-") for key in (path[2:3] if path[:1] == ("services",) else path[:1]))


class Reader:
    """One reads all of a project's files, so that its limits hold for their aliases and includes together."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def count(self, depth: int, characters: int = 0) -> None:
        self._values, self._characters = self._values + 1, self._characters + characters
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep, or refers to itself")
        if self._values > MAX_VALUES or self._characters > _MAX_TEXT:
            raise ValueError(
                f"with its aliases and includes, it has over {MAX_VALUES} values or {_MAX_TEXT} characters"
            )

    def read(self, source: Path | Mapping[str, Any], variables: Variables, only: str | None = None) -> dict[str, Any]:
        """With `only`, the other top-level keys are passed over."""
        label = str(source) if isinstance(source, Path) else "The compose dict"
        text = read_text(source) if isinstance(source, Path) else None
        try:
            top = source if text is None else self._parse(text)
            if only:
                pairs = self._pairs(top, 0) if isinstance(top, yaml.MappingNode) else top
                top = {only: pairs.get(only)} if isinstance(pairs, Mapping) else None
            found = self._plain(top, variables, ())
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise ValueError(f"{label}{line}: {' '.join(filter(None, (error.context, error.problem)))}") from None
        except (ValueError, yaml.YAMLError) as error:
            raise ValueError(f"{label}: {error}") from None
        if not isinstance(found, dict | None):
            raise ValueError(f"{label} must be a mapping, with `services`")
        return found or {}

    def _parse(self, text: str) -> yaml.Node | None:
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        depth = 0
        for event in yaml.parse(text, loader):  # Composing recurses, in C, so the depth is checked first.
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            self.count(depth)
        node: yaml.Node | None = yaml.compose(text, loader)
        return node

    def _pairs(self, node: yaml.Node, depth: int) -> dict[str, yaml.Node]:
        """With `<<` merged in: a mapping's own keys win, and then the earlier of those that it names."""
        if not isinstance(node, yaml.MappingNode):
            raise yaml.MarkedYAMLError(problem="`<<` takes mappings", problem_mark=node.start_mark)
        own: dict[str, yaml.Node] = {}
        merged: dict[str, yaml.Node] = {}
        self.count(depth)
        for key, value in node.value:
            self.count(depth)
            if key.tag == f"{_YAML}merge":
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    for name, inherited in self._pairs(other, depth + 1).items():
                        merged.setdefault(name, inherited)
            elif not isinstance(key.value, str) or key.value in own:
                problem = f"`{key.value}` is given twice" if isinstance(key.value, str) else "a key must be text"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            else:
                own[key.value] = value
        return merged | own

    def _plain(self, value: object, variables: Variables, path: tuple[str, ...]) -> Any:
        self.count(len(path))
        tag = value.tag if isinstance(value, yaml.Node) else _YAML
        if tag == "!reset":
            return Override(None)
        if tag != "!override" and not tag.startswith(_YAML):
            raise ValueError(f"`{'.'.join(path)}` has the unknown tag {tag}")
        if isinstance(value, yaml.ScalarNode):
            value = _scalar(value, path)
        elif isinstance(value, yaml.Node):
            value = self._pairs(value, len(path)) if isinstance(value, yaml.MappingNode) else value.value
        if isinstance(value, Mapping):
            value = {_text(key): self._plain(item, variables, (*path, _text(key))) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            value = [self._plain(item, variables, (*path, str(at))) for at, item in enumerate(value)]
        elif isinstance(value, str) or not (value is None or _is_extension(path)):
            try:
                value = variables.expand(_text(value))
            except ValueError as error:
                raise ValueError(f"`{'.'.join(path)}`: {error}") from None
            self.count(len(path), len(value))
        return Override(value) if tag == "!override" else value


def _scalar(node: yaml.ScalarNode, path: tuple[str, ...]) -> object:
    if node.tag == f"{_YAML}null":
        return None
    if _is_extension(path) and node.tag != f"{_YAML}str":
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(node.value.lower())
    return node.value
