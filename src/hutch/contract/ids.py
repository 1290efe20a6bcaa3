"""Request ids, process ids and scopes."""

import os
import time
from collections.abc import Mapping

import msgspec

from hutch.contract.errors import InvalidRequestError

PROCESS_ID_PREFIX = "computer_process_"


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def request_id_from(time_ms: int, entropy: bytes) -> str:
    """The UUIDv7 (RFC 9562) with this time and ten bytes of entropy.

    Written out because the UUID libraries take longer to import than a command takes to run.
    """
    raw = bytearray(time_ms.to_bytes(6) + entropy[:10])
    raw[6] = 0x70 | raw[6] & 0x0F
    raw[8] = 0x80 | raw[8] & 0x3F
    digits = raw.hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def mint_request_id() -> str:
    """A new request id. Mint one for each invocation, and keep it across that invocation's retries."""
    return request_id_from(now_ms(), os.urandom(10))


def request_id_time(request_id: str) -> int:
    """When a request id was minted, in milliseconds since the epoch."""
    return int(request_id[:8] + request_id[9:13], 16)


def mint_process_id() -> str:
    return PROCESS_ID_PREFIX + mint_request_id().replace("-", "")


def installation_process_scope(installation: str, method: str, actor: Mapping[str, str]) -> str:
    """A `requestScope` for one actor calling one method of one installation. Different arguments never share one."""
    import hashlib

    if set(actor) != {"kind", "id"} or actor["kind"] not in ("member", "agent", "team-key"):
        raise InvalidRequestError('`actor` must be {"kind": "member" | "agent" | "team-key", "id": ...}.')
    parts = msgspec.json.encode([installation, method, actor["kind"], actor["id"]])
    return f"installation:{hashlib.sha256(parts).hexdigest()}"
