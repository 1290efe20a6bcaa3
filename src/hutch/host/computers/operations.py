"""The operations that create, list, wake and delete Computers, and those on the host itself."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from hutch.backends.store import Store
from hutch.contract.computers import (
    ComputerInfo,
    ComputerList,
    Deleted,
    HostInfo,
    ListComputers,
    Plan,
    SetLabels,
    Sleep,
    Stopped,
)
from hutch.contract.errors import ForbiddenError, PlanConflictError
from hutch.contract.shape import Empty
from hutch.host.computers.backends import Backends
from hutch.host.computers.computer import Computer, make_spec
from hutch.host.computers.registry import Computers
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.core.status import Status


def _check_may_create_or_delete(request: Request, plan: Plan) -> None:
    """Deleting counts too: a token could otherwise shed its limits by making its Computer anew."""
    plain = not plan.network.allow and plan.backends == Plan().backends and plan.limits == Plan().limits
    if request.principal.computers is not None and (plan.mounts or plan.service or plan.secrets or not plain):
        raise ForbiddenError(
            "A limited token may not create or delete a Computer whose plan has `network`, `backends`, `limits`, "
            "`mounts`, `service` or `secrets`. Ask the home's owner."
        )


class ComputerOperations:
    def __init__(
        self, computers: Computers, backends: Backends, store: Store, status: Status,
        check_network: Callable[[Plan], None],
        pin_sources: Callable[[Request, Plan], tuple[str | None, str | None]],
        pin_mounts: Callable[[Request, Plan], contextlib.AbstractContextManager[Plan]],
        admit_service: Callable[[Request, Plan], contextlib.AbstractAsyncContextManager[None]],
    ) -> None:  # fmt: skip
        self._admit_service = admit_service
        self._computers, self._backends, self._store, self._status = computers, backends, store, status
        self._check_network, self._pin_sources, self._pin_mounts = check_network, pin_sources, pin_mounts

    @handles("computers.create", accepts_itself=True)
    async def create(self, request: Request, plan: Plan) -> ComputerInfo:
        async with self._admit_service(request, plan), self._computers.names[request.name]:
            with self._pin_mounts(request, plan) as plan:
                computer = self._computers.by_name.get(request.name) or await self._create(request, plan)
        if differing := [key for key in plan.__struct_fields__ if getattr(plan, key) != getattr(computer.plan, key)]:
            raise PlanConflictError(
                f"{request.name} exists with another plan, which differs in: {', '.join(differing)}. "
                "Open it without a plan, delete it first, or choose another name."
            )
        return computer.info()

    async def _create(self, request: Request, plan: Plan) -> Computer:
        _check_may_create_or_delete(request, plan)
        self._check_network(plan)
        image, base = self._pin_sources(request, plan)
        disk = os.urandom(12).hex()
        for backend_id in plan.backends:
            spec = make_spec(self._store, request.name, plan, backend_id, self._store.disks / disk, image, base)
            await self._backends[backend_id].check(spec)
        await request.accept()
        return await self._computers.add(request.name, plan, disk, image, base, request.lease)

    @handles("computers.list")
    async def list_computers(self, request: Request, asked: ListComputers) -> ComputerList:
        key, equals, value = asked.label.partition("=")

        def wanted(computer: Computer) -> bool:
            label = computer.labels.get(key)
            labelled = not asked.label or (label == value if equals else label is not None)
            return labelled and computer.name > (asked.after or "") and request.principal.sees(computer.name)

        found = sorted(filter(wanted, self._computers.by_name.values()), key=lambda computer: computer.name)
        page = [computer.info() for computer in found[: asked.limit]]
        return ComputerList(page, page[-1].name if len(found) > len(page) else None)

    @handles("computers.get")
    async def get(self, request: Request, computer: Computer, _: Empty) -> ComputerInfo:
        return computer.info()

    @handles("labels.set")
    async def set_labels(self, request: Request, computer: Computer, asked: SetLabels) -> ComputerInfo:
        await computer.set_labels(asked.labels)
        return computer.info()

    @handles("wake")
    async def wake(self, request: Request, computer: Computer, _: Empty) -> ComputerInfo:
        await computer.guest()
        return computer.info()

    @handles("sleep")
    async def sleep(self, request: Request, computer: Computer, asked: Sleep) -> ComputerInfo:
        await computer.sleep(asked.grace_seconds)
        return computer.info()

    @handles("pause")
    async def pause(self, request: Request, computer: Computer, _: Empty) -> ComputerInfo:
        await computer.set_paused(True)
        return computer.info()

    @handles("resume")
    async def resume(self, request: Request, computer: Computer, _: Empty) -> ComputerInfo:
        await computer.set_paused(False)
        await computer.guest()
        return computer.info()

    @handles("computers.delete")
    async def delete(self, request: Request, computer: Computer, _: Empty) -> Deleted:
        _check_may_create_or_delete(request, computer.plan)
        await self._computers.delete(computer)
        return Deleted(computer.name, True)

    @handles("leases.detach")
    async def keep(self, request: Request, computer: Computer, _: Empty) -> Empty:
        await self._computers.detach_from_lease(computer)
        return Empty()

    @handles("host.get")
    async def describe_host(self, request: Request, _: Empty) -> HostInfo:
        from importlib.metadata import version

        url = None
        if self._status.address:
            host, port = self._status.address
            url = f"{self._status.scheme}://{self._status.name or (f'[{host}]' if ':' in host else host)}:{port}"
        token, names = request.principal.token, request.principal.computers
        return HostInfo(version("hutch"), os.getpid(), url, token, None if names is None else sorted(names))

    @handles("host.stop")
    async def stop_host(self, request: Request, _: Empty) -> Stopped:
        await self._computers.sleep_all()
        asyncio.get_running_loop().call_soon(self._status.stop_asked.set)
        return Stopped(os.getpid())
