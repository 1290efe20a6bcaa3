"""Commands to a running QEMU."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from typing import IO, Any

from qemu.qmp import QMPClient, QMPError

from hutch.backends.backend import Identity
from hutch.backends.store import Store
from hutch.backends.vm import qemu
from hutch.contract.errors import BackendUnavailableError

_PATIENCE = 120


class Monitor:
    def __init__(self, client: QMPClient, stream: socket.socket) -> None:
        self._client, self._stream = client, stream

    async def ask(self, command: str, arguments: dict[str, Any] | None = None) -> Any:
        async with asyncio.timeout(_PATIENCE):
            return await self._client.execute(command, arguments)

    async def ask_with_fd(self, file: IO[Any] | socket.socket, command: str, arguments: dict[str, Any]) -> None:
        """A command that takes a descriptor. The client's own way of sending one does not work on uvloop."""
        socket.send_fds(self._stream, [b" "], [file.fileno()])
        await self.ask(command, arguments)


@contextlib.asynccontextmanager
async def monitor(store: Store, identity: Identity) -> AsyncIterator[Monitor]:
    client = QMPClient()
    with qemu.connect(store, identity, "monitor") as stream:
        try:
            async with asyncio.timeout(_PATIENCE):
                await client.connect(stream.dup())
            yield Monitor(client, stream)
        except (QMPError, ConnectionError, LookupError, TypeError, ValueError, AttributeError) as error:
            # All but the first two come of a reply that has not the shape that QEMU documents.
            raise BackendUnavailableError(f"QEMU failed: {str(error)[:500]}. Try again.") from None
        finally:
            with contextlib.suppress(QMPError, OSError, EOFError):
                await client.disconnect()
