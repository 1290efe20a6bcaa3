"""What a process does, wherever it runs."""

import pytest
from hosts import eventually, run

WAIT = {"timeout_ms": 60_000}


def test_an_exit_and_its_log_are_kept_while_nobody_asks(computer):
    process = computer.processes.start(
        "echo é; echo err >&2; read line; echo $line $A; exit 42", env={"A": "b"}, stdin="a\n"
    )
    assert process.id.startswith("computer_process_")
    waited = computer.processes.wait(process.id, **WAIT)
    assert (waited.reason, waited.process.state, waited.process.exit_code) == ("exit", "exited", 42)
    eventually(lambda: computer.processes.get(process.id).sync == "synced")
    computer.sleep()
    assert computer.processes.logs(process.id).text == "é\nerr\na b\n"
    assert "".join(window.text for window in computer.processes.follow(process.id, offset=3)) == "err\na b\n"
    assert computer.processes.wait(process.id, log="err").reason == "log"
    assert not computer.processes.kill(process.id).signalled
    assert computer.info().state == "asleep"


def test_kill_ends_a_tree_that_ignores_term(computer):
    script = "setsid sh -c 'trap \"\" TERM; echo ready; exec sleep 3200' & wait"
    process = computer.processes.start(script, port=3000)
    assert computer.processes.wait(process.id, log="ready", **WAIT).reason == "log"
    assert computer.processes.wait(process.id, timeout_ms=50).reason == "timeout"
    killed = computer.processes.kill(process.id)
    assert (killed.signalled, killed.process.state, killed.process.exit_code) == (True, "exited", 143)
    assert run(computer, "grep -als '^sleep.3200' /proc/[0-9]*/cmdline | wc -l") == "0\n"
    assert computer.processes.start("sleep 3200", port=3000).state == "running"


def test_sync_is_pending_while_a_child_holds_the_output(computer):
    process = computer.processes.start("mkfifo /tmp/go; (cat /tmp/go; mkdir -p a/b; echo late > a/b/c) & echo early")
    exited = computer.processes.wait(process.id, **WAIT).process
    assert (exited.exit_code, exited.sync) == (0, "pending")
    run(computer, "echo last > /tmp/go")
    assert "".join(window.text for window in computer.processes.follow(process.id)) == "early\nlast\n"
    eventually(lambda: computer.processes.get(process.id).sync == "synced")
    assert computer.files.read("a/b/c").content == "late\n"
    assert computer.processes.get(process.id).ended_at == exited.ended_at


@pytest.mark.places("container", "vm")
def test_sleep_ends_a_process_and_keeps_its_log(computer):
    process = computer.processes.start("echo up; exec sleep 3200")
    computer.processes.wait(process.id, log="up", **WAIT)
    computer.sleep()
    (listed,) = computer.processes.list().processes
    assert (listed.state, listed.exit_code, listed.sync) == ("exited", 143, "synced")
    assert computer.processes.logs(process.id).text == "up\n"


@pytest.mark.places("container")  # An attached machine has this one's ports, and a VM has no Python.
def test_a_wait_for_a_port_counts_only_listeners_of_that_process(computer):
    serve = "python3 -m http.server --bind 127.0.0.1"
    first = computer.processes.start(f"(setsid {serve} 8000 &); sleep 600")
    assert computer.processes.wait(first.id, port=8000, timeout_ms=120_000).reason == "port"
    second = computer.processes.start(f"sleep 0.5; {serve} 8000", port=8000)
    waited = computer.processes.wait(second.id, port=8000, timeout_ms=120_000)
    assert (waited.reason, waited.process.exit_code) == ("exit", 1)


@pytest.mark.parametrize("terminal", [False, True], ids=["pipe", "terminal"])
def test_a_process_takes_input(computer, terminal):
    processes = computer.processes
    script = "test -t 0 && stty -echo; printf 'name? '; read name; echo hi $name; cat; echo; echo bye"
    process = processes.start(script, open_stdin=not terminal, terminal=terminal)
    processes.wait(process.id, log="name? ", **WAIT)
    written = processes.write(process.id, "é\n")
    assert (written.bytes, written.open, written.log_offset) == (3, True, 6)
    assert processes.wait(process.id, log="hi é", offset=6, **WAIT).reason == "log"
    assert processes.wait(process.id, log="name? ", offset=6, timeout_ms=50).reason == "timeout"
    assert processes.write(process.id, b"rest", end=True).open == terminal
    assert processes.wait(process.id, **WAIT).process.exit_code == 0
    assert "".join(window.text for window in processes.follow(process.id)) == "name? hi é\nrest\nbye\n"
