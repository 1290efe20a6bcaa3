"""The table of toolsets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hutch.contract import ORDINARY_BUDGET, Budget
from hutch.tools import _anthropic, _basic, _code, _commands, _files, _openai, _processes, _search, _steps
from hutch.tools._tool import Tool

_FOR_ANY_MODEL = {
    ", or upload it anew": "",
    "Write it in parts, or upload it.": "Write its start, and append the rest with a command.",
    "Ask for less, or start long work as a process.": "Ask for less.",
    "Correct the request and send it again.": "Correct the arguments and call again.",
}
"""The host's advice is for programs, which have operations that a model lacks."""


@dataclass(frozen=True)
class Toolset:
    tools: Callable[[Budget], list[Tool]]
    budget: Budget = field(default_factory=lambda: Budget(600_000))
    strict: bool = True
    notices_sleep: bool = True
    """And that somebody else has undone steps."""
    with_steps: Sequence[Tool] = ()
    """Further tools, for a Computer that records steps."""
    wording: Mapping[str, str] = field(default_factory=lambda: _FOR_ANY_MODEL)
    """What to say in an error in place of the host's words."""
    in_messages: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """The definitions of the tools that Anthropic's API knows by itself."""
    in_responses: Mapping[str, dict[str, Any]] = field(default_factory=dict)

    def reword(self, message: str) -> str:
        for old, new in self.wording.items():
            message = message.replace(old, new)
        return message


_CODING = [
    _commands.bash, _commands.exec_fresh, _code.run_code,
    _files.read, _files.write, _files.edit, _files.patch, _files.list_folder, _search.glob, _search.grep, _files.mkdir,
    _processes.start, _processes.write, _processes.logs, _processes.wait, _processes.kill, _processes.list_all,
    _processes.preview,
]  # fmt: skip

_TOOLSETS = {
    "basic": Toolset(_basic.tools, ORDINARY_BUDGET, strict=False, notices_sleep=False, wording={}),
    "coding": Toolset(lambda _: _CODING, with_steps=(_steps.show, _steps.revert, _steps.rewind)),
    "anthropic": Toolset(
        lambda _: [_anthropic.bash, _anthropic.editor],
        ORDINARY_BUDGET,  # Its bash has no argument for a timeout, so every command gets all of this.
        wording={**_FOR_ANY_MODEL, "oldText": "old_str", "newText": "new_str"},
        in_messages=_anthropic.BUILT_IN,
    ),
    "openai": Toolset(
        lambda _: [_openai.shell, _openai.apply_patch],
        wording={**_FOR_ANY_MODEL, "timeoutMs": "timeout_ms"},
        in_responses=_openai.BUILT_IN,
    ),
}


def find(name: str) -> Toolset:
    if name not in _TOOLSETS:
        raise ValueError(f"There is no toolset {name!r}. There are: {', '.join(_TOOLSETS)}.")
    return _TOOLSETS[name]
