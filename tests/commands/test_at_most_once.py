"""Request ids, through crashes and dropped connections."""

import json
import os
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import Host, eventually, run
from relay import Relay

import hutch
from hutch.contract import ADMISSION_WINDOW_MS, InvalidRequestError, RequestConflictError, mint_request_id
from hutch.contract.ids import now_ms, request_id_from
from hutch.host.jobs.commands import history

GATED = "echo line >> log; echo before; until [ -e go ]; do sleep 0.02; done; echo after; exit 7"


def begin(computer):
    """Start the gated command, and leave it running with nobody waiting."""
    options = {"request_id": mint_request_id(), "timeout_ms": 100_000}
    events = computer.commands.stream(GATED, **options)
    assert next(events).chunk.data == b"before\n"
    events.close()
    return options


@pytest.mark.parametrize("ordinary_user", [False, True])
def test_a_killed_host_is_followed_by_the_true_result(ordinary_user):
    with Host(ordinary_user=ordinary_user) as host:
        computer = host.client.computer("dev")
        options = begin(computer)
        host.restart()
        assert computer.commands.status(options["request_id"]).status == "running"
        run(computer, "touch go")
        output = computer.bash(GATED, **options).output
        assert (output.stdout, output.exit_code) == ("before\nafter\n", 7)
        host.restart()
        assert computer.bash(GATED, **options).output == output
        assert run(computer, "cat log") == "line\n"


def test_with_the_guest_killed_too_it_is_unknown_and_runs_nothing(own_host):
    computer = own_host.client.computer("dev")
    options = begin(computer)
    own_host.kill()
    own_host.kill_guest("dev")
    own_host.start()
    run(computer, "touch go")
    for _ in range(2):
        result = computer.bash(GATED, **options)
        assert (result.status, result.output) == ("unknown", None)
        own_host.restart()
    assert run(computer, "cat log") == "line\n"
    assert computer.commands.list().commands[-1].reason == "lost"


def test_a_waiting_caller_gets_unknown_when_the_guest_is_lost(host, computer):
    options = begin(computer)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(computer.bash, GATED, **options)
        host.kill_guest(computer.name)
    assert waiting.result().status == "unknown"
    assert run(computer, "cat log") == "line\n"


def test_the_sdk_rides_out_a_restart_and_prints_each_byte_once(own_host):
    computer, chunks = own_host.client.computer("dev"), []
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(computer.bash, GATED, timeout_ms=100_000, on_output=chunks.append)
        eventually(lambda: chunks)
        own_host.restart()
        run(computer, "touch go")
    assert waiting.result().output.exit_code == 7
    assert b"".join(chunk.data for chunk in chunks) == b"before\nafter\n"


def test_a_dropped_reply_is_fetched_again(host, computer):
    with Relay(host.port) as relay, hutch.connect(relay.url, host.token) as client:
        through = client.get(computer.name)
        relay.drop_replies = 3
        assert run(through, "echo line >> log; cat log") == "line\n"
        assert relay.drop_replies == 0


def test_a_guest_is_adopted_only_if_its_whole_binding_matches(own_host):
    computer = own_host.client.computer("dev")
    options = begin(computer)
    (pid,) = own_host.guest_pids("dev")
    own_host.kill()
    with sqlite3.connect(own_host.home / "ledger.db") as db:
        binding = json.loads(db.execute("SELECT binding FROM guests").fetchone()[0])
        db.execute("UPDATE guests SET binding = ?", [json.dumps(binding | {"boot/nonce": "s" * 43}).encode()])
    own_host.start()
    assert computer.bash(GATED, **options).status == "unknown"
    eventually(lambda: not os.path.exists(f"/proc/{pid}/fd/0"))


def test_a_reused_pid_is_neither_adopted_nor_killed(own_host):
    computer = own_host.client.computer("dev")
    computer.wake()
    own_host.kill()
    own_host.kill_guest("dev")
    with subprocess.Popen(["sleep", "100"]) as bystander:
        with sqlite3.connect(own_host.home / "ledger.db") as db:
            identity = json.loads(db.execute("SELECT identity FROM guests").fetchone()[0])
            boot, _, started = identity["process"].split("/")
            identity["process"] = f"{boot}/{bystander.pid}/{int(started) - 1}"
            db.execute("UPDATE guests SET identity = ?", [json.dumps(identity).encode()])
        own_host.start()
        assert run(computer, "echo new") == "new\n"
        bystander.terminate()
    assert bystander.returncode == -signal.SIGTERM


def test_the_admission_window(computer):
    def minted(ago):
        return request_id_from(now_ms() - ago, os.urandom(10))

    old = minted(ADMISSION_WINDOW_MS + 60_000)
    assert computer.bash("touch ran", request_id=old).status == computer.commands.status(old).status == "expired"
    assert computer.commands.status(minted(0)).status == "unknown"
    with pytest.raises(InvalidRequestError, match="future"):
        computer.bash("touch ran", request_id=minted(-360_000))
    with pytest.raises(InvalidRequestError, match="UUIDv7"):
        computer.bash("touch ran", request_id="550e8400-e29b-41d4-a716-446655440000")
    assert run(computer, "ls", request_id=minted(ADMISSION_WINDOW_MS - 60_000)) == ""


def test_a_command_that_has_left_the_history_does_not_run_again(folder, monkeypatch):
    monkeypatch.setattr(history, "KEPT_OUTPUT_BYTES", 1024 * 1024)
    with hutch.Host(folder / "home") as host:
        computer, first = host.computer("dev"), mint_request_id()
        computer.bash("echo line >> log", request_id=first)
        for _ in range(70):
            computer.exec("head -c 65000 /dev/zero | tr '\\0' a")
        eventually(lambda: len(computer.commands.list(limit=256).commands) < 30)
        replay = computer.bash("echo line >> log", request_id=first)
        assert (replay.status, replay.output) == ("succeeded", None)
        with pytest.raises(RequestConflictError):
            computer.bash("true", request_id=first)
        assert run(computer, "cat log") == "line\n"


def test_ids_are_known_in_whatever_order_they_come(own_host):
    computer = own_host.client.computer("dev")
    early, middle, cancelled = (request_id_from(now_ms() + lead, os.urandom(10)) for lead in (-1000, 60_000, 120_000))
    first = computer.bash("echo middle >> log", request_id=middle)
    computer.commands.cancel(cancelled)
    for _ in range(2):
        assert computer.bash("echo cancelled >> log", request_id=cancelled).output.status == "cancelled"
        assert computer.bash("echo middle >> log", request_id=middle) == first
        assert computer.bash("echo early >> log", request_id=early).status == "succeeded"
        own_host.restart()
    assert run(computer, "cat log") == "middle\nearly\n"
