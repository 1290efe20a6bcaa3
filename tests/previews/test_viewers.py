"""Terminals and their viewers, beyond what the behaviour suite holds."""

import contextlib
import hashlib
import json
import random
import re
import threading

import pytest
from hosts import Host, eventually, run
from previews.visitors import read_until
from websockets.sync.client import connect

import hutch
from hutch import contract

ASKS = "stty raw -echo; echo ready; while head -c 1 >/dev/null; do printf 'a\\033[6nb\\n'; done"


def attached(computer, command=None):
    return computer.terminals.attach(computer.terminals.open(command).id)


def test_viewers_share_a_terminal_and_only_the_last_to_type_is_asked_to_answer(computer):
    terminal = computer.terminals.open(ASKS)
    with computer.terminals.attach(terminal.id) as one, computer.terminals.attach(terminal.id) as other:
        assert read_until(one, b"ready\n") == read_until(other, b"ready\n")
        assert computer.terminals.list().terminals[0].viewers == 2
        for typist, watcher in ((one, other), (other, one)):
            typist.write("x")
            assert (read_until(typist, b"b\n"), read_until(watcher, b"b\n")) == (b"a\x1b[6nb\n", b"ab\n")
            assert typist.offset == watcher.offset
    eventually(lambda: computer.terminals.list().terminals[0].viewers == 0)


def test_a_lone_viewer_misses_nothing_and_a_late_one_starts_at_a_line(computer):
    terminal = computer.terminals.open("stty -echo -opost; echo ready; read; seq 1000000")
    with computer.terminals.attach(terminal.id) as viewer:
        read_until(viewer, b"ready\n")
        viewer.write("\r")
        whole = b"".join(viewer)
    assert whole.split() == [b"%d" % n for n in range(1, 1_000_001)]
    with computer.terminals.attach(terminal.id) as late:
        kept = b"".join(late)
    assert whole.endswith(b"\n" + kept) and 1_000_000 < len(kept) <= 1024 * 1024
    assert (late.offset, late.exit_code) == (viewer.offset, 0)


def test_a_program_is_told_to_draw_again_for_a_viewer_who_missed_some_of_it(computer):
    terminal = computer.terminals.open("trap 'echo drawn' WINCH; seq 300000; while :; do sleep 0.05; done")
    with computer.terminals.attach(terminal.id) as first:
        read_until(first, b"300000")
        with computer.terminals.attach(terminal.id) as late:
            read_until(late, b"drawn")


def test_a_viewer_that_stops_reading_holds_up_no_other(computer):
    terminal = computer.terminals.open("read; head -c 40000000 /dev/zero; echo end")
    with computer.terminals.attach(terminal.id), computer.terminals.attach(terminal.id) as reading:
        reading.write("\r")
        assert sum(data.count(0) for data in reading) == 40_000_000


def test_a_paste_larger_than_every_buffer_arrives_whole(computer):
    paste = random.Random(0).randbytes(6_000_000)
    wait = "until [ -e go ]; do sleep 0.05; done"
    with attached(computer, f"stty raw -echo; echo ready; {wait}; head -c {len(paste)} | sha256sum") as viewer:
        read_until(viewer, b"ready")
        viewer.write(paste[:4_000_000])
        rest = threading.Thread(target=viewer.write, args=[paste[4_000_000:]])
        rest.start()
        run(computer, "touch go")
        rest.join()
        assert hashlib.sha256(paste).hexdigest().encode() in b"".join(viewer)


def test_a_signal_gets_past_input_that_the_program_does_not_read(computer):
    with attached(computer, "stty raw -echo; echo ready; exec sleep 600") as viewer:
        read_until(viewer, b"ready")
        viewer.write(b"x" * 500_000)
        viewer.signal("SIGKILL")
        assert (b"".join(viewer).strip(), viewer.exit_code) == (b"", 137)


def test_ctrl_c_works_when_the_host_ignores_it_and_a_viewer_outlasts_the_host_s_crash():
    with Host(prefix=["sh", "-c", 'trap "" INT QUIT HUP; exec "$@"', "sh"]) as host:
        computer = host.client.computer("dev")
        with attached(computer) as viewer:
            viewer.write("sh -c 'n=0; while echo \"<$((n+=1))>\"; do sleep 0.01; done'\r")
            seen = read_until(viewer, b"<3>")
            host.restart()
            eventually(lambda: computer.terminals.list().terminals[0].viewers == 1)
            eventually(lambda: _typed(viewer, "\x03"))
            seen += read_until(viewer, rb"workspace\$ ")
            viewer.write("echo code=$?\r")
            read_until(viewer, b"code=130")
        numbers = list(map(int, re.findall(rb"<(\d+)>", seen)))
        assert numbers == list(range(1, len(numbers) + 1)) and len(numbers) > 4


def _typed(viewer, keys):
    with contextlib.suppress(contract.HostUnavailableError):
        viewer.write(keys)
        return True


def test_a_terminal_keeps_its_computer_awake_and_a_sleep_ends_it_with_no_exit_code(client):
    with client.computer(idle_seconds=1) as computer, client.computer(idle_seconds=3) as clock:
        terminal = computer.terminals.open()
        clock.wake()
        eventually(lambda: clock.info().state == "asleep")
        with computer.terminals.attach(terminal.id) as viewer:
            read_until(viewer, rb"\$ ")
            computer.sleep()
            b"".join(viewer)
            assert viewer.exit_code is None
        assert computer.terminals.list().terminals == []
        with pytest.raises(contract.NotFoundError):
            computer.terminals.attach(terminal.id)
        assert computer.info().state == "asleep"


def test_closing_ends_all_that_was_started_and_leaves_no_descriptor(host, computer):
    def descriptors():
        return run(computer, "ls /dev/pts")

    before = descriptors()
    terminal = computer.terminals.open()
    with computer.terminals.attach(terminal.id) as viewer:
        viewer.write("setsid sh -c 'trap \"\" HUP TERM; echo $((6*7)); exec sleep 987' &\r")
        read_until(viewer, b"42\r\n")
        closed = computer.terminals.close(terminal.id)
        b"".join(viewer)
    assert closed.exit_code == viewer.exit_code == computer.terminals.close(terminal.id).exit_code == 129
    assert computer.bash("pgrep sleep").status == "failed"
    assert descriptors() == before


def test_the_limits_on_terminals_and_viewers(computer):
    for _ in range(contract.MAX_TERMINALS + 3):
        with attached(computer, "true") as viewer:
            b"".join(viewer)
    running = [computer.terminals.open("exec sleep 600") for _ in range(contract.MAX_TERMINALS)]
    assert len(computer.terminals.list().terminals) == 2 * contract.MAX_TERMINALS
    with pytest.raises(contract.ComputerProcessLimitError, match="Close one"):
        computer.terminals.open()
    with contextlib.ExitStack() as stack:
        for _ in range(contract.MAX_TERMINAL_VIEWERS):
            stack.enter_context(computer.terminals.attach(running[0].id))
        with pytest.raises(contract.ComputerProcessLimitError, match="Detach one"):
            computer.terminals.attach(running[0].id)


def test_bad_input_is_refused_and_loses_nothing(computer):
    with pytest.raises(contract.InvalidRequestError, match="/workspace/absent"):
        computer.terminals.open(cwd="absent")
    assert computer.terminals.list().terminals == []
    terminal = computer.terminals.open("cat")
    with pytest.raises(contract.InvalidRequestError, match="offset"):
        computer.terminals.attach(terminal.id, offset=1)
    with computer.terminals.attach(terminal.id) as viewer:
        for refused in (lambda: viewer.resize(0, 24), lambda: viewer.signal("SIGNOPE")):
            with pytest.raises(contract.InvalidRequestError):
                refused()
        with pytest.raises(TimeoutError):
            viewer.read(timeout_ms=10)
        viewer.write("é\x7fa\r\x04")  # Backspace takes both bytes of the é.
        assert b"".join(viewer).endswith(b"\r\na\r\n")
        with pytest.raises(contract.ConflictError):
            viewer.write("late")


def test_the_websocket_speaks_the_documented_messages(host, computer):
    terminal = computer.terminals.open("stty -echo; printf ready; read; stty size; exit 3")
    url = f"ws://127.0.0.1:{host.port}/v1/computers/{computer.name}/terminals.attach?id={terminal.id}"
    with connect(url, additional_headers={"Authorization": f"Bearer {host.token}"}) as websocket:
        assert json.loads(websocket.recv(60)) == {"type": "offset", "offset": 0}
        assert websocket.recv(60) == b"ready"
        for bad in ("keys", '{"type": "resize", "columns": 1}', '{"type": "other"}'):
            websocket.send(bad)
            refusal = json.loads(websocket.recv(60))
            assert (refusal["type"], refusal["code"]) == ("error", "invalid_request")
        websocket.send('{"type": "resize", "columns": 50, "rows": 5}')
        websocket.send(b"\r")
        *output, last = websocket
    assert (b"".join(output), json.loads(last)) == (b"5 50\r\n", {"type": "exit", "exitCode": 3})


async def test_the_async_client_has_the_same_shape(host):
    async with hutch.connect_async(home=host.home) as client, client.computer() as computer:
        terminal = await computer.terminals.open("read line; echo got $line")
        async with await computer.terminals.attach(terminal.id) as viewer:
            with pytest.raises(TimeoutError):
                await viewer.read(timeout_ms=10)
            await viewer.write("it\r")
            assert b"".join([data async for data in viewer]) == b"it\r\ngot it\r\n"
        assert viewer.exit_code == 0


def test_an_embedded_host_has_terminals(folder):
    with hutch.Host(folder / "home") as host, host.computer() as computer:
        with attached(computer) as viewer:
            viewer.write("echo $((6*7))\r")
            read_until(viewer, b"42\r\n")
        assert viewer.read() == b""
        eventually(lambda: computer.terminals.list().terminals[0].viewers == 0)
