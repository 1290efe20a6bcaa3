"""Replies as the first release's SDK can read them.

That SDK passes over a key that it does not know, except in a plan, and refuses a value of a `Literal` that it does not
know. It is told by sending no `User-Agent`, which later ones do send.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from hutch.contract.computers import ComputerInfo, ComputerList
from hutch.contract.shape import without_added


def _computer(info: ComputerInfo) -> ComputerInfo:
    return msgspec.structs.replace(
        info, plan=without_added(info.plan, even_if_set=True), state="asleep" if info.state == "asleep" else "awake"
    )


def _computers(page: ComputerList) -> ComputerList:
    return msgspec.structs.replace(page, computers=[_computer(info) for info in page.computers])


_VIEWS: dict[type[Any], Callable[[Any], Any]] = {ComputerInfo: _computer, ComputerList: _computers}


def view(reply: Any) -> Any:
    return _VIEWS[type(reply)](reply) if type(reply) in _VIEWS else reply
