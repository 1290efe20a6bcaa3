"""The admission window. A request id carries its own age, so its record may go once the id is too old to be run."""

import hashlib
from typing import Any

import msgspec

from hutch.contract.errors import InvalidRequestError
from hutch.contract.ids import request_id_from, request_id_time
from hutch.contract.limits import ADMISSION_WINDOW_MS, MAX_CLOCK_LEAD_MS
from hutch.host.core.clock import Clock
from hutch.host.ledger import Ledger, Statement


def digest_of(*parts: Any) -> bytes:
    """Tells one input from another under the same id."""
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).digest()[:12]


class AdmissionWindow:
    def __init__(self, ledger: Ledger, clock: Clock) -> None:
        self._clock = clock
        self._forgotten_until: int = ledger.meta("forgotten_until") or 0

    def _start_ms(self) -> int:
        return max(self._clock.now_ms() - ADMISSION_WINDOW_MS, self._forgotten_until)

    def oldest_id(self) -> str:
        """Every id that sorts before this one has expired."""
        return request_id_from(self._start_ms(), bytes(10))

    def has_expired(self, request_id: str) -> bool:
        return request_id_time(request_id) < self._start_ms()

    def check_not_future(self, request_id: str, field: str) -> None:
        if request_id_time(request_id) > self._clock.now_ms() + MAX_CLOCK_LEAD_MS:
            raise InvalidRequestError(f"`{field}` is more than five minutes in the future. Check the caller's clock.")

    def close_behind(self, request_id: str) -> Statement:
        """Commit this with the deletion of expired records, whose newest has this id.

        Those ids then stay expired even if the clock is set back. With no record they would look new, and run again.
        """
        self._forgotten_until = max(self._forgotten_until, request_id_time(request_id) + 1)
        return "INSERT OR REPLACE INTO meta VALUES ('forgotten_until', ?)", (self._forgotten_until,)
