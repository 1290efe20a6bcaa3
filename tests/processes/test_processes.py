from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import eventually, run

from hutch.contract import (
    ComputerPortConflictError,
    ComputerPortReservedError,
    ComputerProcessLimitError,
    ComputerProcessNotFoundError,
    RequestConflictError,
    installation_process_scope,
)

WAIT = {"timeout_ms": 60_000}
STUBBORN_SERVER = """python3 -c '
import signal, socket
signal.signal(signal.SIGTERM, signal.SIG_IGN)
server = socket.create_server(("127.0.0.1", 3000))
signal.pause()'"""


def test_a_scope_and_a_request_id_name_one_process(computer):
    def start(**options):
        return computer.processes.start("echo line >> log", **{"request_id": "é 1", **options})

    with ThreadPoolExecutor(20) as pool:
        (process_id,) = {process.id for process in pool.map(lambda _: start(), range(20))}
    computer.processes.wait(process_id, **WAIT)
    assert start().id == process_id and run(computer, "cat log") == "line\n"
    with pytest.raises(RequestConflictError):
        start(cwd="/tmp")
    other = start(request_scope="other")
    assert [process.id for process in computer.processes.list().processes] == [process_id]
    assert [process.id for process in computer.processes.list(request_scope="other").processes] == [other.id]
    assert computer.call("processes.scopes").scopes == ["default", "other"]


def test_limits_per_scope_and_per_computer(computer):
    for scope in "abcd":
        last = [computer.processes.start("exec sleep 600", request_scope=scope) for _ in range(16)][-1]
        with pytest.raises(ComputerProcessLimitError, match="in this scope"):
            computer.processes.start("true", request_scope=scope)
    with pytest.raises(ComputerProcessLimitError, match="64"):
        computer.processes.start("true")
    computer.processes.kill(last.id)
    assert computer.processes.start("exec sleep 600", request_scope="d").state == "running"


def test_a_dropped_record_starts_nothing_again(computer):
    running = computer.processes.start("sleep 600")
    for n in range(65):
        computer.processes.wait(computer.processes.start(f"echo {n} >> log", request_id=str(n)).id, **WAIT)
    kept = computer.processes.list().processes
    assert (len(kept), kept[0].id, kept[1].command) == (64, running.id, "echo 2 >> log")
    with pytest.raises(ComputerProcessNotFoundError):
        computer.processes.start("echo 0 >> log", request_id="0")
    assert run(computer, "wc -l < log") == "65\n"


def test_ports_of_processes(computer):
    process = computer.processes.start(f"{STUBBORN_SERVER} & wait", port=3000, request_scope="secret")
    assert computer.processes.wait(process.id, port=3000, **WAIT).reason == "port"
    with pytest.raises(ComputerPortConflictError) as conflict:
        computer.processes.start("true", port=3000)
    assert not any(word in str(conflict.value.to_json()) for word in ("secret", "python", process.id))
    with pytest.raises(ComputerPortReservedError):
        computer.processes.start("true", port=8080)
    assert computer.ports.list().ports == [3000]
    computer.processes.kill(process.id)
    assert computer.ports.list().ports == []
    again = computer.processes.start(STUBBORN_SERVER, port=3000)
    assert computer.processes.wait(again.id, port=3000, **WAIT).reason == "port"


def test_a_flood_leaves_a_bounded_log_with_its_last_line(computer):
    process = computer.processes.start("yes | head -c 50000000; echo last line; sleep 600")
    assert computer.processes.wait(process.id, log="last line", **WAIT).reason == "log"
    for _ in ("from the guest", "from the ledger"):
        end, start = computer.processes.logs(process.id), computer.processes.logs(process.id, offset=0)
        assert end.text.endswith("y\nlast line\n") and len(end.text) == 16_384
        assert (end.total_bytes, end.next_offset, end.dropped_bytes) == (50_000_010, 50_000_010, 50_000_010 - 2**20)
        assert start.offset == end.dropped_bytes
        computer.sleep()


def test_log_windows_hold_whole_characters_and_stay_bounded(computer):
    process = computer.processes.start("printf 'a€😀é%.0s' $(seq 20); head -c 900 /dev/zero | tr '\\0' '\\377'")
    computer.processes.wait(process.id, **WAIT)
    text, offset = "", 0
    while (window := computer.processes.logs(process.id, offset=offset, limit=30)).text:
        assert len(window.text.encode()) <= 38
        text, offset = text + window.text, window.next_offset
    assert text == "a€😀é" * 20 + "\ufffd" * 900


def test_a_process_and_its_log_outlive_the_host(own_host):
    computer = own_host.client.computer("dev")
    script = "mkfifo /tmp/go; echo before; cat /tmp/go; mkdir -p a/b; exit 42"
    process = computer.processes.start(script, request_id="one")
    followed = computer.processes.follow(process.id)
    assert next(followed).text == "before\n"
    own_host.restart()
    assert computer.processes.start(script, request_id="one") == process
    run(computer, "echo after > /tmp/go")
    assert [window.text for window in followed] == ["after\n"]
    assert computer.processes.wait(process.id, **WAIT).process.exit_code == 42
    own_host.restart()
    assert computer.processes.logs(process.id).text == "before\nafter\n"
    assert computer.files.stat("a/b").type == "directory"


def test_an_exit_that_nobody_saw_has_no_code(host, computer):
    process = computer.processes.start("sleep 600")
    host.kill_guest(computer.name)
    lost = eventually(lambda: (now := computer.processes.get(process.id)).state == "exited" and now)
    assert (lost.exit_code, lost.sync) == (None, "unknown")


def test_a_live_process_keeps_its_computer_awake(client):
    with client.computer(idle_seconds=1) as busy, client.computer(idle_seconds=2) as idle:
        process = busy.processes.start("sleep 600")
        idle.wake()
        eventually(lambda: idle.info().state == "asleep")
        assert busy.processes.kill(process.id).signalled
        eventually(lambda: busy.info().state == "asleep")


def test_scopes_of_installations_never_collide():
    parts = [
        ("a", "b:c", "member", "d"),
        ("a:b", "c", "member", "d"),
        ("a", "b:c", "agent", "d"),
        ("a" * 900, "", "agent", ""),
    ]
    scopes = {installation_process_scope(a, b, {"kind": kind, "id": who}) for a, b, kind, who in parts}
    assert len(scopes) == 4 and max(map(len, scopes)) <= 512


def test_the_command_line(host, computer):
    started = host.cli("start", computer.name, "--port", "3000", "echo '[bold]up'; sleep 600")
    process_id = started.stdout.strip()
    computer.processes.wait(process_id, log="up", **WAIT)
    assert "echo '[bold]up'" in host.cli("ps", computer.name).stdout
    assert host.cli("logs", computer.name).stdout == "[bold]up\n"
    assert host.cli("kill", computer.name, process_id[-8:]).stdout == "killed\n"
    assert host.cli("logs", "-f", computer.name, process_id).stdout == "[bold]up\n"
    assert "names 0 processes" in host.cli("kill", computer.name, "nothing").stderr
