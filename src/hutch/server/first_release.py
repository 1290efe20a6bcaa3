"""Replies as the first release's SDK can read them.

That SDK passes over a key that it does not know, except in a plan, and refuses a value of a `Literal` that it does not
know. It is told by sending no `User-Agent`, which later ones do send.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from hutch.contract.computers import ComputerInfo, ComputerList
from hutch.contract.shape import without_added
from hutch.contract.usage import Usage


def _computer(info: ComputerInfo) -> ComputerInfo:
    return msgspec.structs.replace(
        info, plan=without_added(info.plan, even_if_set=True), state="asleep" if info.state == "asleep" else "awake"
    )


def _computers(page: ComputerList) -> ComputerList:
    return msgspec.structs.replace(page, computers=[_computer(info) for info in page.computers])


def _usage(usage: Usage) -> Usage:
    if (memory := usage.limits.memory_mib).enforced_by != "watch":
        return usage
    limits = msgspec.structs.replace(usage.limits, memory_mib=msgspec.structs.replace(memory, enforced_by="rlimit"))
    return msgspec.structs.replace(usage, limits=limits)


_VIEWS: dict[type[Any], Callable[[Any], Any]] = {ComputerInfo: _computer, ComputerList: _computers, Usage: _usage}


def view(reply: Any) -> Any:
    return _VIEWS[type(reply)](reply) if type(reply) in _VIEWS else reply
