"""The REST routes of a sandbox's life: from its creation, through pauses, to its end."""

import datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

import msgspec
from aiohttp import web
from msgspec import Meta

from hutch.contract.computers import Sleep
from hutch.contract.deadlines import DeadlineAction
from hutch.contract.errors import ConflictError, InvalidRequestError, NotFoundError
from hutch.contract.mounts import Mount
from hutch.host.core.clock import Clock
from hutch.host.core.locks import Locks
from hutch.server.e2b import wire
from hutch.server.e2b.network import NetworkRules, allow_list
from hutch.server.e2b.operations import made
from hutch.server.e2b.sandboxes import Record, Sandbox, Sandboxes, Seconds, Timeout
from hutch.server.e2b.secrets import Secrets
from hutch.server.e2b.templates import Templates
from hutch.server.e2b.views import Views
from hutch.server.e2b.wire import Message, reply

_Positive = Annotated[int, Meta(ge=1)]


class _AutoResume(Message):
    enabled: bool = False


class _VolumeMount(Message):
    name: str
    path: str


class _Connect(Timeout):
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
    paused_retention_seconds: Seconds | None = None
    allow_internet_access: bool | None = msgspec.field(default=None, name="allow_internet_access")
    network: NetworkRules | None = None
    volume_mounts: list[_VolumeMount] | None = None
    iam: Any = None


class _Pause(Message):
    memory: bool | None = None


class _Retention(Message):
    paused_retention_seconds: Seconds | None = None


class _List(Message):
    metadata: str = ""
    state: str = "running,paused"
    template: str | None = None
    started_after: Annotated[datetime.datetime, Meta(tz=True)] | None = None
    order: Literal["asc", "desc"] = "desc"
    limit: _Positive = 100
    next_token: int | None = None


class SandboxApi:
    def __init__(
        self, sandboxes: Sandboxes, templates: Templates, secrets: Secrets, views: Views, clock: Clock
    ) -> None:
        self._sandboxes, self._templates, self._secrets = sandboxes, templates, secrets
        self._views, self._clock, self._creating = views, clock, Locks()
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
        }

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
        return reply(self._views.access(http, sandbox), 201)

    async def _list(self, http: web.BaseRequest) -> web.Response:
        asked = wire.query(http, _List)
        metadata = {unquote(key): unquote(value) for key, value in parse_qsl(asked.metadata, keep_blank_values=True)}
        after_ms = round(asked.started_after.timestamp() * 1000) if asked.started_after else 0
        sign = 1 if asked.order == "asc" else -1

        def wanted(sandbox: Sandbox) -> bool:
            return (
                not sandbox.timed_out
                and ("running" if sandbox.running else "paused") in asked.state.split(",")
                and metadata.items() <= sandbox.record.metadata.items()
                and asked.template in (None, sandbox.record.template.name)
                and sandbox.computer.created_at >= after_ms
                and (asked.next_token is None or sign * sandbox.computer.id > sign * asked.next_token)
            )

        found = sorted(filter(wanted, self._sandboxes.all()), key=lambda sandbox: sign * sandbox.computer.id)
        return wire.page(found, asked.limit, lambda sandbox: sandbox.computer.id, self._views.listed)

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
        return reply(self._views.listed(sandbox) | self._views.access(http, sandbox) | more)

    async def _kill(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        """It also waits for one that its timeout is killing, so that its volumes are free afterwards."""
        await self._sandboxes.get(sandbox_id, timed_out_too=True).call("computers.delete")
        return reply()

    async def _connect(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        asked, sandbox = await wire.read(http, _Connect), self._sandboxes.get(sandbox_id)
        cpus, memory_mib = self._views.size(sandbox)
        if asked.cpu_count not in (None, cpus) or asked.memory_mb not in (None, memory_mib):
            raise InvalidRequestError("A sandbox on Hutch keeps its size. Create a larger one from a snapshot of it.")
        async with sandbox.changing:
            if resumes := not sandbox.running:
                if asked.memory is False:
                    await sandbox.call("sleep", Sleep(0))
                await sandbox.resume(asked.seconds)
            elif (sandbox.deadline.at or 0) < self._clock.now_ms() + asked.seconds * 1000:
                await sandbox.end_in(asked.seconds)
        return reply(self._views.access(http, sandbox), 201 if resumes else 200)

    async def _set_timeout(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        asked, sandbox = await wire.read(http, Timeout), self._sandboxes.get(sandbox_id)
        async with sandbox.changing:
            if not sandbox.running:
                raise NotFoundError(f"The sandbox {sandbox.id} is paused. Connect to it with a timeout.")
            await sandbox.end_in(asked.seconds)
        return reply()

    async def _pause(self, http: web.BaseRequest, sandbox_id: str) -> web.Response:
        asked, sandbox = await wire.read(http, _Pause), self._sandboxes.get(sandbox_id)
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
                await sandbox.end_in(max(deadline.at - self._clock.now_ms(), 0) / 1000, deadline.action)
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


def _pause_action(keeps_memory: bool | None) -> DeadlineAction:
    return "sleep" if keeps_memory is False else "pause"
