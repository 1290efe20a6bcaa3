"""Commands and processes at moments that are easy to get wrong: a stalled host, a cut stream, a dropped record."""

import asyncio
import io
import os
import signal
import socket
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest
import uvloop
from channel.binding import BINDING
from hosts import Host, eventually, run

import hutch
from hutch.channel import actions
from hutch.channel.frames import Channel
from hutch.contract import MAX_OUTPUT_BYTES, MAX_PROCESS_RECORDS, TRUNCATION_MARKER_PATTERN
from hutch.host.computers.link import Done, Link
from hutch.host.jobs.commands import history


def test_a_host_that_stood_still_does_not_take_its_guest_for_silent():
    async def main():
        ours, theirs = socket.socketpair()
        guest = Channel(BINDING)
        theirs.sendall(guest.handshake({}))
        with (
            theirs,
            closing(await Link.over(ours, BINDING, {}, 30)) as link,
            link.open(actions.JOBS_SURVEY, {}, patience=0.1) as exchange,
        ):
            asking = asyncio.create_task(exchange.result(Done))
            await asyncio.sleep(0)
            exchange.patience = 60  # For the wait after this one.
            time.sleep(1)  # As under Ctrl-Z or a debugger.
            await asyncio.sleep(0.01)
            theirs.sendall(guest.message("result", "1", "quiesce", b"{}\n"))
            assert await asking == (Done(), b"")

    uvloop.run(main())


def test_run_prints_every_byte_of_a_command_that_ended_while_the_host_was_away(own_host):
    script = r"printf 'g\377\n'; until [ -e /tmp/go ]; do sleep 0.02; done; head -c 300000 /dev/zero; printf '\376'"
    env = own_host.env | {"HUTCH_URL": own_host.url, "HUTCH_TOKEN": own_host.token}
    command = own_host.command("run", "-c", "dev", script)
    with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as running:
        assert running.stdout.read(3) == b"g\xff\n"
        running.send_signal(signal.SIGSTOP)
        own_host.restart()
        computer = own_host.client.get("dev")
        computer.files.write("/tmp/go", "")
        eventually(lambda: computer.commands.list().commands[0].status == "succeeded")
        run(computer, "true")  # This tells the guest what it may forget.
        running.send_signal(signal.SIGCONT)
        assert running.stdout.read() == bytes(300_000) + b"\xfe"
    assert running.returncode == 0


def test_the_replay_of_a_dropped_process_whose_child_lives_is_not_found(computer):
    computer.processes.wait(computer.processes.start("sleep 1000 &", request_id="first").id, timeout_ms=60_000)
    for _ in range(MAX_PROCESS_RECORDS):
        computer.processes.wait(computer.processes.start("true").id, timeout_ms=60_000)
    with pytest.raises(hutch.contract.ComputerProcessNotFoundError):
        computer.processes.start("sleep 1000 &", request_id="first")


@pytest.mark.parametrize("size", [65_200, 100_000])
def test_the_hosts_own_lines_fit_in_the_bound(client, size):
    asks = "; ".join(f"curl -s http://{name}.invalid/ >/dev/null" for name in "abc")
    with client.computer(network={"allow": ["example.com"]}) as computer:
        output = computer.bash(f"{asks}; yes | head -c {size} >&2; exit 1", timeout_ms=60_000).output
        assert output.stderr.count("proxy refused") == 3
        assert len(output.stderr.encode()) <= MAX_OUTPUT_BYTES
        assert run(computer, f"wc -c < {TRUNCATION_MARKER_PATTERN.search(output.stderr)['path']}") == f"{size}\n"


def test_hooks_that_raise_cancelled_error_neither_wedge_nor_lose_a_close(folder):
    closes = []

    async def lend(invocation, context):
        raise asyncio.CancelledError

    async def close(invocation, context, reason):
        closes.append(reason)
        if len(closes) == 1:
            raise asyncio.CancelledError

    with hutch.Host(folder / "home", hooks=hutch.Hooks(open=lend, close=close)) as host:
        with pytest.raises(hutch.contract.BackendUnavailableError, match="Nothing was run"):
            host.computer("dev").bash("true")
        eventually(lambda: closes == ["refused_start"] * 2)


def test_history_is_bounded_when_each_host_does_little(folder, monkeypatch):
    monkeypatch.setattr(history, "KEPT_COMMANDS", 2)
    for _ in range(4):
        with hutch.Host(folder / "home") as host:
            run(host.computer("dev"), "true")
    with closing(sqlite3.connect(folder / "home/ledger.db")) as db:
        assert db.execute("SELECT count(*) FROM commands").fetchone() == (2,)


def test_stdin_may_be_a_text_file_or_a_bytearray(computer):
    assert run(computer, "cat", stdin=io.StringIO("password")) == "password"
    assert run(computer, "wc -c", stdin=io.StringIO("😀" * 300_000)) == "1200000\n"
    assert run(computer, "cat", stdin=bytearray(b"abc")) == "abc"
    with pytest.raises(TypeError, match="open file"):
        computer.bash("cat", stdin=os.environ)


def test_the_hosts_umask_does_not_reach_a_command():
    with Host(prefix=["sh", "-c", 'umask 077; exec "$@"', "sh"]) as host:
        assert run(host.client.computer("dev"), "umask") == "0022\n"


def test_a_command_is_accepted_once_however_long_its_stdin(folder):
    accepts = []
    with hutch.Host(folder / "home") as host:
        computer = host.trusted(host.computer("dev"), accept=lambda: accepts.append(1))
        assert run(computer, "wc -c", stdin=bytes(5_000_000)) == "5000000\n"
    assert accepts == [1]


def test_a_background_child_does_not_keep_its_command_s_output_in_the_guest(computer):
    for _ in range(40):
        run(computer, "head -c 1500000 /dev/zero; sleep 1000 &")
    assert int(run(computer, "grep VmRSS /proc/1/status").split()[1]) < 40 * 1024
