"""Processes that come back, through failures, lost guests, killed hosts, restores and exports."""

import time

import pytest
from hosts import eventually, run

from hutch.contract import ComputerPortConflictError

SERVICE = "echo run >> runs; echo up; exec sleep 1000"


def up(computer, process):
    return computer.processes.wait(process.id, log="up", timeout_ms=60_000).process


def test_always_restarts_after_a_failure_and_not_after_success(computer):
    flaky = computer.processes.start(
        "sleep 1000 & echo run >> runs; [ $(wc -l < runs) = 3 ] && kill $!", restart="always"
    )
    ended = computer.processes.wait(flaky.id, timeout_ms=60_000).process
    assert (ended.state, ended.exit_code, ended.restarts) == ("exited", 0, 2)
    assert computer.processes.logs(flaky.id).text == "".join(
        f"[hutch: it exited with 1, and starts again in {pause} s]\n" for pause in (0.1, 0.2)
    )
    eventually(lambda: computer.bash("pgrep sleep").output.exit_code == 1)


def test_a_kill_between_two_runs_ends_it(computer):
    failing = computer.processes.start("exit 3", restart="always")
    computer.processes.wait(failing.id, log="0.8 s", timeout_ms=60_000)
    killed = computer.processes.kill(failing.id).process
    assert (killed.state, killed.restart) == ("exited", None)


def test_it_runs_once_for_each_boot_whoever_is_killed(own_host):
    computer = own_host.client.computer("dev")
    service = computer.processes.start(SERVICE, restart="always", port=3000)
    up(computer, service)
    own_host.restart()
    assert up(computer, service).restarts == 0
    own_host.kill_guest("dev")
    eventually(lambda: computer.processes.get(service.id).restarts == 1)  # Nothing here wakes it.
    assert up(computer, service).state == "running" and run(computer, "cat runs") == "run\n" * 2
    computer.sleep()
    with pytest.raises(ComputerPortConflictError):
        computer.processes.start("true", port=3000)
    assert computer.info().state == "asleep"


def test_a_restore_and_an_export_have_the_snapshot_s_processes(client, computer, own_host, folder):
    early = computer.processes.start(SERVICE, restart="wake")
    up(computer, early)
    snapshot = computer.snapshots.create()
    computer.processes.kill(early.id)
    late = computer.processes.start("sleep 1000", restart="wake")
    computer.snapshots.restore(snapshot.id)
    computer.wake()
    assert up(computer, early).state == "running" and computer.processes.get(late.id).state == "exited"

    client.snapshots.export(snapshot.id, folder / "saved")
    far = own_host.client.computer("far", snapshot=own_host.client.snapshots.import_(folder / "saved").id)
    far.wake()
    (inherited,) = far.processes.list().processes
    assert up(far, inherited).state == "running" and run(far, "cat runs") == "run\n" * 2


def test_a_pause_outlasts_the_host_and_a_snapshot_and_stops_a_timeout(own_host):
    computer = own_host.client.computer("dev")
    events = computer.commands.stream("echo up; until ((SECONDS > 5)); do sleep 0.02; done", timeout_ms=4000)
    next(events)
    due = time.monotonic() + 6
    computer.pause()
    computer.snapshots.create()
    own_host.restart()
    eventually(lambda: computer.info().state == "paused")
    eventually(lambda: time.monotonic() > due)
    computer.files.list("/workspace")  # This resumes it.
    assert list(events)[-1].result.status == "succeeded"
