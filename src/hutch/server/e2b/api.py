"""The REST routes of sandboxes and their snapshots."""

import asyncio
import collections
import contextlib
import datetime
import math
import os
import shutil
from collections.abc import Callable
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

import msgspec
from aiohttp import web
from msgspec import Meta

from hutch.contract.computers import Sleep
from hutch.contract.deadlines import DeadlineAction
from hutch.contract.errors import ConflictError, HutchError, InvalidRequestError, NotFoundError
from hutch.contract.mounts import Mount
from hutch.contract.network import SetHeaderRules
from hutch.contract.shape import Name, convert
from hutch.contract.snapshots import CreateSnapshot, ListSnapshots, SnapshotReference
from hutch.contract.usage import GetUsage
from hutch.host.computers.computer import PerComputer
from hutch.host.core.locks import Locks
from hutch.server.e2b import wire
from hutch.server.e2b.network import NetworkRules, allow_list
from hutch.server.e2b.operations import Operations, made
from hutch.server.e2b.sandboxes import DEFAULT_TIMEOUT_SECONDS, Record, Sandbox, Sandboxes
from hutch.server.e2b.secrets import Secrets
from hutch.server.e2b.templates import DEFAULT_TAG, Templates, split
from hutch.server.e2b.wire import Failure, Message, reply, time_text

ENVD_VERSION = "0.6.4"
"""Of E2B's guest daemon. The SDKs choose by it what they may send."""
_MIB = 1024 * 1024
_KEPT_READINGS = 1000
_Seconds = Annotated[int, Meta(ge=0, le=2**31)]
_Positive = Annotated[int, Meta(ge=1)]


class _AutoResume(Message):
    enabled: bool = False


class _VolumeMount(Message):
    name: str
    path: str


class _Timeout(Message):
    timeout: _Seconds | None = None

    @property
    def seconds(self) -> int:
        return DEFAULT_TIMEOUT_SECONDS if self.timeout is None else self.timeout


class _Connect(_Timeout):
    memory: bool | None = None
    cpu_count: _Positive | None = None
    memory_mb: _Positive | None = msgspec.field(default=None, name="memoryMB")


class _Create(_Connect, kw_only=True):
    template_id: Annotated[str, Meta(min_length=1, max_length=512)] = msgspec.field(name="templateID")
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: _AutoResume | None = None
    paused_retention_seconds: _Seconds | None = None
    allow_internet_access: bool | None = msgspec.field(default=None, name="allow_internet_access")
    network: NetworkRules | None = None
    volume_mounts: list[_VolumeMount] | None = None
    iam: Any = None


class _Fork(_Timeout):
    count: Annotated[int, Meta(ge=1, le=100)] = 1


class _Save(Message):
    """A pause, or a snapshot."""

    name: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    memory: bool | None = None


class _Retention(Message):
    paused_retention_seconds: _Seconds | None = None


class _List(Message):
    metadata: str = ""
    state: str = "running,paused"
    template: str | None = None
    started_after: Annotated[datetime.datetime, Meta(tz=True)] | None = None
    order: Literal["asc", "desc"] = "desc"
    limit: _Positive = 100
    next_token: int | None = None


class _ListSnapshots(Message):
    sandbox_id: str | None = msgspec.field(default=None, name="sandboxID")
    name: str | None = None
    limit: _Positive = 100
    next_token: str = ""


class _Period(Message):
    start: float = 0
    end: float = math.inf


class _Meter:
    def __init__(self, since_ms: int) -> None:
        self.readings: collections.deque[dict[str, Any]] = collections.deque(maxlen=_KEPT_READINGS)
        self.at_ms, self.cpu_ms = since_ms, 0


class SandboxApi:
    def __init__(
        self, operations: Operations, sandboxes: Sandboxes, templates: Templates, secrets: Secrets,
        domain_for: Callable[[web.BaseRequest], str],
    ) -> None:  # fmt: skip
        self._operations, self._sandboxes, self._templates = operations, sandboxes, templates
        self._secrets, self._domain_for, self._host = secrets, domain_for, operations.host
        self._creating = Locks()
        self._meters = PerComputer(lambda computer: _Meter(computer.created_at))
        self.routes: wire.Routes = {
            "POST /sandboxes": self._create,
            "POST /v2/sandboxes": self._create,
            "GET /sandboxes": self._list,
            "GET /v2/sandboxes": self._list,
            "GET /sandboxes/*": self._get,
            "DELETE /sandboxes/*": self._kill,
            "POST /sandboxes/*/connect": self._connect,
            "POST /v2/sandboxes/*/connect": self._connect,
            "POST /sandboxes/*/resume": self._connect,
            "POST /sandboxes/*/timeout": self._set_timeout,
            "POST /sandboxes/*/pause": self._pause,
            "PUT /sandboxes/*/paused-retention": self._set_retention,
            "PUT /sandboxes/*/network": self._set_network,
            "GET /sandboxes/*/metrics": self._metrics,
            "POST /sandboxes/*/fork": self._fork,
            "POST /sandboxes/*/snapshots": self._snapshot,
            "GET /snapshots": self._list_snapshots,
        }

    def _identity(self, sandbox: Sandbox) -> dict[str, Any]:
        template = sandbox.record.template.name
        return {
            "sandboxID": sandbox.id, "templateID": template, "alias": template, "clientID": "hutch",
            "envdVersion": ENVD_VERSION,
        }  # fmt: skip

    def _access(self, http: web.BaseRequest, sandbox: Sandbox) -> dict[str, Any]:
        tokens = {"envdAccessToken": sandbox.access_token, "trafficAccessToken": sandbox.traffic_token}
        return self._identity(sandbox) | tokens | {"domain": self._domain_for(http)}

    def _size(self, sandbox: Sandbox) -> tuple[int, int]:
        """Its CPUs and MiB, as they are enforced."""
        computer, backend_id = sandbox.computer, sandbox.computer.route(None)
        guest = computer.guests.get(backend_id)
        limits = self._host.backends[backend_id].limits(computer.spec(backend_id), guest.identity if guest else None)
        machine_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _MIB
        return math.ceil(limits.cpus.value or len(os.sched_getaffinity(0))), int(limits.memory_mib.value or machine_mib)

    def _listed(self, sandbox: Sandbox) -> dict[str, Any]:
        computer, deadline, (cpus, memory_mib) = sandbox.computer, sandbox.deadline, self._size(sandbox)
        end_at = deadline.at or computer.created_at
        return self._identity(sandbox) | {
            "state": "running" if sandbox.running else "paused", "metadata": sandbox.record.metadata,
            "startedAt": time_text(computer.created_at), "endAt": time_text(end_at),
            "cpuCount": cpus, "memoryMB": memory_mib,
            "diskSizeMB": shutil.disk_usage(self._host.home.path).total // _MIB,
            "pausedRetentionSeconds": sandbox.record.retention_seconds,
            "expiresAt": time_text(end_at + deadline.keep_ms) if deadline.reached and deadline.keep_ms else None,
            "volumeMounts": [{"name": mount.volume, "path": mount.target} for mount in computer.plan.mounts],
        }  # fmt: skip

    async def _create(self, http: web.BaseRequest) -> web.Response:
        asked = await wire.read(http, _Create)
        if asked.iam:
            raise InvalidRequestError("Hutch issues no `iam` tokens. Keep the credential as a secret, in a rule.")
        network = asked.network or NetworkRules()
        network.check()
        rules = await self._secrets.header_rules(network.take_rules())
        network.allow_internet_access = asked.allow_internet_access
        found = await self._templates.find(asked.template_id)
        template = msgspec.structs.replace(
            found, env=found.env | (asked.env_vars or {}), cpus=asked.cpu_count or found.cpus,
            memory_mib=asked.memory_mb or found.memory_mib,
        )  # fmt: skip
        on_timeout = _pause_action(asked.auto_pause_memory) if asked.auto_pause else "delete"
        record = Record(
            template, asked.metadata or {}, network, asked.seconds, on_timeout,
            bool(asked.auto_resume and asked.auto_resume.enabled), asked.paused_retention_seconds,
        )  # fmt: skip
        mounts = [made(Mount, mount.path, volume=mount.name.lower()) for mount in asked.volume_mounts or ()]
        sandbox_id = self._sandboxes.new_id(http.headers.get("Idempotency-Key"))
        async with self._creating[sandbox_id]:
            if sandbox := self._sandboxes.find(sandbox_id):
                async with sandbox.changing:  # The first request may still be making it ready.
                    sandbox.computer.check_exists()
            else:
                sandbox = await self._sandboxes.create(sandbox_id, record, mounts, bool(asked.cpu_count), rules)
        return reply(self._access(http, sandbox), 201)

    async def _list(self, http: web.BaseRequest) -> web.Response:
        asked = wire.query(http, _List)
        metadata = {unquote(key): unquote(value) for key, value in parse_qsl(asked.metadata, keep_blank_values=True)}
        after_ms = round(asked.started_after.timestamp() * 1000) if asked.started_after else 0
        sign = 1 if asked.order == "asc" else -1

        def wanted(sandbox: Sandbox) -> bool:
            return (
                ("running" if sandbox.running else "paused") in asked.state.split(",")
                and metadata.items() <= sandbox.record.metadata.items()
                and asked.template in (None, sandbox.record.template.name)
                and sandbox.computer.created_at >= after_ms
                and (asked.next_token is None or sign * sandbox.computer.id > sign * asked.next_token)
            )

        found = sorted(filter(wanted, self._sandboxes.all()), key=lambda sandbox: sign * sandbox.computer.id)
        return wire.page(found, asked.limit, lambda sandbox: sandbox.computer.id, self._listed)

    async def _get(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        sandbox = self._sandboxes.get(sandbox_id)
        record = sandbox.record
        lifecycle = {
            "autoResume": record.auto_resume,
            "onTimeout": "kill" if record.on_timeout == "delete" else "pause",
        }
        more = {
            "network": record.network, "allowInternetAccess": record.network.allow_internet_access,
            "lifecycle": lifecycle,
        }  # fmt: skip
        return reply(self._listed(sandbox) | self._access(http, sandbox) | more)

    async def _kill(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        await self._sandboxes.get(sandbox_id).call("computers.delete")
        return reply()

    async def _connect(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        asked, sandbox = await wire.read(http, _Connect), self._sandboxes.get(sandbox_id)
        cpus, memory_mib = self._size(sandbox)
        if asked.cpu_count not in (None, cpus) or asked.memory_mb not in (None, memory_mib):
            raise InvalidRequestError("A sandbox on Hutch keeps its size. Create a larger one from a snapshot of it.")
        async with sandbox.changing:
            if resumes := not sandbox.running:
                if asked.memory is False:
                    await sandbox.call("sleep", Sleep(0))
                await sandbox.resume(asked.seconds)
            elif (sandbox.deadline.at or 0) < self._host.clock.now_ms() + asked.seconds * 1000:
                await sandbox.end_in(asked.seconds)
        return reply(self._access(http, sandbox), 201 if resumes else 200)

    async def _set_timeout(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        asked, sandbox = await wire.read(http, _Timeout), self._sandboxes.get(sandbox_id)
        async with sandbox.changing:
            if not sandbox.running:
                raise NotFoundError(f"The sandbox {sandbox.id} is paused. Connect to it with a timeout.")
            await sandbox.end_in(asked.seconds)
        return reply()

    async def _pause(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        asked, sandbox = await wire.read(http, _Save), self._sandboxes.get(sandbox_id)
        async with sandbox.changing:
            if sandbox.deadline.reached:
                raise ConflictError(f"The sandbox {sandbox.id} is paused already.")
            await sandbox.end_in(0, _pause_action(asked.memory))
        return reply()

    async def _set_retention(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        asked, sandbox = await wire.read(http, _Retention), self._sandboxes.get(sandbox_id)
        async with sandbox.changing:
            await sandbox.save(retention_seconds=asked.paused_retention_seconds)
            if (deadline := sandbox.deadline).at is not None:
                await sandbox.end_in(max(deadline.at - self._host.clock.now_ms(), 0) / 1000, deadline.action)
        return reply()

    async def _set_network(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        asked, sandbox = await wire.read(http, NetworkRules), self._sandboxes.get(sandbox_id)
        asked.check()
        rules = await self._secrets.header_rules(asked.take_rules())
        allow_list(asked, ())  # So that a bad entry is refused before anything changes.
        async with sandbox.changing, sandbox.steering:
            before = sandbox.record.network  # Only the ways out are replaced.
            asked.allow_public_traffic, asked.mask_request_host = before.allow_public_traffic, before.mask_request_host
            await sandbox.call("network.set_rules", rules)
            await self._sandboxes.apply_network(sandbox, asked)
            await sandbox.save(network=asked)
        return reply()

    async def _metrics(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        """A reading is taken with each request, so a sandbox that nobody watches costs nothing."""
        period, sandbox = wire.query(http, _Period), self._sandboxes.get(sandbox_id)
        usage, meter = await sandbox.call("limits.usage", GetUsage()), self._meters[sandbox.computer]
        now, (cpus, memory_mib) = self._host.clock.now_ms(), self._size(sandbox)
        if sandbox.running and usage.cpu_ms is not None and (now - meter.at_ms >= 1000 or not meter.readings):
            busy = max(usage.cpu_ms - meter.cpu_ms, 0) / max(now - meter.at_ms, 1) / cpus
            disk, meter.at_ms, meter.cpu_ms = shutil.disk_usage(self._host.home.path), now, usage.cpu_ms
            meter.readings.append({
                "timestamp": time_text(now), "timestampUnix": now // 1000, "cpuCount": cpus,
                "cpuUsedPct": round(min(busy, 1) * 100, 2), "memUsed": usage.memory_bytes,
                "memTotal": memory_mib * _MIB, "memCache": 0, "diskUsed": disk.used, "diskTotal": disk.total,
            })  # fmt: skip
        return reply([reading for reading in meter.readings if period.start <= reading["timestampUnix"] <= period.end])

    async def _fork(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        asked, source = await wire.read(http, _Fork), self._sandboxes.get(sandbox_id)
        forks = await asyncio.shield(self._host.tasks.spawn(self._make_forks(source, asked)))
        return reply(
            [
                {"error": {"code": fork.status, "message": fork.message}}
                if isinstance(fork, Failure)
                else {"sandbox": self._access(http, fork)}
                for fork in forks
            ],
            201,
        )

    async def _make_forks(self, source: Sandbox, asked: _Fork) -> list[Sandbox | Failure]:
        snapshot = await source.call("snapshots.create", CreateSnapshot())
        template = msgspec.structs.replace(source.record.template, image="host", snapshot=snapshot.id)
        record = msgspec.structs.replace(source.record, template=template, timeout_seconds=asked.seconds)

        async def fork() -> Sandbox | Failure:
            try:
                mounts, rules = source.computer.plan.mounts, SetHeaderRules(copy_from=source.id)
                return await self._sandboxes.create(self._sandboxes.new_id(), record, mounts, False, rules)
            except HutchError as error:
                return Failure.of(error)

        try:
            return await asyncio.gather(*[fork() for _ in range(asked.count)])
        finally:
            await self._operations.call("snapshots.delete", "", SnapshotReference(snapshot.id))

    async def _snapshot(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        asked, source = await wire.read(http, _Save), self._sandboxes.get(sandbox_id)
        if asked.memory:
            raise InvalidRequestError("A snapshot on Hutch holds files, and no memory. Pause the sandbox to keep that.")
        snapshot = None
        with contextlib.suppress(InvalidRequestError, ConflictError):  # Hutch's own names are fewer, and stay put.
            snapshot = await source.call("snapshots.create", CreateSnapshot(convert(asked.name, Name)))
        snapshot = snapshot or await source.call("snapshots.create", CreateSnapshot())
        template = msgspec.structs.replace(
            source.record.template, name=snapshot.id, image="host", snapshot=snapshot.id, build_id="",
            created_at=snapshot.created_at,
        )  # fmt: skip
        names = [split(asked.name)] if asked.name else []
        await self._templates.put([(snapshot.id, DEFAULT_TAG), *names], template)
        return reply({"snapshotID": snapshot.id, "names": [f"{name}:{tag}" for name, tag in names]}, 201)

    async def _list_snapshots(self, http: web.BaseRequest) -> web.Response:
        asked = wire.query(http, _ListSnapshots)
        names: dict[str, list[tuple[str, str]]] = {}
        for name, tag, template in self._templates.tagged():
            if template.snapshot:
                names.setdefault(template.snapshot, []).extend([(name, tag)] if name != template.snapshot else [])
        found: list[str] = []
        after: str | None = asked.next_token
        while after is not None and len(found) <= asked.limit:
            listed = await self._operations.call("snapshots.list", "", ListSnapshots(asked.sandbox_id, after))
            after = listed.next_after
            found += [
                snapshot.id
                for snapshot in listed.snapshots
                if snapshot.id in names
                and (asked.name in (None, snapshot.id) or split(asked.name) in names[snapshot.id])
            ]
        return wire.page(
            found, asked.limit, str, lambda key: {"snapshotID": key, "names": [":".join(pair) for pair in names[key]]}
        )


def _pause_action(keeps_memory: bool | None) -> DeadlineAction:
    return "sleep" if keeps_memory is False else "pause"
