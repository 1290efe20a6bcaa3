"""A guest belongs to one home: a copy leaves it alone, and a move takes it along."""

import contextlib
import os
import sqlite3
import subprocess
import threading

import pytest
from hosts import Host, eventually, run
from vm import cached

import hutch
from hutch.contract import HostUnavailableError, mint_request_id


def forget_place(home):
    """The first release's ledgers do not say where they are."""
    with contextlib.closing(sqlite3.connect(home / "ledger.db", isolation_level=None)) as db:
        db.execute("DELETE FROM meta WHERE key = 'place'")


def start_waiting(computer):
    """A command that ends when /tmp/go appears."""
    request_id = mint_request_id()
    command = "echo ran >> runs; until [ -e /tmp/go ]; do sleep 0.1; done"

    def send(computer=computer):
        return computer.bash(command, request_id=request_id, timeout_ms=600_000)

    threading.Thread(target=send, daemon=True).start()
    eventually(lambda: computer.bash("test -s runs && sync").status == "succeeded")
    return send


@pytest.mark.parametrize(("backend", "released"), [("container", False), ("container", True), (cached.BACKEND, True)])
def test_using_a_copy_leaves_the_original_alone(own_host, backend, released):
    if backend != "container":
        cached.install(own_host)
    computer = own_host.client.computer("dev", backends=[backend])
    run(computer, "echo here > /tmp/mark")
    send = start_waiting(computer)
    spares = eventually(lambda: backend != "container" or list(own_host.home.glob("store/spares/*.json")))
    pids = own_host.guest_pids("dev")
    eventually(lambda: not os.listdir(own_host.home / "store/trash"))  # cp fails if a file goes as it copies.
    copy = Host()
    subprocess.run(["cp", "-a", own_host.home, copy.home], check=True)
    if released:
        forget_place(copy.home)
    with copy:
        assert [info.state for info in copy.client.computers()] == ["asleep"]
        twin = copy.client.get("dev")
        assert send(twin).status == "unknown"
        assert run(twin, "echo copy >> runs; cat runs; ls /tmp") == "ran\ncopy\n"
        twin.delete()
    assert run(computer, "cat /tmp/mark runs; touch /tmp/go") == "here\nran\n"
    assert send().status == "succeeded" and own_host.guest_pids("dev") == pids
    for file in spares if backend == "container" else ():
        assert os.path.exists("/proc/" + file.read_text().split("/")[1])


@pytest.mark.parametrize("released", [False, True])
def test_a_home_that_is_moved_keeps_its_guests(own_host, released):
    run(own_host.client.computer("dev"), "echo here > /tmp/mark")
    own_host.kill()
    moved = Host()
    own_host.home.rename(moved.home)
    if released:
        forget_place(moved.home)
    with moved:
        assert run(moved.client.get("dev"), "cat /tmp/mark") == "here\n"


def path_of_length(folder, length):
    text = str(folder) + ("/" + "d" * 99) * 9
    return text[: length - 1] + "e"


def test_the_longest_path_works_and_a_longer_one_is_named(folder):
    with hutch.Host(path_of_length(folder, 494)) as host, host.computer() as computer:
        assert run(computer, "echo hi") == "hi\n"
    for length in (495, 535):
        with pytest.raises(HostUnavailableError, match="may have 494 bytes") as refused:
            hutch.Host(home := path_of_length(folder, length))
        assert home in refused.value.message and not os.path.exists(home)
