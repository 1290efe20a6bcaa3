"""A command whose stdin is a channel."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping

from hutch.client.commands import carriage_of
from hutch.client.computer import AsyncComputer
from hutch.contract.commands import CommandInput, InputTaken, OutputChunk, StreamRequest
from hutch.contract.errors import HutchError, OutcomeUnknownError
from hutch.contract.ids import mint_request_id
from hutch.ssh.channel import Channel

GOODBYE_SECONDS = 5


def runtime_program(name: str) -> str:
    """Shell text that becomes one of `hutch.guest.ssh`. Its arguments may follow."""
    return f"exec /.hutch/bin/{name}"


class Command:
    """The SDK's own `stdin=` would hold a thread for each, and ssh may have hundreds of channels."""

    def __init__(self, computer: AsyncComputer, text: str, user: str | None, env: Mapping[str, str]) -> None:
        self.exit_code: int | None = None
        self._commands, self._id = computer.commands, mint_request_id()
        self._asked = StreamRequest(text, request_id=self._id, shell="auto", whole_budget=True, user=user)
        self._carriage = carriage_of(env, None, open_stdin=True)
        self._failure: HutchError | None = None

    async def run(self, stdin: Channel) -> AsyncGenerator[OutputChunk, None]:
        """All of its output, or else an error. If this is left early, the command is cancelled."""
        offsets, feeding, ended = {"stdout": 0, "stderr": 0}, None, False
        events = self._commands._events("commands.stream", self._asked, self._carriage)
        try:
            async for event in events:
                feeding = feeding or asyncio.create_task(self._feed(stdin))
                if chunk := event.chunk:
                    if chunk.offset != offsets[chunk.stream]:
                        raise OutcomeUnknownError(f"Some of {chunk.stream} was lost with the connection to the host.")
                    offsets[chunk.stream] += len(chunk.data)
                    yield chunk
                elif result := event.result:
                    ended, self.exit_code = True, result.output.exit_code if result.output else None
        finally:
            if feeding:
                feeding.cancel()
            await events.aclose()
            if not ended:
                await self.cancel()
        if self._failure:
            raise self._failure
        if self.exit_code is None:
            raise OutcomeUnknownError("The guest was lost while the command ran, so how it ended is unknown.")

    async def cancel(self) -> None:
        with contextlib.suppress(HutchError, TimeoutError):
            await asyncio.wait_for(self._commands.cancel(self._id), GOODBYE_SECONDS)

    async def _feed(self, stdin: Channel) -> None:
        offset = 0
        try:
            while True:
                asked = CommandInput(self._id, offset, data := await stdin.read(), end=not data)
                if not ((await self._commands._call("commands.input", asked, InputTaken)).open and data):
                    return
                offset += len(data)
        except HutchError as error:  # It must not take part of its input for the whole.
            self._failure = error
            await self.cancel()
