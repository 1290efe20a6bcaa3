"""Sleep, restore, delete, snapshot, cancel and a hung guest, against work that is in flight."""

import asyncio
import collections
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import eventually, run
from relay import Relay

import hutch
from hutch.backends.container.backend import ContainerBackend
from hutch.contract import BackendUnavailableError, ComputerNotFoundError, mint_request_id
from hutch.host.jobs import runner


def outcome(computer, worker, number):
    """One piece of work of each kind in turn. An error, or an unknown status, is what the tests look for."""
    if worker < 3:
        result = computer.bash("true", timeout_ms=60_000)
        return result.output.status if result.output else result.status
    if worker == 3:
        computer.files.write("written", str(number))
        computer.files.list("/workspace")
    elif worker == 4:
        computer.files.patch(f"*** Begin Patch\n*** Add File: patched-{number}\n+x\n*** End Patch\n")
    else:
        process = computer.processes.wait(computer.processes.start("true").id, timeout_ms=60_000).process
        assert process.exit_code is not None
        computer.terminals.open("true")
    return "completed"


@pytest.mark.parametrize("disturbance", ["sleep", "restore", "snapshot"])
def test_work_is_done_or_cancelled_and_never_unknown(computer, disturbance):
    snapshot, over = computer.snapshots.create(), threading.Event()
    disturb = {
        "sleep": computer.sleep,
        "restore": lambda: computer.snapshots.restore(snapshot.id),
        "snapshot": computer.snapshots.create,
    }[disturbance]

    def work(worker):
        return [outcome(computer, worker, number) for number in range(12 if worker > 3 else 30)]

    def keep_disturbing():
        for number in itertools.count():
            disturb()
            if over.wait(number % 4 * 0.01):
                return

    with ThreadPoolExecutor(7) as pool:
        disturbing = pool.submit(keep_disturbing)
        try:
            outcomes = collections.Counter(itertools.chain(*pool.map(work, range(6))))
        finally:
            over.set()
        disturbing.result()
    assert outcomes.keys() <= {"completed", "cancelled"}, outcomes
    assert computer.call("losses.count").guests == 0


def test_work_that_meets_a_delete_is_done_cancelled_or_finds_no_computer(client):
    def work(worker):
        with pytest.raises(ComputerNotFoundError):  # noqa: PT012
            for number in itertools.count():
                assert outcome(computer, worker, number) in ("completed", "cancelled")
                begun.set()

    for _ in range(4):
        computer, begun = client.computer("deleted-in-flight"), threading.Event()
        with ThreadPoolExecutor(5) as pool:
            workers = pool.map(work, range(5))
            begun.wait(60)
            computer.delete()
            list(workers)


def test_a_cancel_that_overtakes_its_command_keeps_it_from_starting(own_host):
    computer, request_id = own_host.client.computer("dev"), mint_request_id()
    cancelled = computer.commands.cancel(request_id)
    assert (cancelled.status, cancelled.output.status, cancelled.output.exit_code) == ("failed", "cancelled", 130)
    own_host.restart()
    assert computer.bash("touch ran", request_id=request_id) == cancelled == computer.commands.status(request_id)
    assert run(computer, "ls") == ""


def test_a_cancel_at_the_same_moment_as_its_command_always_ends_it(computer):
    with ThreadPoolExecutor() as pool:
        for _ in range(20):
            request_id = mint_request_id()
            running = pool.submit(computer.bash, "sleep 100", request_id=request_id, timeout_ms=100_000)
            computer.commands.cancel(request_id)
            assert running.result(30).output.exit_code == 130


async def test_time_in_a_snapshot_does_not_count_towards_a_timeout(folder, monkeypatch):
    snapshot = ContainerBackend.snapshot

    async def slow(*arguments):
        await asyncio.sleep(6)
        await snapshot(*arguments)

    monkeypatch.setattr(ContainerBackend, "snapshot", slow)
    async with hutch.AsyncHost(folder) as host:
        computer = await host.computer("dev")
        waits = computer.bash("touch begun; until ((SECONDS > 5)); do sleep 0.02; done", timeout_ms=5000)
        running, never_ends = (
            asyncio.create_task(waits),
            asyncio.create_task(computer.bash("sleep 99", timeout_ms=2000)),
        )
        while not (await computer.files.list("/workspace")).entries:
            await asyncio.sleep(0.01)
        await computer.snapshots.create()
        assert ((await running).output.exit_code, (await never_ends).output.exit_code) == (0, 124)


def guest_pid(host):
    (guest,) = host._host._direct.host.computers.guests()
    return int(guest.identity["process"].split("/")[1])


@pytest.mark.parametrize("restarted", [False, True])
def test_a_command_whose_guest_hangs_is_unknown_within_the_backend_s_patience(folder, monkeypatch, restarted):
    host, request_id = hutch.Host(folder), mint_request_id()
    run(host.computer("dev"), "true")
    pid = guest_pid(host)
    os.kill(pid, signal.SIGSTOP)
    if restarted:
        with ThreadPoolExecutor() as pool:
            pool.submit(host.get("dev").bash, "true", timeout_ms=1, request_id=request_id)
            eventually(lambda: host.get("dev").commands.status(request_id).status == "running")
            host.close(sleep=False)
    monkeypatch.setattr(ContainerBackend, "patience", 1)  # Not sooner, or the first host might give up on it.
    with hutch.Host(folder) if restarted else host as host:
        assert host.get("dev").bash("true", timeout_ms=1, request_id=request_id).status == "unknown"
        monkeypatch.undo()
        assert run(host.get("dev"), "echo anew") == "anew\n" and guest_pid(host) != pid


def test_a_guest_that_is_slow_to_shake_hands_is_not_ended(folder, monkeypatch):
    host = hutch.Host(folder)
    process, pid = host.computer("dev").processes.start("sleep 1000"), guest_pid(host)
    host.close(sleep=False)
    monkeypatch.setattr(ContainerBackend, "patience", 0.1)
    os.kill(pid, signal.SIGSTOP)
    with hutch.Host(folder) as host:
        for _ in range(5):
            with pytest.raises(BackendUnavailableError, match="does not answer"):
                host.get("dev").bash("true")
        monkeypatch.undo()
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.2)
        eventually(lambda: host.get("dev").processes.get(process.id).state == "running")
        assert guest_pid(host) == pid


async def test_a_request_that_comes_just_as_its_guest_is_ended_gets_the_next(folder, monkeypatch):
    """A guest can bring that about, by a false report. Waiting for it without a pause would hang the whole host."""
    async with hutch.AsyncHost(folder) as host:
        await (await host.computer("dev")).wake()
        computer = host._direct.host.computers.by_name["dev"]
        old = await computer.guest()
        link, tries = old.link, itertools.count()

        async def counted():
            assert next(tries) < 100
            return await link()

        monkeypatch.setattr(old, "link", counted)
        _, new = await asyncio.gather(old.end(), computer.guest())
        assert old.gone and not new.gone


def test_a_guest_that_never_sends_a_cell_s_results_is_ended(folder, monkeypatch):
    with hutch.Host(folder) as host:
        computer = host.computer("dev")
        computer.code.run("1", "javascript", timeout_ms=120_000)
        silent, follow = computer.processes.start("sleep 1000"), runner.follow
        monkeypatch.setattr(runner, "follow", lambda guest, *_: follow(guest, silent.id, [0], False))
        monkeypatch.setattr("hutch.host.jobs.commands.command.PATIENCE", 0)
        assert computer.code.run("while (true) {}", "javascript", timeout_ms=3000).status == "unknown"


def test_a_command_whose_paused_guest_dies_as_it_resumes_runs_on_a_new_one(own_host):
    run(computer := own_host.client.computer("dev"), "true")
    computer.pause()
    for pid in own_host.guest_pids("dev"):
        os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, computer, "echo ran")
        time.sleep(0.5)
        own_host.kill_guest("dev")
        assert running.result() == "ran\n"


def test_a_read_into_memory_that_is_cut_off_begins_again(host, computer):
    run(computer, "seq 500000 > numbers")
    with Relay(host.port) as relay, hutch.connect(relay.url, host.token) as client:
        files = client.get(computer.name).files
        relay.cut_after = 1_000_000
        assert files.read_all("numbers").split() == [b"%d" % number for number in range(1, 500_001)]
        assert relay.cut_after is None
