"""Creating, listing, waking and deleting Computers."""

import asyncio
import os
import sqlite3

import msgspec

from hutch.contract.computers import ComputerInfo, ComputerList, Deleted, HostInfo, ListComputers, Plan, Stopped
from hutch.contract.errors import ForbiddenError, PlanConflictError
from hutch.contract.ids import now_ms
from hutch.contract.shape import Empty
from hutch.host import egress, origins
from hutch.host.computer import Computer
from hutch.host.core import Core
from hutch.host.registry import handles, on_delete, on_start
from hutch.host.request import Request


@handles("computers.create", careful=True)
async def create(request: Request, plan: Plan) -> ComputerInfo:
    core, name = request.core, request.name
    async with core.naming(name):
        computer = core.computers.get(name) or await _create(request, plan)
    if differing := [key for key in plan.__struct_fields__ if getattr(plan, key) != getattr(computer.plan, key)]:
        raise PlanConflictError(
            f"{name} exists with another plan, which differs in: {', '.join(differing)}. "
            "Open it without a plan, delete it first, or choose another name."
        )
    return computer.info()


def _check_may_decide(request: Request, plan: Plan) -> None:
    """Deleting counts too: a token could otherwise shed its limits by making its Computer anew."""
    plain = not plan.network.allow and plan.backends == Plan().backends and plan.limits == Plan().limits
    if request.principal.computers is not None and not plain:
        raise ForbiddenError(
            "A limited token may not create or delete a Computer whose plan has `network`, `backends` or `limits`. "
            "Ask the home's owner."
        )


async def _create(request: Request, plan: Plan) -> Computer:
    core, name = request.core, request.name
    _check_may_decide(request, plan)
    egress.check(plan.network.allow)
    image, base = origins.resolve(request, plan)
    disk = os.urandom(12).hex()
    for backend_id in plan.backends:
        folder = core.store.disks / disk / backend_id
        await core.backend(backend_id).check(origins.spec(core, name, plan, backend_id, folder, image, base))
    await request.accept()
    row = {"name": name, "plan": msgspec.json.encode(plan), "created_at": now_ms(), "disk": disk}
    row |= {"image": image, "base": base}

    def insert(db: sqlite3.Connection) -> int | None:
        columns, marks = ", ".join(row), ", ".join(f":{key}" for key in row)
        return db.execute(f"INSERT INTO computers ({columns}) VALUES ({marks})", row).lastrowid

    computer = core.computers[name] = Computer(core, {**row, "id": await core.ledger.transact(insert)})
    return computer


@handles("computers.list")
async def list_computers(request: Request, asked: ListComputers) -> ComputerList:
    key, equals, value = asked.label.partition("=")

    def wanted(computer: Computer) -> bool:
        label = computer.plan.labels.get(key)
        labelled = not asked.label or (label == value if equals else label is not None)
        return labelled and computer.name > (asked.after or "") and request.principal.sees(computer.name)

    found = sorted(filter(wanted, request.core.computers.values()), key=lambda computer: computer.name)
    page = [computer.info() for computer in found[: asked.limit]]
    return ComputerList(page, page[-1].name if len(found) > len(page) else None)


@handles("computers.get")
async def get(request: Request, _: Empty) -> ComputerInfo:
    return request.computer.info()


@handles("wake")
async def wake(request: Request, _: Empty) -> ComputerInfo:
    await request.computer.guest()
    return request.computer.info()


@handles("sleep")
async def sleep(request: Request, _: Empty) -> ComputerInfo:
    await request.computer.sleep()
    return request.computer.info()


@handles("computers.delete")
async def delete(request: Request, _: Empty) -> Deleted:
    core, computer = request.core, request.computer
    _check_may_decide(request, computer.plan)
    async with core.naming(computer.name), computer.lock:
        if not computer.deleted:
            await computer.stop_guests()
            # The mark lets a later host tell a disk that it should remove from one that a damaged ledger has lost.
            mark = ("INSERT OR REPLACE INTO meta VALUES (?, 'discard')", (f"disk:{computer.disk}",))
            await core.ledger.write(("DELETE FROM computers WHERE id = ?", (computer.id,)), mark)
            computer.deleted = True
            del core.computers[computer.name]
            await discard_marked_disks(core)
            await on_delete.reach(computer)
    return Deleted(computer.name, True)


@on_start
async def discard_marked_disks(core: Core) -> None:
    for (key,) in core.ledger.read("SELECT key FROM meta WHERE key GLOB 'disk:*'"):
        core.store.discard(core.store.disks / key.removeprefix("disk:"))
        core.spawn(core.ledger.write(("DELETE FROM meta WHERE key = ?", (key,))))


@handles("host.get")
async def describe_host(request: Request, _: Empty) -> HostInfo:
    from importlib.metadata import version

    url = None
    if request.core.address:
        host, port = request.core.address
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    return HostInfo(version("hutch"), os.getpid(), url)


@handles("host.stop")
async def stop(request: Request, _: Empty) -> Stopped:
    await request.core.sleep_all()
    asyncio.get_running_loop().call_soon(request.core.stop_asked.set)
    return Stopped(os.getpid())
