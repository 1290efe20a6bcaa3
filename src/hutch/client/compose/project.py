"""A project, as a program holds it."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from hutch.client.compose.planning import FAIL_ANYWAY
from hutch.client.computer import AsyncComputer, Computer
from hutch.client.face import Blocking, Face, blocking, blocking_iterator
from hutch.client.leases import HeldLease
from hutch.client.transport import Transport
from hutch.contract import projects
from hutch.contract.commands import CommandResult
from hutch.contract.computers import ComputerInfo, Users
from hutch.contract.errors import ConflictError, NotFoundError
from hutch.contract.limits import ORDINARY_BUDGET_MS
from hutch.contract.processes import Process
from hutch.contract.projects import CreateProject, DeleteProject, ProjectInfo, ProjectMember, ProjectName
from hutch.contract.services import Service, ServiceHealthcheck
from hutch.contract.shape import Empty

SCOPE = "compose"
"""Of the process that runs a service's command."""


@dataclass
class ServiceDetails:
    user: str | None
    """None is root."""
    working_dir: str | None
    image: str
    users: Users | None
    has_way_out: bool
    """It may be given an allow list. From `compose.get`: it was made with one."""
    extensions: dict[str, Any] = field(default_factory=dict)
    """Its `x-` keys. They are not stored, so only `compose.up` gives them."""


@dataclass
class ServiceState:
    name: str
    computer: str
    state: Literal["created", "running", "restarting", "paused", "asleep", "exited", "uncertain"]
    exit_code: int | None
    """Of its last run, if it has exited or is restarting."""
    health: Literal["healthy", "unhealthy"] | None
    """What its check says now, if it has one and runs."""
    ports: dict[int, int]
    """Where each published port is on the loopback of the host's machine."""


def service_of(info: ComputerInfo) -> Service:
    assert info.plan.service
    return info.plan.service


async def main_process(computer: AsyncComputer) -> Process | None:
    """The latest run of its command."""
    found = (await computer.processes.list(request_scope=SCOPE)).processes
    return found[-1] if found else None


async def run_check(
    computer: AsyncComputer, check: ServiceHealthcheck, most_ms: float = ORDINARY_BUDGET_MS
) -> CommandResult:
    return await computer.exec(
        check.command, timeout_ms=max(int(min(check.timeout_ms, most_ms, ORDINARY_BUDGET_MS)), 1)
    )


class AsyncProject(Face):
    """Get one from `client.compose.up`. As a context manager, it is taken down at the end if it is temporary."""

    _operations = projects.OPERATIONS

    def __init__(self, transport: Transport, name: str, origin: str, held: HeldLease | None = None) -> None:
        super().__init__(transport)
        self.name = name
        self.services: dict[str, AsyncComputer] = {}
        self.details: dict[str, ServiceDetails] = {}
        self.extensions: dict[str, Any] = {}
        """The file's own `x-` keys."""
        self.notes: list[str] = []
        """What `up` passed over, or did otherwise than Docker."""
        self._origin, self._held = origin, held
        self._plans: dict[str, Service] = {}
        self._places: dict[str, int] = {}
        """Of its services in the file, if this has read that."""
        self._is_recorded = False

    def __repr__(self) -> str:
        return f"<Project {self.name}>"

    def _add(self, info: ComputerInfo) -> AsyncComputer:
        plan, service = info.plan, service_of(info)
        self._plans[service.name] = service
        self.details[service.name] = ServiceDetails(
            plan.user, service.working_dir, plan.image, info.users, bool(plan.network.allow)
        )
        computer = self.services[service.name] = AsyncComputer(self._transport, info.name)
        return computer

    async def _record(self, volumes: tuple[str, ...] = ()) -> ProjectInfo:
        asked, lease = CreateProject(self.name, self._origin, volumes), self._held.lease if self._held else None
        info = await self._call("projects.create", asked, ProjectInfo, lease=lease)
        self._is_recorded = True
        return info

    async def _members(self) -> list[ProjectMember]:
        return (await self._call("projects.get", ProjectName(self.name), ProjectInfo)).services

    def _computer(self, service: str) -> AsyncComputer:
        if service not in self.services:
            raise NotFoundError(f"{self.name} has no service {service!r}. It has: {', '.join(self.services)}.")
        return self.services[service]

    async def ps(self) -> list[ServiceState]:
        """Each service as it is now. It runs the health checks of those that run, and wakes none."""
        found = await self._transport.waiting.side_by_side([self._state(member) for member in await self._members()])
        return sorted(found, key=lambda each: (self._places.get(each.name, len(self._places)), each.name))

    async def _state(self, member: ProjectMember) -> ServiceState:
        info, service = member.computer, service_of(member.computer)
        process = await main_process(computer := AsyncComputer(self._transport, info.name))
        ports = {port.target: port.published for port in member.ports if port.published}
        found = ServiceState(service.name, info.name, "running", None, None, ports)
        if process and process.state == "exited" and not (info.state == "asleep" and process.restart):
            found.state, found.exit_code = "exited", process.exit_code
        elif service.command and not process:
            found.state = "created"
        elif info.state != "awake":
            found.state = info.state
        elif process and process.state == "uncertain":
            found.state = "uncertain"
        elif process and (code := process.restarting_after):
            may_be_zero = code == 255 and process.command.endswith(FAIL_ANYWAY)
            found.state, found.exit_code = "restarting", None if may_be_zero else code
        elif service.health_check:
            passed = (await run_check(computer, service.health_check)).status == "succeeded"
            found.health = "healthy" if passed else "unhealthy"
        return found

    async def logs(self, service: str) -> str:
        """What its command has printed in its latest run, up to the last 1 MiB."""
        pieces, offset, end = [], 0, None
        process = await main_process(computer := self._computer(service))
        while process and (end is None or offset < end):
            window = await computer.processes.logs(process.id, offset=offset, limit=65_536)
            pieces.append(window.text)
            end = offset if window.next_offset <= offset else end or window.total_bytes
            offset = window.next_offset
        return "".join(pieces)

    async def follow(self, service: str) -> AsyncGenerator[str, None]:
        """Yield the same as it is printed, until there can be no more."""
        if process := await main_process(computer := self._computer(service)):
            async with contextlib.aclosing(computer.processes.follow(process.id)) as windows:
                async for window in windows:
                    yield window.text

    async def stop(self, service: str) -> None:
        """End its processes, until the next `up`. Its files can still be used, and that does not start it again."""
        computer = self._computer(service)
        await computer.sleep(grace_seconds=self._plans[service].stop_grace_seconds)
        if process := await main_process(computer):
            await computer.processes.kill(process.id)

    async def restart(self, service: str) -> None:
        """End its processes and run its command again, as it was defined at the last `up`. It waits for no check."""
        computer, plan = self._computer(service), self._plans[service]
        if plan.command and not ((process := await main_process(computer)) and process.restart):
            raise ConflictError(f"The service {service} is stopped or has done its work. Start it with `up`.")
        await computer.sleep(grace_seconds=plan.stop_grace_seconds)
        await computer.wake()

    async def down(self, *, volumes: bool | None = None) -> None:
        """Delete its Computers. By default its volumes go too only if it is temporary. Doing it again is no error."""
        asked = DeleteProject(self.name, bool(self._held) if volumes is None else volumes)
        async with self._held.ended_on_failure() if self._held else contextlib.nullcontext():
            if self._held and not asked.volumes:
                await self.keep()
            await self._call("projects.delete", asked, Empty)
        self._release()

    async def keep(self) -> None:
        """Make a temporary project last: past its `with` block, and past its program."""
        await self._call("projects.create", CreateProject(self.name, self._origin), ProjectInfo)
        self._release()

    def _release(self) -> None:
        held, self._held = self._held, None
        if held:
            held.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._held:
            await self.down()


class Project(Blocking[AsyncProject]):
    """Get one from `client.compose.up`. As a context manager, it is taken down at the end if it is temporary."""

    def __init__(self, inner: AsyncProject) -> None:
        super().__init__(inner)
        self.name, self.details, self.extensions, self.notes = inner.name, inner.details, inner.extensions, inner.notes
        self.services = {name: Computer(computer) for name, computer in inner.services.items()}

    ps = blocking(AsyncProject.ps)
    logs = blocking(AsyncProject.logs)
    follow = blocking_iterator(AsyncProject.follow)
    stop = blocking(AsyncProject.stop)
    restart = blocking(AsyncProject.restart)
    down = blocking(AsyncProject.down)
    keep = blocking(AsyncProject.keep)
    __exit__ = blocking(AsyncProject.__aexit__)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Self:
        return self
