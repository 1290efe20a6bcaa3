"""The JSON, base64 and SHA-256 functions that a channel works with.

The defaults are the standard library's C functions, called without their Python wrappers: importing `json` and
`hashlib` would add half again to a guest's start and memory. A host hands in faster ones.
"""

from __future__ import annotations

import _json
import binascii
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

if sys.version_info >= (3, 12):
    from _sha2 import sha256 as _portable_sha256
else:
    from _sha256 import sha256 as _portable_sha256

_BULK_BYTES = 32 * 1024


class _Scanning:
    strict = True
    object_hook = object_pairs_hook = None
    parse_float = parse_constant = float
    parse_int = int


_make_scanner: Any = _json.make_scanner
_make_encoder: Any = _json.make_encoder
_scan = _make_scanner(_Scanning)
_encode = _make_encoder(None, None, _json.encode_basestring_ascii, None, ":", ",", False, False, False)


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
    return "".join(_encode(value, 0)).encode()


def sha256(data: bytes) -> str:
    """OpenSSL's is several times faster but costs milliseconds to load, so only bulk data pays for it."""
    if len(data) < _BULK_BYTES:
        return str(_portable_sha256(data).hexdigest())
    import hashlib

    return hashlib.sha256(data).hexdigest()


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
