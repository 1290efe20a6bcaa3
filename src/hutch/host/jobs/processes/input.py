"""`processes.write`. The guest remembers each write's id, so a host that died during one can ask what became of it."""

import base64

from hutch.channel import actions, headers
from hutch.contract.errors import (
    ConflictError,
    HutchError,
    InvalidRequestError,
    NotFoundError,
    OutcomeUnknownError,
)
from hutch.contract.ids import mint_request_id
from hutch.contract.limits import MAX_FILE_BYTES
from hutch.contract.processes import InputWritten, WriteInput
from hutch.host.computers.computer import Computer
from hutch.host.computers.guest import Guest
from hutch.host.core.errors import GuestLost
from hutch.host.core.handlers import handles
from hutch.host.core.receipts import Receipts
from hutch.host.core.request import Request
from hutch.host.jobs.processes.operations import Processes

_EXITED = "This process has exited, so nothing was written."


def _bytes_of(asked: WriteInput) -> bytes:
    try:
        data = base64.b64decode(asked.data, validate=True) if asked.encoding == "base64" else asked.data.encode()
    except ValueError as error:
        raise InvalidRequestError(f"`data` is not {asked.encoding}: {error}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidRequestError(f"`data` is {len(data)} bytes and the limit is {MAX_FILE_BYTES}. Write it in parts.")
    return data


class ProcessInput:
    def __init__(self, processes: Processes, receipts: Receipts) -> None:
        self._processes, self._receipts = processes, receipts

    async def _reachable_holder(self, computer: Computer, process_id: str) -> Guest:
        try:
            if guest := await self._processes.holder(computer, process_id):
                await guest.link()
                if guest.paused:
                    await computer.set_paused(False)
                return guest
        except GuestLost:
            pass
        raise ConflictError(_EXITED)

    @handles("processes.write", accepts_itself=True)
    async def write(self, request: Request, computer: Computer, asked: WriteInput) -> InputWritten:
        data, write_id = _bytes_of(asked), request.key or mint_request_id()

        async def send(guest: Guest, again: bool) -> InputWritten:
            header = headers.WriteInput(key=asked.id, id=write_id, end=asked.end, again=again)
            while True:
                link = await guest.reach()
                try:
                    return (await link.call(actions.JOBS_INPUT, header, InputWritten, data))[0]
                except NotFoundError:
                    raise (_unknown() if header["again"] else ConflictError(_EXITED)) from None
                except GuestLost:
                    link.close()
                    header["again"] = True

        async def run() -> InputWritten:
            return await send(await self._reachable_holder(computer, asked.id), again=False)

        async def resume() -> InputWritten:
            try:
                guest = await self._reachable_holder(computer, asked.id)
            except HutchError:
                raise _unknown() from None
            return await send(guest, again=True)

        return await self._receipts.once(request, "processes.write", asked, InputWritten, run, resume)


def _unknown() -> OutcomeUnknownError:
    return OutcomeUnknownError("This write was begun, and its process has gone or is out of reach. Look at its log.")
