"""One row of the table of operations."""

from typing import Any, Literal, Protocol

import msgspec

from hutch.contract.errors import HutchError, InvalidRequestError
from hutch.contract.seam import Carried

ChangeKind = Literal["write", "edit", "patch", "upload", "mkdir", "move", "remove", "restore", "rewind", "revert"]


class Operation(msgspec.Struct, frozen=True):
    """Declares an operation once. Its route, OpenAPI entry, tool schema, retry rule and policy follow from this."""

    name: str
    input: type[Any]
    output: type[Any]
    summary: str
    effect: Literal["reads", "repeatable", "once"] = "reads"
    """`repeatable` is harmless to send twice. `once` is not, so a client sends it with an `Idempotency-Key`."""
    mode: Literal["call", "events", "upload", "download", "socket"] = "call"
    """How it travels.

    `call`: JSON in and out. `events`: JSON in, one `output` a line out. `upload`: the input in the URL and bytes in the
    body, JSON out. `download`: JSON in, bytes out. `socket`: the input in the URL, then a WebSocket.
    """
    subject: Literal["computer", "name", "host"] = "computer"
    """What it acts on: an existing Computer, a Computer's name that may be free, or the host."""
    route: str | None = None
    """`METHOD /path`, where that is not the usual one."""
    tool: str | None = None
    """Its id as a capability, if a model may call it."""
    destructive: bool = False
    carries: bool = False
    """It can also be sent with a carriage, by the carriage's own route."""
    needs_carriage: bool = False
    """Only a caller that may send a carriage may call it."""
    access: Literal["any", "unlimited", "owner"] = "any"
    """`unlimited` shuts out tokens that are limited to named Computers, and `owner` every token but the host's own."""
    keeps_awake: bool = True
    """It starts its Computer's idle time afresh. False for those that neither change anything nor would wake it."""
    adds_to_disk: bool = False
    """It is refused when the home's disk is nearly full."""
    leased: bool = False
    """What it makes belongs to the lease that the request names, if any."""
    in_history: Literal[ChangeKind, "process"] | None = None
    """Each request is noted in the history as this kind. Commands and cells have records of their own."""
    as_step: ChangeKind | None = None
    """Each request is made a step of this kind. Jobs, rewinds and reverts make their own."""
    too_large: type[HutchError] = InvalidRequestError
    """The error for a JSON body past the limit."""

    @property
    def method(self) -> str:
        return self.route.split()[0] if self.route else "GET" if self.mode == "socket" else "POST"

    @property
    def path(self) -> str:
        if self.route:
            return self.route.split()[1]
        return f"/v1/{self.name}" if self.subject == "host" else f"/v1/computers/{{name}}/{self.name}"

    @property
    def carriage_path(self) -> str:
        return f"/v1/computers/{{name}}/carriage/{self.name}"

    @property
    def carried_input(self) -> Any:
        generic: Any = Carried
        return generic[self.input]

    @property
    def input_in_url(self) -> bool:
        return self.mode == "upload" or self.method in ("GET", "DELETE")


class Socket(Protocol):
    """Either end of an operation whose mode is `socket`."""

    async def send(self, message: bytes | str) -> None: ...

    async def receive(self) -> bytes | str | None:
        """None once the other end has finished."""

    def close(self) -> None: ...
