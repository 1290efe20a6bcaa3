"""`processes.write`: prompts, refusals, and taking effect once."""

import contextlib
import sqlite3

import pytest
from files.refusals import refused
from hosts import Host, eventually

import hutch
from hutch.contract import mint_request_id

WAIT = {"timeout_ms": 60_000}


def test_python_and_getpass_on_a_terminal(computer):
    processes = computer.processes
    python = processes.start("python3 -qi", terminal=True).id

    def answer(keys, expected):
        offset = processes.write(python, keys).log_offset
        assert processes.wait(python, log=expected, offset=offset, **WAIT).reason == "log"

    processes.wait(python, log=">>> ", **WAIT)
    answer("import getpass, time; word = getpass.getpass('pass' + 'word: ')\n", "password: ")
    refused("invalid_request", processes.write, python, "x" * 5000 + "\n")
    answer("hidden\n", ">>> ")
    answer("print(word.upper()); time.sleep(600)\n", "HIDDEN")
    answer("\x03", "KeyboardInterrupt\n>>> ")
    answer("6 * 7\n", "42\n>>> ")
    processes.write(python, end=True)
    assert processes.wait(python, **WAIT).process.exit_code == 0
    assert "hidden" not in processes.logs(python).text


def test_refusals_name_their_cause(computer):
    processes = computer.processes

    def why(process, data="x"):
        return refused("conflict", processes.write, process.id, data).message

    assert "no open input" in why(processes.start("sleep 600"))
    deaf = processes.start("sleep 600", open_stdin=True)
    refused("invalid_request", processes.write, deaf.id, bytes(128 * 1024 + 1))
    for _ in range(32):
        processes.write(deaf.id, bytes(128 * 1024))
    assert "not reading" in why(deaf, bytes(128 * 1024))
    assert not processes.write(deaf.id, end=True).open
    assert "closed" in why(deaf)
    processes.kill(deaf.id)
    assert "exited" in why(deaf)
    refused("process_not_found", processes.write, "nothing", "x")
    refused("invalid_request", processes.start, "cat", terminal=True, stdin="x")


@pytest.mark.parametrize("way", ["open_stdin", "terminal"])
def test_a_restarted_process_takes_input_again(computer, way):
    processes = computer.processes
    process = processes.start("echo ready; read line; exit 1", restart="always", **{way: True})
    computer.sleep()
    computer.wake()
    processes.wait(process.id, log="ready", **WAIT)
    eventually(lambda: processes.get(process.id).state == "running")
    offset = processes.write(process.id, "\n").log_offset
    eventually(lambda: "again in 0.1 s]\nready" in processes.logs(process.id, offset=max(offset - 6, 0)).text)
    assert processes.write(process.id, "more").open


def test_a_write_is_made_once_across_a_killed_host_and_needs_no_carriage():
    with Host() as host:
        host.client.computer("dev")
        process = host.cli("start", "-i", "dev", "cat").stdout.strip()
        token, key = host.client.tokens.create("model", computers=["dev"]).token, mint_request_id()

        def write(data):
            with hutch.connect(host.url, token=token) as client:
                return client.get("dev").processes.write(process, data, request_id=key)

        first = write("one\n")
        host.kill()
        with contextlib.closing(sqlite3.connect(host.home / "ledger.db")) as db, db:
            db.execute("UPDATE receipts SET reply = NULL")  # As if it had died before the guest answered.
        host.start()
        assert write("one\n") == first
        refused("request_conflict", write, "other\n")
        assert host.cli("write", "dev", process[-8:], "two").returncode == 0
        assert host.cli("write", "dev", process, "--end", input="three").returncode == 0
        assert "".join(window.text for window in host.client.get("dev").processes.follow(process)) == "one\ntwo\nthree"
        assert write("one\n") == first
