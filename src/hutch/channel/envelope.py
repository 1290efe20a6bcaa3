"""The envelope of `sensorium-virt-guest-frame.v1`: which keys a frame has and what they may hold."""

from __future__ import annotations

import time

from hutch.channel import shortcuts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

datetime = shortcuts.module("_datetime", "datetime").datetime

MAX_PAYLOAD_BYTES = 1024 * 1024
MAX_CHUNK_BYTES = 65_536
MAX_CHUNKS = 128
MAX_LINE_BYTES = 1_398_104 + 8192  # The largest payload in base64, and room for the other keys.

CONSTANTS = {"schema": "sensorium-virt-guest-frame.v1", "schema/v": 1, "guest-agent/protocol-version": 1}
BINDING_KEYS = (
    "environment/ref", "source/generation-ref", "plan/digest", "image/manifest-digest", "guest/cid", "boot/nonce",
)  # fmt: skip
OPERATION_KINDS = (
    "spawn-process", "open-pty", "terminal-input", "terminal-resize", "terminal-signal",
    "file-snapshot", "file-read", "patch-stage", "artifact-export", "quiesce", "shutdown",
)  # fmt: skip

_ALWAYS = frozenset(
    {*CONSTANTS, *BINDING_KEYS, "frame/kind", "sequence", "deadline-at", "payload/length", "payload/digest"}
)
_OPERATION = _ALWAYS | {"operation/id", "operation/kind"}
_CHUNK = _OPERATION | {"chunk/index", "chunk/count", "payload/base64"}
_REQUIRED = {"handshake": _ALWAYS, "request": _OPERATION, "result": _OPERATION, "error": _OPERATION, "chunk": _CHUNK}
_NONCE_ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-"


class Violation(Exception):
    """The peer broke a rule that closes the channel."""


def _is_ref(value: Any) -> bool:
    return type(value) is str and 1 <= len(value) <= 256 and "\0" not in value


def _is_digest(value: Any) -> bool:
    return (
        type(value) is str and len(value) == 71 and value[:7] == "sha256:" and not value[7:].strip("0123456789abcdef")
    )


def _is_integer(value: Any, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high


def binding_of(frame: dict[str, Any]) -> dict[str, Any]:
    """The binding in a handshake, if it is well formed."""
    environment, generation, plan, image, cid, nonce = (frame[key] for key in BINDING_KEYS)
    nonce_is_valid = type(nonce) is str and 32 <= len(nonce) <= 128 and not nonce.strip(_NONCE_ALPHABET)
    refs_are_valid = _is_ref(environment) and _is_ref(generation) and _is_digest(plan) and _is_digest(image)
    if not (refs_are_valid and nonce_is_valid and _is_integer(cid, 3, 2**32 - 1)):
        raise Violation("malformed binding")
    return {key: frame[key] for key in BINDING_KEYS}


def check(frame: Any) -> None:
    """Refuse a frame whose keys or values the format does not allow. The binding is its caller's to compare."""
    if type(frame) is not dict or type(kind := frame.get("frame/kind")) is not str or kind not in _REQUIRED:
        raise Violation("not a frame of a known kind")
    if not _REQUIRED[kind] <= frame.keys() <= _CHUNK:
        raise Violation("a frame with missing or unknown keys")
    for key, constant in CONSTANTS.items():
        if frame[key] != constant or type(frame[key]) is not type(constant):
            raise Violation(f"another `{key}`")
    if not _is_integer(frame["payload/length"], 0, MAX_CHUNK_BYTES if kind == "chunk" else MAX_PAYLOAD_BYTES):
        raise Violation("a payload length out of range")
    if not _is_digest(frame["payload/digest"]) or type(frame.get("payload/base64", "")) is not str:
        raise Violation("a malformed payload")
    if not _is_ref(frame.get("operation/id", "-")) or frame.get("operation/kind", "quiesce") not in OPERATION_KINDS:
        raise Violation("a malformed operation")
    count = frame.get("chunk/count", 1)
    if not (_is_integer(count, 1, MAX_CHUNKS) and _is_integer(frame.get("chunk/index", 0), 0, count - 1)):
        raise Violation("a chunk index or count out of range")


def format_time(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def parse_time(text: Any) -> float:
    """An RFC 3339 time in seconds since the epoch."""
    try:
        moment = datetime.fromisoformat(text.upper())
        if moment.tzinfo is not None and text[4:17:3].upper() == "--T::":
            return float(moment.timestamp())
    except (AttributeError, ValueError, OverflowError):
        pass
    raise Violation("a deadline that is not an RFC 3339 time")
