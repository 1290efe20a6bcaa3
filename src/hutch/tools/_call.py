"""One call of a tool: its Computer, the ids that make its effects happen once, and where its paths start."""

import hashlib
import posixpath
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from hutch import AsyncComputer, contract
from hutch.contract import Budget, InvalidRequestError, ShellState
from hutch.tools._results import WITHOUT_OUTPUT

DEFAULT_TIMEOUT_MS = 120_000
_SLEPT = (
    "The Computer slept or restarted since your last call. Its files are kept. Running processes, /tmp, and the state "
    "of the shell and of code are gone."
)


@dataclass
class Conversation:
    """What lasts from one call to the next."""

    computer: AsyncComputer
    offload: Callable[..., Awaitable[Any]]
    """Runs a slow function without holding up an event loop."""
    budget: Budget
    name: str
    """Of its shell and its code contexts."""
    offered: Collection[str]
    boot: str | None = None
    log_offsets: dict[str, int] = field(default_factory=dict)
    """How far it has seen each process's output."""
    last_step: int | None = None
    """The newest that was looked at for somebody else's undoing."""


class Call:
    def __init__(self, conversation: Conversation) -> None:
        self.conversation, self.computer = conversation, conversation.computer
        self.notes: list[str] = []
        """Lines for the end of the result."""
        self.cancellable: str | None = None
        """The command to cancel if the caller gives up. A call with a key has none, since it may be sent again."""
        self.keyed = False
        self._request_id = contract.mint_request_id()
        self._state: ShellState | None = None

    async def identify(self, key: str) -> None:
        """Take the request id that the host keeps for this key."""
        identity = await self.computer.call("requests.identify", {"key": key})
        if identity.expired:
            raise InvalidRequestError(WITHOUT_OUTPUT["expired"])
        self._request_id, self.keyed = identity.request_id, True

    def id(self, step: str = "") -> str:
        """The request id of one of the call's steps. It is the same in a replay."""
        if not step:
            return self._request_id
        time_ms = int(self._request_id.replace("-", "")[:12], 16)
        return contract.request_id_from(time_ms, hashlib.sha256(f"{self._request_id} {step}".encode()).digest())

    def command_id(self, step: str = "") -> str:
        if not self.keyed:
            self.cancellable = self.id(step)
        return self.id(step)

    async def once(self, operation: str, values: dict[str, Any], step: str = "") -> Any:
        return await self.computer.call(operation, values, request_id=self.id(step) if self.keyed else None)

    def timeout(self, asked_ms: int | None, default_ms: int = DEFAULT_TIMEOUT_MS) -> int:
        most = self.conversation.budget.maximum_time_ms
        if asked_ms and asked_ms > most:
            self.notes.append(f"The timeout was lowered to {most} ms, which is the longest.")
        return min(asked_ms or default_ms, most)

    async def look(self, command_id: str | None = None) -> ShellState:
        """The shell as it is now. This is also how a sleep is noticed."""
        asked = {"shell": self.conversation.name, "requestId": command_id}
        state: ShellState = await self.computer.call("shells.describe", asked)
        if self.conversation.boot not in (None, state.boot):
            self.notes.append(_SLEPT)
        self.conversation.boot, self._state = state.boot, state
        return state

    async def state(self) -> ShellState:
        return self._state or await self.look()

    async def folder(self) -> str:
        """The shell's folder when the call was first made, so that a replay after a `cd` is the same request."""
        if not self.keyed:
            return (await self.state()).cwd
        first: ShellState = await self.once("shells.describe", {"shell": self.conversation.name}, "folder")
        return first.cwd

    async def path(self, given: str) -> str:
        """As the shell would take it."""
        first, slash, rest = given.partition("/")
        if first in ("~", "$HOME"):
            return (await self.state()).home + slash + rest
        if given.startswith("/"):
            return given
        return await self.folder() if given in ("", ".") else _joined(await self.folder(), given)

    async def existing_path(self, given: str | None) -> str:
        """Like `path`, but one that is found only from the project's folder starts there. None is that folder."""
        project = (await self.state()).start_cwd
        if given is None:
            return project
        path, other = await self.path(given), _joined(project, given)
        if given in ("", ".") or path == other or await self._exists(path):
            return path
        return other if await self._exists(other) else path

    async def _exists(self, path: str) -> bool:
        try:
            await self.computer.files.stat(path)
        except (contract.ComputerFileNotFoundError, InvalidRequestError):
            return False
        return True

    async def shown(self, path: str) -> str:
        """A path that both the shell and the tools will take."""
        return path.removeprefix((await self.state()).cwd.rstrip("/") + "/")


def _joined(folder: str, path: str) -> str:
    return posixpath.join(folder, path.removeprefix("./"))
