"""Previews and terminals on an attached machine that loses its connection."""

from hosts import eventually, free_port
from local.attached import Attached, Line
from previews.visitors import APP, Visitor, read_until


def test_a_preview_waits_for_it_and_a_viewer_goes_on_where_it_was(host, computer):
    computer.files.write("app.py", APP)
    with Line(host) as line, Attached(host, computer, env=line.env) as attached:
        port = free_port()
        computer.processes.start(f"python3 app.py 127.0.0.1 {port}", port=port, backend=attached.id)
        visitor = Visitor(computer.ports.preview(port))
        eventually(lambda: visitor.get().status == 200)
        near = computer.terminals.open()
        far = computer.terminals.open("printf one; until [ -e go ]; do sleep 0.05; done; echo two", backend=attached.id)
        with computer.terminals.attach(far.id) as viewer:
            assert read_until(viewer, b"one") == b"one"
            with line.broken(attached):
                (attached.folder / "go").touch()
                page = visitor.get()
                assert page.status == 503 and b"cannot be reached" in page.data
                assert [terminal.id for terminal in computer.terminals.list().terminals] == [near.id]
            assert (b"".join(viewer), viewer.exit_code) == (b"two\r\n", 0)
        assert visitor.get("/home").data == b"home"
