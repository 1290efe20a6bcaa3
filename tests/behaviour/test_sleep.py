"""An orderly sleep, a pause, and processes that come back."""

import pytest
from hosts import eventually, run

from hutch.contract import InvalidRequestError
from hutch.guest import children

SAVES_LATE = "trap 'sleep 1.5; echo saved > ~/state; exit' TERM; touch /tmp/up; while :; do sleep 0.05; done"
COUNTS = "n=0; while :; do echo $((n += 1)); sleep 0.02; done"


def test_a_daemon_gets_term_and_time_to_save(computer):
    run(computer, f"setsid bash -c {SAVES_LATE!r} >/dev/null 2>&1 & until [ -e /tmp/up ]; do sleep 0.01; done")
    computer.sleep(grace_seconds=60)
    assert run(computer, "cat ~/state") == "saved\n"


def test_a_shell_gets_term_before_its_child_and_so_runs_nothing_more(monkeypatch):
    signalled = []
    monkeypatch.setattr(children, "living", lambda: {2: 9, 3: 2, 9: 1, 4: 1})
    monkeypatch.setattr(children.os, "kill", lambda pid, _: signalled.append(pid))
    children.terminate_tree({2, 3, 9})
    assert signalled == [9, 2, 3]


def test_what_ignores_term_is_killed_after_the_grace(computer):
    stubborn = computer.processes.start("trap '' TERM; echo up; sleep 1000")
    computer.processes.wait(stubborn.id, log="up", timeout_ms=60_000)
    assert computer.sleep(grace_seconds=0.1).state == "asleep"
    assert computer.processes.get(stubborn.id).exit_code == 137


def test_a_pause_keeps_memory_and_stops_everything(computer):
    counter = computer.processes.start(COUNTS)
    computer.processes.wait(counter.id, log="2\n", timeout_ms=60_000)
    assert computer.pause().state == "paused"
    computer.processes.logs(counter.id)
    frozen = computer.processes.logs(counter.id).total_bytes
    assert computer.processes.wait(counter.id, timeout_ms=300).process.state == "running"
    assert computer.processes.logs(counter.id).total_bytes == frozen and computer.info().state == "paused"
    assert computer.resume().state == "awake"
    eventually(lambda: computer.processes.logs(counter.id).total_bytes > frozen)
    computer.pause()
    assert run(computer, "echo resumed") == "resumed\n" and computer.info().state == "awake"
    counted = computer.processes.logs(counter.id).text.split()
    assert counted == [str(n + 1) for n in range(len(counted))]


@pytest.mark.places("container", "unprivileged", "vm")
def test_a_process_comes_back_at_each_wake_and_in_forks_until_it_is_killed(computer):
    def runs(one):
        (process,) = one.processes.list().processes
        assert one.processes.wait(process.id, log="up", timeout_ms=60_000).process.state == "running"
        return run(one, "cat runs")

    service = computer.processes.start("echo run >> runs; echo up; exec sleep 1000", restart="wake")
    assert runs(computer) == "run\n"
    computer.sleep()
    assert computer.processes.get(service.id).state == "exited"
    computer.wake()
    assert runs(computer) == "run\n" * 2 and computer.processes.get(service.id).restarts == 1
    with computer.snapshots.fork() as fork:
        fork.wake()
        assert runs(fork) == "run\n" * 3
    assert computer.processes.kill(service.id).process.restart is None
    computer.sleep()
    assert run(computer, "cat runs") == "run\n" * 2 and computer.processes.get(service.id).state == "exited"
    with pytest.raises(InvalidRequestError, match="never stored"):
        computer.processes.start("true", restart="wake", env={"A": "b"})
