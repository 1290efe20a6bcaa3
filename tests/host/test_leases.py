"""What a client owns goes when the client does, and not before."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from clock import DAY, HOUR, MovableClock
from hosts import eventually, plain_environment, run

import hutch
from hutch.client.http import Connection
from hutch.client.leases import _holdings

LOOKS = 1.2
"""Seconds in which a host looks at its leases twice."""


def names(client):
    return [info.name for info in client.computers()]


@contextlib.contextmanager
def program(code, env):
    """A Python program, and the first line that it prints."""
    argv = [sys.executable, "-uc", f"import hutch, os, sys\n{code}"]
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def test_a_killed_hutch_run_takes_its_computer_and_its_command(each_host):
    before = names(each_host.client)
    argv = each_host.command("run", "echo up; sleep 1000")
    with subprocess.Popen(argv, env=each_host.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"up\n"
        (name,) = set(names(each_host.client)) - set(before)
        (guest,) = each_host.guest_pids(name)
        process.kill()
    eventually(lambda: name not in names(each_host.client) and not os.path.exists(f"/proc/{guest}"))


def test_it_outlasts_a_stopped_client_and_a_crashed_host_but_not_its_client(own_host):
    code = "c = hutch.connect().computer(); c.bash('echo here > /tmp/f'); print(c.name); input()"
    with program(code, own_host.env) as (process, name):
        process.send_signal(signal.SIGSTOP)
        own_host.restart()
        time.sleep(LOOKS)
        assert run(own_host.client.get(name), "cat /tmp/f") == "here\n"
        own_host.kill()
    own_host.start()
    eventually(lambda: names(own_host.client) == [])


def test_a_forked_child_keeps_its_parents_computer_and_owns_its_own(host):
    code = """
client = hutch.connect()
parents = client.computer()
if not os.fork():
    os.write(1, f"{parents.name} {client.computer().name} {os.getpid()}\\n".encode())
input()
"""
    with program(code, host.env) as (parent, line):
        parents, childs, child = line.split()
        parent.kill()
        time.sleep(LOOKS)
        assert {parents, childs} <= set(names(host.client))
        os.kill(int(child), signal.SIGKILL)
        eventually(lambda: not {parents, childs} & set(names(host.client)))


def test_one_that_is_kept_or_named_or_has_no_lease_stays(own_host):
    code = """
client = hutch.connect()
client.computer("named"), client.computer()
with client.computer() as kept:
    kept.keep()
print(kept.name)
"""
    assert own_host.http("PUT", "/v1/computers/tmp-0123456789abcdef", {})[0] == 200  # As the first release makes one.
    with program(code, own_host.env) as (process, kept):
        process.wait(60)
    eventually(lambda: len(names(own_host.client)) == 3)
    assert set(names(own_host.client)) == {"named", kept, "tmp-0123456789abcdef"}


def test_the_next_host_deletes_what_a_crashed_embedded_one_held(folder):
    code = "host = hutch.Host(); host.computer('named'); c = host.computer(); c.wake(); print(c.name); input()"
    with program(code, plain_environment() | {"HUTCH_HOME": str(folder)}) as (_, name):
        assert name.startswith("tmp-")
    with hutch.Host(folder) as host:
        eventually(lambda: names(host) == ["named"])


def test_a_lease_that_is_no_number_is_refused(host):
    status, reply = host.http("PUT", "/v1/computers/never", {}, {"Hutch-Lease": "-1 locked"})
    assert status == 400 and "Hutch-Lease" in reply["error"]["message"]


def left_behind(host):
    return host.query("SELECT name FROM computers WHERE name != 'parent' UNION SELECT id FROM snapshots WHERE listed")


def interrupt_reply(monkeypatch, number, interrupt):
    """Interrupt the caller once its request of this number has been sent."""
    until, sent = Connection._until, []

    async def interrupted(self, mark, *more):
        if mark == b"\r\n\r\n" and threading.current_thread() is threading.main_thread():
            sent.append(mark)
            if len(sent) == number:
                await interrupt()
        return await until(self, mark, *more)

    monkeypatch.setattr(Connection, "_until", interrupted)


@pytest.mark.parametrize("over", ["socket", "tcp"])
async def test_a_task_that_is_cancelled_at_any_request_leaves_nothing(own_host, monkeypatch, over):
    async def cancel():
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    async def use(opening):
        async with opening():
            pass

    place = {"home": own_host.home} if over == "socket" else {"url": own_host.url, "token": own_host.token}
    async with hutch.connect_async(**place) as client:
        parent = await client.computer("parent")
        for opening, requests in ((client.computer, 2), (parent.snapshots.fork, 6)):
            for number in range(1, requests + 1):
                with monkeypatch.context() as patch:
                    interrupt_reply(patch, number, cancel)
                    await asyncio.wait([task := asyncio.create_task(use(opening))])
                assert task.cancelled()
                await asyncio.sleep(0.05)
                await asyncio.to_thread(eventually, lambda: not left_behind(own_host))


def test_so_does_a_keyboard_interrupt(own_host, monkeypatch):
    async def press():
        raise KeyboardInterrupt

    parent = own_host.client.computer("parent")
    for opening, requests in ((own_host.client.computer, 2), (parent.snapshots.fork, 6)):
        for number in range(1, requests + 1):
            with monkeypatch.context() as patch:
                interrupt_reply(patch, number, press)
                with pytest.raises(KeyboardInterrupt), opening():
                    pass
            time.sleep(0.05)
            eventually(lambda: not left_behind(own_host))


async def test_a_remote_client_has_a_day_from_its_last_renewal(folder, monkeypatch):
    clock = MovableClock(monkeypatch)
    monkeypatch.setattr("hutch.contract.leases.RENEW_SECONDS", 0.05)
    monkeypatch.setattr("hutch.host.core.leases._LOOK_SECONDS", 0.01)
    monkeypatch.setattr(_holdings, "_renewer", None)

    async def until(condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.01)

    async with hutch.AsyncHost(folder, listen="auto", token="secret") as host:
        inner = host._direct.host
        async with hutch.connect_async((await host.info()).url, "secret") as client:
            live, silent = await client.computer(), await client.computer()
            silent._held.release()

            async def move(seconds):
                await clock.move(seconds)
                now = clock.now_ms()
                await until(lambda: inner.home.ledger.one("SELECT 1 FROM owned WHERE renewed_at >= ?", now))
                await asyncio.sleep(0.1)

            await until(lambda: not inner.home.ledger.one("SELECT 1 FROM owned WHERE renewed_at IS NULL"))
            for _ in range(2):  # A renewal that was under way may still name both.
                await move(0)
            await move(DAY - HOUR)
            await move(2 * HOUR)
            assert len(await host.computers()) == 2, "a host that was itself away waits a little"
            await move(HOUR)
            await until(lambda: list(inner.computers.by_name) == [live.name])
            await live.delete()


async def test_a_remote_client_that_is_killed_loses_its_computer_soon_and_a_stopped_one_does_not(folder, monkeypatch):
    clock = MovableClock(monkeypatch)
    monkeypatch.setattr("hutch.host.core.leases._LOOK_SECONDS", 0.01)
    monkeypatch.setattr("hutch.host.core.leases.HOLD_SECONDS", DAY)
    async with hutch.AsyncHost(folder, listen="auto", token="secret") as host, asyncio.timeout(90):
        env = plain_environment() | {"HUTCH_URL": (await host.info()).url, "HUTCH_TOKEN": "secret"}
        holding = program("computer = hutch.connect().computer(); print(computer.name); input()", env)
        process, name = await asyncio.to_thread(holding.__enter__)
        try:
            while host._direct.host.status.unused_seconds() or not await host.computers():
                await asyncio.sleep(0.05)
            process.send_signal(signal.SIGSTOP)
            await clock.move(HOUR)
            await asyncio.sleep(0.2)
            assert [info.name for info in await host.computers()] == [name]
        finally:
            holding.__exit__(None, None, None)
        for _ in range(100):
            await clock.move(10)
            await asyncio.sleep(0.1)
            if not await host.computers():
                break
        assert await host.computers() == []
