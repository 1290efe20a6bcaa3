"""Calling the C library, without the cost of importing `ctypes`."""

import _ctypes


def libc(name: str, *arguments: int | bytes | None) -> int:
    return int(_ctypes.call_function(_ctypes.dlsym(_ctypes.dlopen(None), name), arguments))  # type: ignore
