"""A Computer, as a program holds it."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

from hutch.client.commands import AsyncCommands, CommandOptions, Commands
from hutch.client.face import Blocking, Face, Group, blocking
from hutch.client.leases import DETACH, HeldLease
from hutch.client.transport import Transport
from hutch.contract import computers
from hutch.contract.commands import CommandResult, OutputChunk
from hutch.contract.computers import ComputerInfo, Deleted, SetLabels, Sleep
from hutch.contract.errors import ComputerNotFoundError, NotFoundError
from hutch.contract.ids import mint_request_id
from hutch.contract.limits import SLEEP_GRACE_SECONDS
from hutch.contract.shape import Empty, RequestId, convert, decode, encode

if TYPE_CHECKING:
    from hutch.client.backends import AsyncBackends, Backends
    from hutch.client.code import AsyncCode, Code
    from hutch.client.files import AsyncFiles, Files
    from hutch.client.history import AsyncHistory, History
    from hutch.client.limits import AsyncLimits, Limits
    from hutch.client.network import AsyncNetwork, Network
    from hutch.client.ports import AsyncPorts, Ports
    from hutch.client.processes import AsyncProcesses, Processes
    from hutch.client.snapshots import AsyncSnapshots, Snapshots
    from hutch.client.steps import AsyncSteps, Steps
    from hutch.client.terminals import AsyncTerminals, Terminals


class AsyncComputer(Face):
    """Get one from `client.computer`. As a context manager, it is deleted at the end if it was made without a name."""

    _operations = computers.OPERATIONS

    commands: Group[AsyncCommands] = Group()
    code: "Group[AsyncCode]" = Group()
    files: "Group[AsyncFiles]" = Group()
    history: "Group[AsyncHistory]" = Group()
    processes: "Group[AsyncProcesses]" = Group()
    ports: "Group[AsyncPorts]" = Group()
    terminals: "Group[AsyncTerminals]" = Group()
    snapshots: "Group[AsyncSnapshots]" = Group()
    steps: "Group[AsyncSteps]" = Group()
    limits: "Group[AsyncLimits]" = Group()
    network: "Group[AsyncNetwork]" = Group()
    backends: "Group[AsyncBackends]" = Group()

    def __init__(self, transport: Transport, name: str, held: HeldLease | None = None) -> None:
        super().__init__(transport, name)
        self._held = held
        """The lease of one that was made without a name."""
        self._has_steps = False

    def _deleted_on_failure(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._held.ended_on_failure() if self._held else contextlib.nullcontext()

    @property
    def name(self) -> str:
        return self._name

    @property
    def has_steps(self) -> bool:
        """Whether its plan has `steps`. The host is not asked."""
        return self._has_steps

    def __repr__(self) -> str:
        return f"<Computer {self._name}>"

    async def bash(
        self,
        command: str,
        *,
        on_output: Callable[[OutputChunk], object] | None = None,
        **options: Unpack[CommandOptions],
    ) -> CommandResult:
        """Run a command with bash, at most once. `on_output` gets all of its output as it is printed."""
        return await self.commands._run("bash", command, on_output, options)

    async def exec(
        self,
        command: str,
        *,
        on_output: Callable[[OutputChunk], object] | None = None,
        **options: Unpack[CommandOptions],
    ) -> CommandResult:
        """Like `bash`, with the lighter POSIX sh."""
        return await self.commands._run("sh", command, on_output, options)

    async def mkdir(self, path: str | os.PathLike[str], *, recursive: bool = True) -> Any:
        """The same as `files.mkdir`."""
        return await self.files.mkdir(path, recursive=recursive)

    async def call(
        self, operation: str, input: Mapping[str, Any] | None = None, *, request_id: str | None = None
    ) -> Any:
        """Perform a JSON operation by its name, with its input as JSON would spell it. Returns the reply's shape.

        With the same `request_id`, a UUIDv7, it takes effect once.
        """
        from hutch.contract.table import OPERATIONS

        row = OPERATIONS.get(operation)
        if row is None or row.mode != "call" or row.subject != "computer":
            raise NotFoundError(f"A Computer has no JSON operation {operation!r}. /openapi.json lists them.")
        key, values = convert(request_id or mint_request_id(), RequestId).lower(), dict(input or {})
        if "request_id" in row.input.__struct_fields__ and row.carries:
            values = {"requestId": key, **values}
        asked = decode(encode(values), row.input)
        once = row.effect == "once" or (request_id and row.effect == "repeatable" and not row.carries)
        return await self._transport.call(row, self._name, asked, key=key if once else None)

    async def info(self) -> ComputerInfo:
        """Its state and plan. This does not wake it."""
        return await self._call("computers.get", Empty(), ComputerInfo)

    async def set_labels(self, labels: Mapping[str, str]) -> ComputerInfo:
        """Replace its labels. Its plan keeps those that it was made with."""
        return await self._call("labels.set", SetLabels(dict(labels)), ComputerInfo)

    async def wake(self) -> ComputerInfo:
        """Start its guest now, and not with the first operation that needs it."""
        return await self._call("wake", Empty(), ComputerInfo)

    async def sleep(self, *, grace_seconds: float = SLEEP_GRACE_SECONDS) -> ComputerInfo:
        """End its processes and keep its files. Each gets TERM, and KILL if it is still there after the grace."""
        return await self._call("sleep", Sleep(grace_seconds), ComputerInfo)

    async def pause(self) -> ComputerInfo:
        """Freeze its processes, with their memory, until `resume` or any operation that would wake it."""
        return await self._call("pause", Empty(), ComputerInfo)

    async def resume(self) -> ComputerInfo:
        """Let its processes go on. One that is asleep is woken."""
        return await self._call("resume", Empty(), ComputerInfo)

    async def delete(self) -> None:
        """Delete it, with its files and history. That it has gone already is no error."""
        async with self._deleted_on_failure():
            with contextlib.suppress(ComputerNotFoundError):
                await self._call("computers.delete", Empty(), Deleted)
        if self._held:
            self._held.release()

    async def keep(self) -> None:
        """Make an unnamed Computer last as a named one does: past its `with` block, and past its program."""
        try:
            await self._transport.call(DETACH, self._name, Empty())
        except NotFoundError as error:  # A host that has no such operation has no leases either.
            if isinstance(error, ComputerNotFoundError):
                raise
        held, self._held = self._held, None
        if held:
            held.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._held:
            await self.delete()


class Computer(Blocking[AsyncComputer]):
    """Get one from `client.computer`. As a context manager, it is deleted at the end if it was made without a name."""

    commands: Group[Commands] = Group()
    code: "Group[Code]" = Group()
    files: "Group[Files]" = Group()
    history: "Group[History]" = Group()
    processes: "Group[Processes]" = Group()
    ports: "Group[Ports]" = Group()
    terminals: "Group[Terminals]" = Group()
    snapshots: "Group[Snapshots]" = Group()
    steps: "Group[Steps]" = Group()
    limits: "Group[Limits]" = Group()
    network: "Group[Network]" = Group()
    backends: "Group[Backends]" = Group()

    bash = blocking(AsyncComputer.bash)
    exec = blocking(AsyncComputer.exec)
    mkdir = blocking(AsyncComputer.mkdir)
    call = blocking(AsyncComputer.call)
    info = blocking(AsyncComputer.info)
    set_labels = blocking(AsyncComputer.set_labels)
    wake = blocking(AsyncComputer.wake)
    sleep = blocking(AsyncComputer.sleep)
    pause = blocking(AsyncComputer.pause)
    resume = blocking(AsyncComputer.resume)
    delete = blocking(AsyncComputer.delete)
    keep = blocking(AsyncComputer.keep)
    __exit__ = blocking(AsyncComputer.__aexit__)

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def has_steps(self) -> bool:
        return self._inner.has_steps

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Self:
        return self
