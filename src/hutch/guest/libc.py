"""Calling the C library, without the cost of importing `ctypes`."""

from __future__ import annotations

from hutch.channel import shortcuts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Caller = Callable[[str, tuple[int | bytes | None, ...]], int]


def _private() -> Caller:
    c_ctypes = __import__("_ctypes")
    call, find, library = c_ctypes.call_function, c_ctypes.dlsym, c_ctypes.dlopen(None)
    return lambda name, arguments: call(find(library, name), arguments)


def _public() -> Caller:
    import ctypes

    library = ctypes.CDLL(None)
    return lambda name, arguments: library[name](*arguments)


_call: Caller = shortcuts.shortcut(_private, _public)


def libc(name: str, *arguments: int | bytes | None) -> int:
    return _call(name, arguments)
