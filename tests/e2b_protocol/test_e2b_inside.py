"""Commands, terminals, files, watches and cells, through the newest Python SDK."""

import base64
import functools
import gzip
import io
import os
import tarfile

import httpx
import pytest
from e2b import (
    CommandExitException,
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    PtySize,
    TimeoutException,
)
from e2b_protocol.pointing import cached
from hosts import eventually

get, post = (functools.partial(send, timeout=60) for send in (httpx.get, httpx.post))


def out(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout


def test_commands_have_e2bs_defaults_and_errors(sandbox):
    sandbox.files.write(".profile", "export FROM_PROFILE=yes")
    assert out(sandbox, "echo $FROM_PROFILE $A; pwd; cat", envs={"A": "é"}, cwd="/tmp") == "yes é\n/tmp\n"
    assert out(sandbox, "whoami; pwd", user="root") == "root\n/root\n"
    with pytest.raises(CommandExitException) as failed:
        sandbox.commands.run("echo out; echo err >&2; exit 124")
    assert (failed.value.exit_code, failed.value.stdout, failed.value.stderr) == (124, "out\n", "err\n")
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        sandbox.commands.run("true", cwd="/nowhere")
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 1000", timeout=1)
    eventually(lambda: sandbox.commands.list() == [])


def test_output_is_whole(sandbox):
    assert out(sandbox, "seq 2000000") == "".join(f"{number}\n" for number in range(1, 2_000_001))


def test_what_a_command_leaves_behind_goes_on(sandbox):
    sandbox.commands.run("mkfifo in; nohup sh -c 'cat in > got' >/dev/null 2>&1 &")
    sandbox.commands.run("echo alive > in")
    eventually(lambda: sandbox.files.exists("got") and sandbox.files.read("got") == "alive\n")


def test_many_background_commands_run_side_by_side(sandbox):
    running = [sandbox.commands.run("cat", background=True, stdin=True) for _ in range(40)]
    assert {each.pid for each in sandbox.commands.list()} == {each.pid for each in running}
    assert out(sandbox, f"kill -0 {running[0].pid} && echo real") == "real\n"
    sandbox.commands.send_stdin(running[0].pid, "fed")
    sandbox.commands.close_stdin(running[0].pid)
    assert running[0].wait().stdout == "fed"
    assert running[1].kill() and not running[1].kill()
    with pytest.raises(CommandExitException) as killed:
        running[1].wait()
    assert (killed.value.exit_code, killed.value.stderr) == (-1, "")


def test_a_terminal(sandbox):
    terminal, shown = sandbox.pty.create(PtySize(24, 80), envs={"A": "given"}), []
    sandbox.pty.resize(terminal.pid, PtySize(30, 111))
    sandbox.pty.send_stdin(terminal.pid, b"echo $A $(whoami) $(stty size); exit\n")
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"given user 30 111" in b"".join(shown)


def test_files(sandbox):
    data, name = os.urandom(3_000_000), 'new folder/naïve "100%".bin'
    assert sandbox.files.write(name, io.BytesIO(data), gzip=True).path == f"/home/user/{name}"
    assert sandbox.files.read(f"~/{name}", format="bytes") == data
    sandbox.files.write_files([{"path": "/tmp/a é", "data": "a\r\n"}, {"path": "b/empty", "data": ""}])
    assert [sandbox.files.read(path) for path in ("/tmp/a é", "b/empty")] == ["a\r\n", ""]
    info = sandbox.files.get_info(name)
    assert (info.type, info.size, info.owner, info.permissions) == (FileType.FILE, len(data), "user", "-rw-r--r--")
    assert sandbox.files.make_dir("b/c") and not sandbox.files.make_dir("b/c")
    sandbox.files.rename("b/empty", "b/c/moved")
    assert [each.path for each in sandbox.files.list("b", depth=2)] == ["/home/user/b/c", "/home/user/b/c/moved"]
    sandbox.files.remove("b")
    assert not sandbox.files.exists("b")
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("b")
    sandbox.files.write("/etc/roots", "", user="root", metadata={"from": "here"})
    info = sandbox.files.get_info("/etc/roots")
    assert (info.owner, info.metadata) == ("root", {"from": "here"})


def test_a_signed_url_does_one_thing_to_one_file_until_it_expires(sandbox):
    assert post(sandbox.upload_url("sent"), files={"file": b"by form"}).status_code == 200
    assert post(sandbox.upload_url("own"), files={"file": b""}, auth=("root", "")).status_code == 200
    assert sandbox.files.get_info("/home/user/own").owner == "user"
    url = sandbox.download_url("sent", use_signature_expiration=600)
    assert get(url).text == "by form"
    assert post(url, files={"file": b"other"}).status_code == 401
    assert get(url.replace("path=sent", "path=.profile")).status_code == 401
    assert get(sandbox.download_url("sent", use_signature_expiration=-10)).status_code == 401


def test_all_members_of_a_gzip_body_are_written(sandbox):
    body, zipped = gzip.compress(b"a" * 3_000_000) + gzip.compress(b"b"), {"Content-Encoding": "gzip"}
    assert post(sandbox.upload_url("joined"), content=body, headers=zipped).status_code == 200
    assert post(sandbox.upload_url("joined"), content=body + b"more", headers=zipped).status_code == 400
    assert out(sandbox, "wc -c < joined; tail -c 2 joined") == "3000001\nab"


@pytest.mark.parametrize("header", [b"no colon", b"A: " + b"a" * 99_999], ids=["malformed", "long"])
def test_a_form_with_a_bad_header_is_its_senders_fault(sandbox, header):
    form, kind = b"--b\r\n%b\r\n\r\nx\r\n--b--\r\n" % header, {"Content-Type": "multipart/form-data; boundary=b"}
    reply = post(sandbox.upload_url("a"), content=form, headers=kind)
    assert reply.status_code == 400 and "malformed" in reply.text


def test_a_watch(sandbox):
    sandbox.files.make_dir("watched/deep")
    watch, seen = sandbox.files.watch_dir("watched", recursive=True), set()
    sandbox.files.write("watched/deep/a", "text")
    sandbox.commands.run("rm watched/deep/a")
    wanted = {("deep/a", kind) for kind in (FilesystemEventType.WRITE, FilesystemEventType.REMOVE)}
    eventually(lambda: seen.update((event.name, event.type) for event in watch.get_new_events()) or seen >= wanted)
    watch.stop()


def test_cells_keep_state_in_contexts_and_stream(sandbox):
    lines = []
    ran = sandbox.run_code("x = 'one'; print('a\\u2028b'); x", on_stdout=lambda message: lines.append(message.line))
    assert (ran.text, "".join(lines), ran.execution_count) == ("one", "a\u2028b\n", 1)
    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    assert sandbox.run_code("import os; [os.getcwd(), os.getenv('A')]", context=context, envs={"A": "b"}).results[
        0
    ].json == ["/tmp", "b"]
    sandbox.restart_code_context(context)
    assert sandbox.run_code("os", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    assert context.id not in [each.id for each in sandbox.list_code_contexts()]
    with pytest.raises(TimeoutException):
        sandbox.run_code("import time; time.sleep(1000)", timeout=1)
    assert sandbox.run_code("x").text == "one"
    assert sandbox.run_code("await Promise.resolve(6 * 7)", language="js").text == "42"
    assert sandbox.run_code("echo $HOME", language="bash").logs.stdout == ["/home/user\n"]


def test_tables_pictures_and_charts(sandbox):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name in ("e2b-charts", "e2b-charts-itself"):
            archive.add(cached(name), ".")
    sandbox.files.write("charts.tar", packed.getvalue())
    sandbox.commands.run('site=$(python3 -m site --user-site); mkdir -p "$site" && tar -xf charts.tar -C "$site"')
    (table,) = sandbox.run_code("import pandas; pandas.DataFrame({'a': [1, 2]})").results
    assert table.data == {"a": [1, 2]} and "<table" in table.html
    ran = sandbox.run_code("import matplotlib.pyplot as p; p.bar(['x', 'y'], [3, 4]); p.title('Two'); p.show()")
    (figure,) = ran.results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert (figure.chart.title, [(bar.label, bar.value) for bar in figure.chart.elements]) == (
        "Two", [("x", 3), ("y", 4)],
    )  # fmt: skip
