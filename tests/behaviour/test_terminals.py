import re

from hosts import eventually, run
from previews.visitors import read_until

# Typed text is echoed, so what is waited for is always computed: `$((6*7))` is only ever 42 in the output.


def test_a_shell_has_a_real_terminal_with_size_signals_and_an_exit_code(computer):
    terminal = computer.terminals.open(columns=91, rows=17)
    with computer.terminals.attach(terminal.id) as viewer:
        viewer.write("stty size; pwd\r")
        read_until(viewer, rb"17 91\r\n.*workspace\r\n")

        viewer.write("sh -c 'trap \"stty size; exit\" WINCH; echo $((6*7)); while :; do sleep 0.1; done'\r")
        read_until(viewer, rb"42\r\n")
        viewer.resize(120, 40)
        read_until(viewer, rb"40 120\r\n")

        for interrupt, code in ((lambda: viewer.write("\x03"), 130), (lambda: viewer.signal("SIGTERM"), 143)):
            viewer.write("sh -c 'echo $((6*7)); exec sleep 600'\r")
            read_until(viewer, rb"42\r\n")
            interrupt()
            read_until(viewer, rb"workspace[$#] ")
            viewer.write("echo code=$?\r")
            read_until(viewer, b"code=%d" % code)

        viewer.write("echo made > file; exit 7\r")
        assert b"exit" in b"".join(viewer)
        assert viewer.exit_code == 7
    assert computer.files.read("file").content == "made\n"
    (listed,) = computer.terminals.list().terminals
    assert (listed.state, listed.exit_code, listed.columns, listed.rows) == ("exited", 7, 120, 40)


def test_detaching_while_lines_print_shows_each_line_once_and_no_query(computer):
    terminal = computer.terminals.open()
    with computer.terminals.attach(terminal.id) as first:
        first.write(
            "mark=same; echo pid=$$; for n in $(seq 200); do printf '<%s>\\033[6n\\033]11;?\\a\\n' $n; "
            "[ $n = 100 ] && until [ -e /tmp/hutch-go-$$ ]; do sleep 0.05; done; done; rm /tmp/hutch-go-$$\r"
        )
        before = read_until(first, rb"<100>\x1b\[6n\x1b\]11;\?\x07\r\n")
    pid = re.search(rb"pid=(\d+)", before)[1].decode()
    run(computer, f": > /tmp/hutch-go-{pid}; while [ -e /tmp/hutch-go-{pid} ]; do sleep 0.05; done")
    lines = [b"%d" % n for n in range(1, 201)]

    with computer.terminals.attach(terminal.id, offset=first.offset) as resumed:
        after = read_until(resumed, b"<200>")
    assert re.findall(rb"<(\d+)>", before + after) == lines

    with computer.terminals.attach(terminal.id) as fresh:
        fresh.write("echo $mark shell\r")
        replay = read_until(fresh, b"same shell")
    assert re.findall(rb"<(\d+)>", replay) == lines
    assert b"\x1b[6n" not in replay and b"\x1b]11;?" not in replay

    assert computer.terminals.close(terminal.id).state == "exited"
    eventually(lambda: computer.bash(f"kill -0 {pid}").status == "failed")


def test_a_terminal_sees_what_a_command_and_a_process_see(place):
    show = 'echo "<$(command -v tool) $HOME $(locale charmap) $GREETING>"'
    with place.computer(env={"PATH": "tools:/usr/bin:/bin", "GREETING": "hé"}) as computer:
        run(computer, "mkdir tools; echo > tools/tool; chmod +x tools/tool")
        expected = run(computer, show).strip()
        assert "tools/tool" in expected and expected.endswith("hé>")
        process = computer.processes.start(show)
        computer.processes.wait(process.id, timeout_ms=60_000)
        assert computer.processes.logs(process.id).text.strip() == expected
        with computer.terminals.attach(computer.terminals.open().id) as viewer:
            viewer.write(f"{show}; exit\r")
            assert expected.encode() in b"".join(viewer)
