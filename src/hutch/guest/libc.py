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
_Pointer = shortcuts.shortcut(
    lambda: type("Pointer", (__import__("_ctypes")._SimpleCData,), {"_type_": "z"}),
    lambda: __import__("ctypes").c_char_p,
)


def pointer_to(data: bytes) -> bytes:
    """Its address, as a field of a C structure. It holds for as long as the caller keeps `data`."""
    return bytes(_Pointer(data))


def libc(name: str, *arguments: int | bytes | None) -> int:
    return _call(name, arguments)
