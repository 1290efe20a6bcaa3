"""Which request id a caller's key stands for.

A request id can be forgotten after a day, because it carries its own age. A key does not, so a forgotten key would look
new and its request would run again. Keys are therefore kept, at about 40 bytes each, until their Computer is deleted.
"""

import hashlib

from hutch.contract.ids import mint_request_id
from hutch.contract.keys import IdentifyRequest, RequestIdentity
from hutch.host.computers.computer import Computer
from hutch.host.core.admission import AdmissionWindow
from hutch.host.core.errors import no_such_computer
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.jobs.commands.history import packed, unpacked
from hutch.host.ledger import Ledger

_FIND = "SELECT request FROM request_keys WHERE computer = ? AND key = ?"
_ADD = "INSERT OR IGNORE INTO request_keys SELECT id, ?2, ?3 FROM computers WHERE id = ?1"


class RequestKeys:
    def __init__(self, ledger: Ledger, window: AdmissionWindow) -> None:
        self._ledger, self._window = ledger, window

    @handles("requests.identify", accepts_itself=True)
    async def identify(self, request: Request, computer: Computer, asked: IdentifyRequest) -> RequestIdentity:
        key = computer.id, hashlib.sha256(asked.key.encode()).digest()[:16]
        if not (row := self._ledger.one(_FIND, *key)):
            await request.accept()
            await self._ledger.write((_ADD, (*key, packed(mint_request_id()))))
            row = self._ledger.one(_FIND, *key)  # Of several at once, the first to be written counts.
        if not row:
            raise no_such_computer(computer.name)
        request_id = unpacked(row[0])
        return RequestIdentity(request_id, self._window.has_expired(request_id))
