"""An error on the way to the ledger never lets a result be forgotten, and never ends a background task."""

import asyncio
import contextlib
import os
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from clock import DAY, MovableClock
from hosts import eventually, run

import hutch
from hutch.contract import DiskFullError, HutchError, OutcomeUnknownError, mint_request_id
from hutch.host.core.receipts import Receipts
from hutch.host.ledger import Ledger

WAITS = "echo ran >> n; until [ -e /tmp/go ]; do sleep 0.02; done"


@pytest.mark.parametrize("killed", [False, True])
def test_a_result_outlasts_a_ledger_that_another_program_has_locked(own_host, killed):
    computer, request_id = own_host.client.computer("dev"), mint_request_id()
    with ThreadPoolExecutor() as pool, contextlib.closing(sqlite3.connect(own_host.home / "ledger.db")) as other:
        waiting = pool.submit(computer.bash, WAITS, request_id=request_id, timeout_ms=120_000)
        eventually(lambda: computer.commands.status(request_id).status == "running")
        other.execute("BEGIN IMMEDIATE")
        computer.files.write("/tmp/go", "")
        late = pool.submit(computer.bash, "echo late")
        time.sleep(6.5)  # Longer than one write waits.
        assert computer.commands.status(request_id).status == "running"
        if killed:
            own_host.kill()
        other.rollback()
        if killed:
            own_host.start()
        assert waiting.result().status == "succeeded" and late.result().output.stdout == "late\n"
    assert computer.bash(WAITS, request_id=request_id, timeout_ms=120_000) == waiting.result()
    assert run(computer, "cat n") == "ran\n"


def test_a_key_whose_guest_was_lost_stays_unknown(own_host):
    computer, key = own_host.client.computer("dev"), mint_request_id()
    computer.wake()
    os.kill(own_host.guest_pids("dev")[0], signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(computer.call, "terminals.open", request_id=key)
        eventually(lambda: own_host.query("SELECT 1 FROM receipts"))
        time.sleep(0.5)
        own_host.kill_guest("dev")
        with pytest.raises(OutcomeUnknownError):
            opening.result()
    with pytest.raises(OutcomeUnknownError):
        computer.call("terminals.open", request_id=key)
    assert computer.terminals.list().terminals == []


async def test_a_reply_that_the_ledger_will_not_take_is_given_and_written_later(folder, monkeypatch):
    write, full = Ledger.write, [True]

    async def refuse_replies(self, *statements):
        if full and any("INTO receipts" in sql and row[2] for sql, row in statements):
            raise DiskFullError("full")
        await write(self, *statements)

    monkeypatch.setattr(Ledger, "write", refuse_replies)
    key, asked = mint_request_id(), {"path": "/workspace/new", "recursive": False}
    async with hutch.AsyncHost(folder) as host:
        computer = await host.computer("dev")
        first = await computer.call("mkdir", asked, request_id=key)
        assert await computer.call("mkdir", asked, request_id=key) == first
        full.clear()
        ledger = host._direct.host.home.ledger
        await asyncio.to_thread(eventually, lambda: ledger.one("SELECT 1 FROM receipts WHERE reply IS NOT NULL"))
    async with hutch.AsyncHost(folder) as host:
        assert await (await host.get("dev")).call("mkdir", asked, request_id=key) == first


async def test_a_fault_in_hutch_is_not_called_a_damaged_ledger(folder):
    with contextlib.closing(Ledger(folder / "ledger.db")) as ledger:
        with pytest.raises(sqlite3.ProgrammingError):
            ledger.read("SELECT ?")
        with pytest.raises(sqlite3.ProgrammingError):
            await ledger.write(("SELECT ?", (object(),)))
        with pytest.raises(sqlite3.OperationalError):
            ledger.read("SELECT * FROM nothing")


@pytest.mark.parametrize("error", [HutchError("no"), OSError("no"), KeyError("no")])
async def test_a_tidying_step_that_fails_stops_neither_the_others_nor_the_next_round(folder, monkeypatch, error):
    clock, rounds = MovableClock(monkeypatch), []

    async def fail(_):
        rounds.append(1)
        raise error

    monkeypatch.setattr(Receipts, "forget_old", fail)
    async with hutch.AsyncHost(folder) as host, asyncio.timeout(30):
        await host.tokens.create("brief", computers=None, ttl_ms=1000)
        while len(rounds) < 3 or host._direct.host.home.ledger.one("SELECT 1 FROM tokens"):
            await clock.move(DAY)
            await asyncio.sleep(0.01)
