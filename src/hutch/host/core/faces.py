"""Operations that the host's server performs, since they are about what it listens for."""

from collections.abc import Awaitable, Callable

from hutch.contract.e2b import E2bAccess, ServeE2b
from hutch.contract.errors import ConflictError
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request


class Faces:
    def __init__(self) -> None:
        self.e2b: Callable[[ServeE2b], Awaitable[E2bAccess]] | None = None
        """Set by the server."""

    @handles("e2b.serve")
    async def serve_e2b(self, request: Request, asked: ServeE2b) -> E2bAccess:
        if self.e2b is None:
            raise ConflictError("This host listens on no address, so it cannot serve E2B's protocol. Give it `listen`.")
        return await self.e2b(asked)
