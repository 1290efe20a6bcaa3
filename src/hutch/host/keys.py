"""Which request id a caller's key stands for.

A request id can be forgotten after a day, because it carries its own age. A key does not, so a forgotten key would look
new and its request would run again. Keys are therefore kept, at about 40 bytes each, until their Computer is deleted.
"""

import hashlib

from hutch.contract.ids import mint_request_id, request_id_time
from hutch.contract.keys import IdentifyRequest, RequestIdentity
from hutch.host.computer import not_found
from hutch.host.history import packed, unpacked
from hutch.host.receipts import window_start
from hutch.host.registry import handles
from hutch.host.request import Request

_FIND = "SELECT request FROM request_keys WHERE computer = ? AND key = ?"
_ADD = "INSERT OR IGNORE INTO request_keys SELECT id, ?2, ?3 FROM computers WHERE id = ?1"


@handles("requests.identify", careful=True)
async def identify(request: Request, asked: IdentifyRequest) -> RequestIdentity:
    ledger = request.core.ledger
    key = request.computer.id, hashlib.sha256(asked.key.encode()).digest()[:16]
    if not (row := ledger.one(_FIND, *key)):
        await request.accept()
        await ledger.write((_ADD, (*key, packed(mint_request_id()))))
        row = ledger.one(_FIND, *key)  # Of several at once, the first to be written counts.
    if not row:
        raise not_found(request.name)
    request_id = unpacked(row[0])
    return RequestIdentity(request_id, request_id_time(request_id) < window_start(request.core))
