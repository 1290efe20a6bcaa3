"""A connection to a host, and the Computers that it opens."""

import math
import os
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack

import msgspec

from hutch.client.computer import AsyncComputer, Computer
from hutch.client.face import Blocking, Face, Group, blocking, blocking_as, user_text
from hutch.client.leases import HeldLease
from hutch.client.remote import Remote
from hutch.client.transport import AsyncWaiting, Waiting, drive
from hutch.contract import computers
from hutch.contract.checks import CheckList
from hutch.contract.computers import (
    ComputerInfo,
    ComputerList,
    HostInfo,
    Limits,
    ListComputers,
    Network,
    Plan,
    StepOptions,
    Stopped,
)
from hutch.contract.errors import InvalidRequestError, PlanConflictError
from hutch.contract.mounts import Mount
from hutch.contract.shape import Empty, Name, convert, decode, encode

if TYPE_CHECKING:
    from hutch.client.compose import AsyncCompose, Compose
    from hutch.client.compose.project import AsyncProject
    from hutch.client.images import AsyncImages, Images
    from hutch.client.secrets import AsyncSecrets, Secrets
    from hutch.client.snapshots import AsyncSnapshots, Snapshots
    from hutch.client.tokens import AsyncTokens, Tokens
    from hutch.client.vms import AsyncVms, Vms
    from hutch.client.volumes import AsyncVolumes, Volumes
    from hutch.contract.e2b import E2bAccess

_Opened = TypeVar("_Opened", bound="AsyncComputer | AsyncProject")


class PlanKeys(TypedDict, total=False):
    """A plan's keys as keyword arguments, for typing a function that passes them on."""

    image: str
    snapshot: str | None
    backends: Sequence[str]
    env: Mapping[str, str]
    limits: Limits | Mapping[str, float | None]
    network: Network | Mapping[str, Sequence[str]]
    idle_seconds: int
    labels: Mapping[str, str]
    real_users: bool
    extend_env: Mapping[str, str]
    mounts: Sequence[Mount | Mapping[str, str | os.PathLike[str] | bool | None]]
    user: str | int | None
    sudo: bool
    secrets: Sequence[str]
    steps: bool | StepOptions | Mapping[str, Sequence[str] | int]


def _as_json(values: Mapping[str, Any], shape: type[msgspec.Struct]) -> dict[str, Any]:
    """Keys may be spelled as in Python or as in JSON."""
    spelling = dict(zip(shape.__struct_fields__, shape.__struct_encode_fields__, strict=True))
    plain = {key: dict(value) if isinstance(value, Mapping) else value for key, value in values.items()}
    return {spelling.get(key, key): value for key, value in plain.items()}


def _mount_as_json(mount: object) -> object:
    """A source may be a `Path`, and may start from the working folder."""
    if not isinstance(mount, Mapping):
        return mount
    values = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in mount.items()}
    if isinstance(source := values.get("source"), str) and source and not os.path.isabs(source):
        values["source"] = os.path.join(os.getcwd(), source)
    return _as_json(values, Mount)


def _plan_of(keys: PlanKeys) -> Plan:
    values = _as_json(keys, Plan)
    values["user"] = user_text(keys.get("user"))
    if isinstance(values.get("limits"), dict):
        values["limits"] = _as_json(values["limits"], Limits)
    limits = values.get("limits")
    cpus = limits.get("cpus") if isinstance(limits, dict) else getattr(limits, "cpus", None)
    if isinstance(cpus, float) and not cpus > -math.inf:  # As JSON it would be null, which is no limit.
        raise InvalidRequestError("`limits.cpus` is not a number. Give one, or leave it out.")
    if isinstance(values.get("steps"), dict):
        values["steps"] = _as_json(values["steps"], StepOptions)
    if isinstance(values.get("mounts"), list | tuple):
        values["mounts"] = [_mount_as_json(mount) for mount in values["mounts"]]
    return decode(encode(values), Plan)


class Opening(Coroutine[Any, Any, _Opened]):
    """Await it for the Computer or the project, or use it with `async with`."""

    def __init__(self, work: Coroutine[Any, Any, _Opened]) -> None:
        self._work: Coroutine[Any, Any, _Opened] = work

    def send(self, value: Any) -> Any:
        return self._work.send(value)

    def throw(self, *error: Any) -> Any:
        return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, None, _Opened]:
        return self._work.__await__()

    async def __aenter__(self) -> _Opened:
        self._opened: _Opened = await self._work
        return self._opened

    async def __aexit__(self, *_: object) -> None:
        await self._opened.__aexit__()


class AsyncClient(Face):
    """Get one from `hutch.connect_async`."""

    _operations = computers.OPERATIONS

    compose: "Group[AsyncCompose]" = Group()
    images: "Group[AsyncImages]" = Group()
    secrets: "Group[AsyncSecrets]" = Group()
    snapshots: "Group[AsyncSnapshots]" = Group()
    tokens: "Group[AsyncTokens]" = Group()
    vms: "Group[AsyncVms]" = Group()
    volumes: "Group[AsyncVolumes]" = Group()

    def computer(self, name: str | None = None, **plan: Unpack[PlanKeys]) -> Opening[AsyncComputer]:
        """Open or create a Computer. Without plan keys, one that exists is opened whatever its plan.

        Without a name it is a new one, which goes at the end of its `with` block, or else of this process.
        """
        return Opening(self._open(name, plan))

    async def _open(self, name: str | None, keys: PlanKeys) -> AsyncComputer:
        plan = _plan_of(keys)
        if name is None:
            held = HeldLease(self._transport)
            computer = AsyncComputer(self._transport, f"tmp-{os.urandom(8).hex()}", held)
            async with held.ended_on_failure():
                await computer._call("computers.create", plan, ComputerInfo, lease=held.lease)
        else:
            computer = AsyncComputer(self._transport, convert(name, Name))
            try:
                await computer._call("computers.create", plan, ComputerInfo)
            except PlanConflictError:
                if keys:
                    raise
                return await self.get(name)
        computer._has_steps = bool(plan.steps)
        return computer

    async def get(self, name: str) -> AsyncComputer:
        """Open a Computer that exists, or raise `computer_not_found`."""
        computer = AsyncComputer(self._transport, name)
        computer._has_steps = bool((await computer.info()).plan.steps)
        return computer

    async def computers(self, *, label: str = "") -> list[ComputerInfo]:
        """Every Computer, by name; or those with a `label`, given as KEY or KEY=VALUE."""
        found: list[ComputerInfo] = []
        after = None
        while True:
            page = await self._call("computers.list", ListComputers(label, after), ComputerList)
            found += page.computers
            if (after := page.next_after) is None:
                return found

    async def info(self) -> HostInfo:
        """The host's version, process id and URL."""
        return await self._call("host.get", Empty(), HostInfo)

    async def check(self) -> CheckList:
        """What works on the host's machine, found by trying it. `hutch doctor` prints this."""
        return await self._call("host.check", Empty(), CheckList)

    async def stop(self) -> Stopped:
        """Put every Computer to sleep and end the host."""
        return await self._call("host.stop", Empty(), Stopped)

    async def serve_e2b(self, *, allow: Sequence[str] | None = None, stay: bool = False) -> "E2bAccess":
        """Have the host serve E2B's protocol. `allow` replaces the most that any of its sandboxes may reach."""
        from hutch.contract import e2b

        asked = e2b.ServeE2b(None if allow is None else (allow,) if isinstance(allow, str) else tuple(allow), stay)
        access: E2bAccess = await self._transport.call(e2b.OPERATIONS[0], "", asked)
        return access

    async def backup(
        self, path: str | os.PathLike[str], *, on_progress: Callable[[int, int | None], object] | None = None
    ) -> None:
        """Write the host's home as one private file, whole or not at all, for `hutch backup --restore`."""
        from hutch.client.backups import save

        await save(self._transport, self._operation("host.backup"), path, on_progress)

    async def close(self) -> None:
        """Close its connections. The host and its Computers go on."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Client(Blocking[AsyncClient]):
    """Get one from `hutch.connect`. Threads may share it."""

    compose: "Group[Compose]" = Group()
    images: "Group[Images]" = Group()
    secrets: "Group[Secrets]" = Group()
    snapshots: "Group[Snapshots]" = Group()
    tokens: "Group[Tokens]" = Group()
    vms: "Group[Vms]" = Group()
    volumes: "Group[Volumes]" = Group()

    computer = blocking_as(Computer, AsyncClient.computer)
    get = blocking_as(Computer, AsyncClient.get)
    computers = blocking(AsyncClient.computers)
    info = blocking(AsyncClient.info)
    check = blocking(AsyncClient.check)
    stop = blocking(AsyncClient.stop)
    serve_e2b = blocking(AsyncClient.serve_e2b)
    backup = blocking(AsyncClient.backup)

    def close(self) -> None:
        """Close its connections. The host and its Computers go on."""
        drive(self._inner.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(
    url: str | None = None, token: str | None = None, *, home: str | os.PathLike[str] | None = None,
    retry_seconds: float = 30, start: bool = True, ca_cert: str | os.PathLike[str] | None = None,
) -> Client:  # fmt: skip
    """A client of the host at `url` (default: HUTCH_URL, with HUTCH_TOKEN), or else of the host of `home`.

    A home's host is started in the background if none is there, unless `start` is false. A request whose connection
    drops is sent again, safely, for up to `retry_seconds`. `ca_cert` (default: HUTCH_CA_CERT) is a file of the
    authorities to trust for an https:// URL, in place of the machine's.
    """
    return Client(AsyncClient(Remote(Waiting(), url, token, home, retry_seconds, start, ca_cert)))


def connect_async(
    url: str | None = None, token: str | None = None, *, home: str | os.PathLike[str] | None = None,
    retry_seconds: float = 30, start: bool = True, ca_cert: str | os.PathLike[str] | None = None,
) -> AsyncClient:  # fmt: skip
    """Like `connect`, for asyncio."""
    return AsyncClient(Remote(AsyncWaiting(), url, token, home, retry_seconds, start, ca_cert))
