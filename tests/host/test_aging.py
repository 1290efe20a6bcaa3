"""A home that is days old."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from clock import DAY, HOUR, MovableClock

import hutch
from hutch.contract import ComputerProcessNotFoundError, InvalidRequestError, UnauthorizedError, mint_request_id
from hutch.host.jobs.commands import history
from hutch.host.jobs.processes import records
from hutch.host.wiring import TIDY_SECONDS


@pytest.fixture
def clock(monkeypatch):
    return MovableClock(monkeypatch)


@pytest.fixture
async def host(folder, clock):
    async with hutch.AsyncHost(folder, listen="127.0.0.1:0") as opened:
        yield opened


@pytest.fixture
def rows(folder):
    def count(table):
        with closing(sqlite3.connect(folder / "ledger.db")) as db:
            return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]

    return count


async def soon(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def tidied(clock, condition):
    """Tidying may be under way as the clock moves, so it can take another turn."""
    async with asyncio.timeout(30):
        while not condition():
            await clock.move(TIDY_SECONDS)
            await asyncio.sleep(0.05)


async def test_an_id_is_remembered_for_a_day_and_then_stays_expired(host, clock, rows, monkeypatch):
    monkeypatch.setattr(history, "KEPT_COMMANDS", 0)
    computer, request_id = await host.computer("dev"), mint_request_id()

    async def send():
        return (await computer.bash("echo ran >> n", request_id=request_id)).status

    assert await send() == "succeeded"
    await soon(lambda: rows("spent"))
    await clock.move(23 * HOUR)
    assert await send() == "succeeded"
    await clock.move(2 * DAY)
    await tidied(clock, lambda: not rows("spent"))
    assert await send() == "expired"
    await clock.move(-2 * DAY - 23 * HOUR)
    assert await send() == "expired"
    assert (await computer.files.read("n")).content == "ran\n"


async def test_a_receipt_is_replayed_for_a_day_and_then_its_key_is_refused(host, clock, rows):
    computer, key = await host.computer("dev"), mint_request_id()
    await computer.files.write("n", "a")

    async def send():
        return await computer.call(
            "files.edit", {"path": "/workspace/n", "oldText": "a", "newText": "ab"}, request_id=key
        )

    first = await send()
    await clock.move(23 * HOUR)
    assert await send() == first
    await clock.move(2 * DAY)
    await tidied(clock, lambda: not rows("receipts"))
    with pytest.raises(InvalidRequestError, match="24 hours"):
        await send()
    assert (await computer.files.read("n")).content == "ab"


async def test_a_dropped_process_s_request_starts_nothing_for_a_day(host, clock, rows, monkeypatch):
    monkeypatch.setattr(records, "KEPT_RECORDS", 1)
    computer = await host.computer("dev")
    await computer.processes.wait((await computer.processes.start("true", request_id="first")).id, timeout_ms=60_000)
    await computer.processes.start("true")
    await clock.move(23 * HOUR)
    with pytest.raises(ComputerProcessNotFoundError):
        await computer.processes.start("true", request_id="first")
    await clock.move(2 * HOUR)
    await tidied(clock, lambda: not rows("spent_processes"))


async def test_tokens_and_previews_expire_and_their_rows_go(host, clock, rows):
    computer = await host.computer("dev")
    await computer.ports.expose(3000)
    await computer.ports.preview(3000)
    await host.tokens.create("lasting", computers=None)
    made = await host.tokens.create("brief", computers=None, ttl_ms=2 * DAY * 1000)
    async with hutch.connect_async(url=(await host.info()).url, token=made.token) as client:
        await clock.move(DAY + HOUR)
        await tidied(clock, lambda: not rows("previews"))
        assert (await client.get("dev")).name == "dev"
        await clock.move(DAY)
        with pytest.raises(UnauthorizedError):
            await client.get("dev")
    await tidied(clock, lambda: rows("tokens") == 1)
    assert [token.name for token in (await host.tokens.list()).tokens] == ["lasting"]


async def test_an_idle_computer_sleeps_unless_it_has_a_process(host, clock, rows):
    idle, busy = await host.computer("idle"), await host.computer("busy")
    await idle.bash("true")
    await busy.processes.start("sleep 1000")
    await clock.move(3 * DAY)
    await soon(lambda: rows("guests") == 1)
    assert (await busy.info()).state == "awake"


async def test_a_closed_host_leaves_no_timer_that_could_take_a_guest_from_the_next(folder, clock):
    request_id, waits = mint_request_id(), "touch begun; until [ -e /tmp/go ]; do sleep 0.02; done"
    async with hutch.AsyncHost(folder) as first:
        computer = await first.computer("dev")
        running = asyncio.create_task(computer.bash(waits, request_id=request_id, timeout_ms=60_000))
        while not (await computer.files.list("/workspace")).entries:
            await asyncio.sleep(0.01)
        await first.close(sleep=False)
        await asyncio.gather(running, return_exceptions=True)
    async with hutch.AsyncHost(folder) as second:
        computer = await second.get("dev")
        await computer.files.write("/tmp/go", "")
        assert (await computer.bash(waits, request_id=request_id, timeout_ms=60_000)).status == "succeeded"
    assert not clock.timers()


async def test_the_steps_of_a_build_are_kept_while_they_are_used(host, clock, rows):
    for name in ("used", "forgotten"):
        await host.images.build(text=f"FROM scratch\nWORKDIR /{name}", name="app")
    await clock.move(20 * DAY)
    image = await host.images.build(text="FROM scratch\nWORKDIR /used", name="app")
    await clock.move(11 * DAY)
    await tidied(clock, lambda: (rows("build_steps"), rows("images")) == (1, 3))  # scratch, the step and `app`.
    assert await host.images.build(text="FROM scratch\nWORKDIR /used") == image
