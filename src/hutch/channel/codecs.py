"""The JSON, base64 and SHA-256 functions that a channel works with.

The defaults are the standard library's C functions, called without their Python wrappers where `shortcuts` allows. A
host hands in faster ones.
"""

from __future__ import annotations

import binascii
import sys

from hutch.channel import shortcuts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_BULK_BYTES = 32 * 1024


class _Scanning:
    strict = True
    object_hook = object_pairs_hook = array_hook = None
    parse_float = parse_constant = float
    parse_int = int


def _private_json() -> tuple[Any, Any]:
    c_json = __import__("_json")
    encode = c_json.make_encoder(None, None, c_json.encode_basestring_ascii, None, ":", ",", False, False, False)
    return c_json.make_scanner(_Scanning), lambda value: "".join(encode(value, 0))


def _public_json() -> tuple[Any, Any]:
    import json

    return json.JSONDecoder().raw_decode, json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


_scan, _encode = shortcuts.shortcut(_private_json, _public_json)
_portable_sha256 = shortcuts.module("_sha2" if sys.version_info >= (3, 12) else "_sha256", "hashlib").sha256


def loads(data: bytes) -> Any:
    text = data.decode().strip()
    try:
        value, end = _scan(text, 0)
    except Exception as error:  # Without the `json` package the scanner has no one error class to raise.
        raise ValueError("malformed JSON") from error
    if end != len(text):
        raise ValueError("text after the JSON value")
    return value


def dumps(value: Any) -> bytes:
    return str(_encode(value)).encode()


def sha256(data: bytes) -> str:
    """OpenSSL's is several times faster but costs milliseconds to load, so only bulk data pays for it."""
    if len(data) >= _BULK_BYTES:
        try:
            import hashlib

            return hashlib.sha256(data).hexdigest()
        except (ImportError, OSError, MemoryError):  # A guest with no descriptor or memory to spare can load nothing.
            pass
    return str(_portable_sha256(data).hexdigest())


class Codecs:
    """`loads` and `b64decode` raise ValueError on malformed input."""

    def __init__(
        self,
        loads: Callable[[bytes], Any] = loads,
        b64encode: Callable[[bytes], bytes] = lambda data: binascii.b2a_base64(data, newline=False),
        b64decode: Callable[[str | memoryview], bytes] = lambda text: binascii.a2b_base64(text, strict_mode=True),
        sha256: Callable[[bytes], str] = sha256,
    ) -> None:
        self.loads, self.b64encode, self.b64decode, self.sha256 = loads, b64encode, b64decode, sha256
