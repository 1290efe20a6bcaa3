"""Spelling netlink requests. It does no I/O."""

import struct

REQUEST, CREATE = 0x1, 0x601  # The second is NLM_F_REQUEST | NLM_F_EXCL | NLM_F_CREATE.
NESTED = 0x8000


def attributes(values: dict[int, bytes]) -> bytes:
    return b"".join(
        struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4) for kind, value in values.items()
    )


def message(kind: int, body: bytes, flags: int = CREATE) -> bytes:
    return struct.pack("IHHII", 16 + len(body), kind, flags, 0, 0) + body
