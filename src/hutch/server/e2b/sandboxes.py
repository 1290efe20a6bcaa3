"""A sandbox is a Computer with a deadline, and a record of what E2B knows beside the plan.

It is paused once that deadline has been reached. So a pause, like a timeout, is on disk and outlasts the host.
"""

import asyncio
import base64
import logging
import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta

from hutch.contract.computers import Limits, Network, Plan
from hutch.contract.deadlines import Deadline, DeadlineAction, SetDeadline
from hutch.contract.errors import BackendUnavailableError, HutchError, InvalidRequestError, NotFoundError
from hutch.contract.files import ReadFile
from hutch.contract.mounts import Mount, plain_path
from hutch.contract.network import SetHeaderRules, UpdateNetwork
from hutch.contract.seam import Carriage
from hutch.contract.shape import Empty, Path, User, convert
from hutch.host.computers.computer import Computer, PerComputer
from hutch.server.e2b import starting
from hutch.server.e2b.network import NetworkRules, allow_list
from hutch.server.e2b.operations import Operations, made
from hutch.server.e2b.templates import Template
from hutch.server.e2b.wire import Message, NotRunning

log = logging.getLogger("hutch")

DEFAULT_TIMEOUT_SECONDS = 300
USER = "user"
_HOMES = {USER: "/home/user", "root": "/root"}
_NEVER_IDLE = 2**31
Seconds = Annotated[int, Meta(ge=0, le=2**31)]


class Timeout(Message):
    timeout: Seconds | None = None

    @property
    def seconds(self) -> int:
        return DEFAULT_TIMEOUT_SECONDS if self.timeout is None else self.timeout


class Context(msgspec.Struct, frozen=True):
    """One of the code interpreter's."""

    id: str
    language: str
    cwd: str


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    template: Template
    metadata: dict[str, str]
    network: NetworkRules
    timeout_seconds: int
    on_timeout: DeadlineAction = "delete"
    auto_resume: bool = False
    retention_seconds: int | None = None
    contexts: tuple[Context, ...] = ()


class Sandbox:
    def __init__(self, operations: Operations, computer: Computer, record: Record) -> None:
        self.id, self.computer, self.record = computer.name, computer, record
        self.access_token = operations.token("access", self.id)
        self.traffic_token = operations.token("traffic", self.id)
        self.changing = asyncio.Lock()
        """Held to change its deadline or its record."""
        self.steering = asyncio.Lock()
        """Held to change its network. Unlike `changing`, it is not held while a sandbox is getting ready."""
        self._operations = operations

    async def call(self, operation: str, asked: Any = None, **options: Any) -> Any:
        return await self._operations.call(operation, self.id, asked or Empty(), **options)

    def stream(
        self, operation: str, asked: Any, carriage: Carriage | None = None
    ) -> AbstractAsyncContextManager[AsyncGenerator[Any, None]]:
        return self._operations.stream(operation, self.id, asked, carriage)

    @property
    def deadline(self) -> Deadline:
        return self._operations.host.deadlines.of(self.computer)

    @property
    def running(self) -> bool:
        """One that is asleep, as after `hutch stop`, is running too: its next request wakes it."""
        return not (self.computer.deleted or self.computer.paused or self.deadline.reached)

    @property
    def timed_out(self) -> bool:
        """Its deletion is under way."""
        return self.deadline.reached and self.deadline.action == "delete"

    async def save(self, **changes: Any) -> None:
        """For a holder of `changing`."""
        record = msgspec.structs.replace(self.record, **changes)
        upsert = "INSERT OR REPLACE INTO e2b_sandboxes SELECT id, ? FROM computers WHERE id = ?"
        await self._operations.host.home.ledger.write((upsert, (msgspec.json.encode(record), self.computer.id)))
        self.record = record

    async def end_in(self, seconds: float, action: DeadlineAction | None = None) -> None:
        """For a holder of `changing`."""
        kept = self.record.retention_seconds
        keep_ms = None if kept is None else kept * 1000
        await self.call("deadline.set", SetDeadline(round(seconds * 1000), action or self.record.on_timeout, keep_ms))

    async def resume(self, seconds: int) -> None:
        """For a holder of `changing`."""
        boots = not self.computer.guests
        await self.end_in(seconds + boots * starting.allowance(self.record.template))
        await self.call("resume")
        if boots:
            await self.end_once_ready(seconds)

    async def end_once_ready(self, seconds: int) -> None:
        """For a holder of `changing`, after a start. On E2B a sandbox is ready at once, and has all of its timeout."""
        if self.record.template.ready_command:
            await self.until_ready()
            await self.end_in(seconds)

    async def until_ready(self) -> None:
        await starting.until_ready(self, self.record.template)

    async def admit_traffic(self) -> None:
        """Raises NotRunning, unless it runs or traffic may resume it."""
        if not self.running and self.record.auto_resume and not self.computer.deleted:
            async with self.changing:
                if not self.running:
                    await self.resume(max(self.record.timeout_seconds, DEFAULT_TIMEOUT_SECONDS))
        if not self.running:
            raise NotRunning(self.id)

    async def check_not_stopped(self) -> None:
        """After something has ended badly: raise NotRunning if it was the sandbox's own end that ended it."""
        async with self.computer.lock:
            if not (self.running or self.computer.guests):
                raise NotRunning(self.id)

    def user_of(self, http: web.BaseRequest) -> str:
        """An RPC names its user as HTTP's basic one, and /files in its query, which is all that a signature covers."""
        scheme, _, text = ("" if http.path == "/files" else http.headers.get("Authorization", "")).partition(" ")
        try:
            basic = base64.b64decode(text).decode().partition(":")[0] if scheme == "Basic" else ""
        except ValueError:
            raise InvalidRequestError("`Authorization` is not base64 of a user's name and a colon.") from None
        user: str = convert(http.query.get("username") or basic or self.record.template.user, User)
        return user

    async def _home(self, user: str) -> str:
        if user in _HOMES:
            return _HOMES[user]
        accounts = (await self.call("files.read", ReadFile("/etc/passwd", user="root"))).content
        for fields in (line.split(":") for line in accounts.splitlines()):
            if len(fields) == 7 and user.partition(":")[0] in (fields[0], fields[2]):
                return str(fields[5])
        return "/"  # A number needs no account, and an unknown name is refused by the operation.

    async def resolve(self, path: str, user: str) -> str:
        """A relative path, and `~`, start at the user's home."""
        if not path.startswith("/"):
            path = f"{await self._home(user)}/{path[2:] if path[:2] in ('~', '~/') else path}"
        whole: str = convert(plain_path(path), Path)
        return whole

    async def cwd(self, asked: str | None, user: str) -> str:
        return await self.resolve(asked or self.record.template.workdir or "", user)


class Sandboxes:
    def __init__(self, operations: Operations, ceiling: Sequence[str]) -> None:
        self.ceiling = ceiling
        """The most that the host's owner lets any of them reach."""
        self._operations, self._host = operations, operations.host
        self._known: PerComputer[list[Sandbox]] = PerComputer(self._load)

    def _load(self, computer: Computer) -> list[Sandbox]:
        rows = self._host.home.ledger.read("SELECT record FROM e2b_sandboxes WHERE computer = ?", computer.id)
        return [Sandbox(self._operations, computer, msgspec.json.decode(row[0], type=Record)) for row in rows]

    def find(self, sandbox_id: str, timed_out_too: bool = False) -> Sandbox | None:
        """The home's other Computers are no sandboxes, so E2B's key does not reach them."""
        computer = self._host.computers.by_name.get(sandbox_id)
        known = self._known[computer] if computer else []
        return next((it for it in known if timed_out_too or not it.timed_out), None)

    def get(self, sandbox_id: str, timed_out_too: bool = False) -> Sandbox:
        if not (sandbox := self.find(sandbox_id, timed_out_too)):
            raise NotFoundError(f"The sandbox {sandbox_id[:64]} was not found. It has been killed, or has timed out.")
        return sandbox

    def all(self) -> list[Sandbox]:
        return [sandbox for computer in self._host.computers.by_name.values() for sandbox in self._known[computer]]

    async def discard_unfinished(self) -> None:
        """Those that a host was creating when it was killed. Nobody has been told of them."""
        for name, computer in list(self._host.computers.by_name.items()):
            if (
                computer.plan.env.get("E2B_SANDBOX_ID") == name
                and "e2b" in computer.plan.labels
                and not self.find(name, timed_out_too=True)
            ):
                await self._host.computers.delete(computer)

    def new_id(self, idempotency_key: str | None = None) -> str:
        """Its 100 bits are all that guards a public port."""
        seed = bytes.fromhex(self._operations.token("id", idempotency_key)) if idempotency_key else os.urandom(16)
        return "i" + base64.b32encode(seed)[:20].decode().lower()

    async def create(
        self, sandbox_id: str, record: Record, mounts: Sequence[Mount], must_have_cpus: bool,
        rules: SetHeaderRules | None = None,
    ) -> Sandbox:  # fmt: skip
        """It goes on if its caller hangs up, so that no Computer is left without a deadline."""
        creating = self._create(sandbox_id, record, mounts, must_have_cpus, rules)
        return await asyncio.shield(self._host.tasks.spawn(creating))

    async def _create(
        self, sandbox_id: str, record: Record, mounts: Sequence[Mount], must_have_cpus: bool,
        rules: SetHeaderRules | None,
    ) -> Sandbox:  # fmt: skip
        template, ceiling = record.template, self.ceiling
        await self._create_computer(sandbox_id, record, mounts, must_have_cpus)
        computer = self._host.computers.by_name[sandbox_id]
        sandbox = Sandbox(self._operations, computer, record)
        async with sandbox.changing:
            self._known[computer][:] = [sandbox]

            async def keep() -> None:  # In this order, so that whatever has a record has a deadline.
                await sandbox.end_in(record.timeout_seconds + starting.allowance(template))
                await sandbox.save()

            try:
                if ceiling is not self.ceiling:
                    await self.hold_to_ceiling(sandbox)
                if rules and record.network.rules:
                    await sandbox.call("network.set_rules", rules)
                await asyncio.gather(keep(), sandbox.call("wake"))
                if not template.snapshot:  # A snapshot brings the process with it.
                    await starting.start(sandbox, template)
                await sandbox.end_once_ready(record.timeout_seconds)
            except HutchError:
                await self._host.computers.delete(computer)
                raise
        return sandbox

    async def _create_computer(self, name: str, record: Record, mounts: Sequence[Mount], must_have_cpus: bool) -> None:
        template = record.template
        cpus = template.cpus if template.cpus and template.cpus < len(os.sched_getaffinity(0)) else None
        plan = made(
            Plan, template.image, template.snapshot, limits=Limits(template.memory_mib, cpus),
            network=Network(allow_list(record.network, self.ceiling)), idle_seconds=_NEVER_IDLE,
            labels={"e2b": template.name[:256]}, mounts=tuple(mounts), user=USER, sudo=True,
            env=template.env | {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": name, "E2B_TEMPLATE_ID": template.name},
        )  # fmt: skip
        try:
            await self._operations.call("computers.create", name, plan)
        except BackendUnavailableError as error:
            if cpus is None or must_have_cpus:
                raise
            # Every build has a cpuCount, asked for or not, and only a cgroup can hold a container to it.
            log.warning("%s has no limit of CPUs, though its template has one: %s", name, error.message)
            plan = msgspec.structs.replace(plan, limits=Limits(template.memory_mib))
            await self._operations.call("computers.create", name, plan)

    async def apply_network(self, sandbox: Sandbox, rules: NetworkRules) -> None:
        """For a holder of its `steering`."""
        await sandbox.call("network.update", UpdateNetwork(allow_list(rules, self.ceiling)))

    async def hold_to_ceiling(self, sandbox: Sandbox) -> None:
        async with sandbox.steering:
            try:
                await self.apply_network(sandbox, sandbox.record.network)
            except InvalidRequestError as error:  # Together they make too long a list. Its old one must not stay.
                log.warning("%s reaches nothing until it has new network rules: %s", sandbox.id, error.message)
                await sandbox.call("network.update", UpdateNetwork(()))
