"""A sandbox's life, through the newest Python SDK."""

import concurrent.futures
import contextlib
import datetime
import os
import socket
import sqlite3
from pathlib import Path

import pytest
from e2b import (
    AuthenticationException,
    NotFoundException,
    Sandbox,
    SandboxException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
    Volume,
)
from e2b_protocol.pointing import ask, key, point_at, visit
from hosts import eventually
from websockets.sync.client import connect

APP = (Path(__file__).parents[1] / "previews/app.py").read_text()


def out(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout


def serve(sandbox):
    """Start the app, and return its port."""
    sandbox.files.write("app.py", APP)
    running = sandbox.commands.run("python3 app.py 127.0.0.1 0", background=True)
    port = int(next(iter(running))[0])
    running.disconnect()
    return port


def test_a_sandbox_is_a_computer(e2b_host):
    sandbox = Sandbox.create(metadata={"a b": "c&d=é"}, envs={"GIVEN": "it's"}, timeout=600)
    assert sandbox.sandbox_id in e2b_host.cli("ls").stdout
    assert out(sandbox, "whoami; pwd; sudo whoami; echo $GIVEN $E2B_SANDBOX_ID") == (
        f"user\n/home/user\nroot\nit's {sandbox.sandbox_id}\n"
    )
    info = sandbox.get_info()
    assert (info.state, info.metadata, info.template_id) == (SandboxState.RUNNING, {"a b": "c&d=é"}, "base")
    assert info.end_at - info.started_at >= datetime.timedelta(seconds=600)
    (reading,) = sandbox.get_metrics()
    assert 0 < reading.mem_used < reading.mem_total and reading.cpu_count == info.cpu_count

    assert sandbox.kill() and not sandbox.kill() and not sandbox.is_running()
    assert sandbox.sandbox_id not in e2b_host.cli("ls").stdout
    with pytest.raises(TimeoutException):
        sandbox.commands.run("true")
    with pytest.raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id)


def test_lists_have_filters_and_pages():
    metadata = {"run": f"{os.urandom(4).hex()} &=%2F"}
    made = [Sandbox.create(metadata=metadata) for _ in range(3)]
    made[1].pause()
    pages, found = Sandbox.list(SandboxQuery(metadata=metadata), limit=2), []
    while pages.has_next:
        found.append([each.sandbox_id for each in pages.next_items()])
    assert found == [[made[2].sandbox_id, made[1].sandbox_id], [made[0].sandbox_id]]
    paused = Sandbox.list(SandboxQuery(metadata=metadata, state=[SandboxState.PAUSED])).next_items()
    assert [each.sandbox_id for each in paused] == [made[1].sandbox_id]
    assert all(sandbox.kill() for sandbox in made)


def test_a_pause_keeps_processes_unless_it_is_of_files_alone(sandbox):
    sandbox.files.write("note", "kept")
    pid = sandbox.commands.run("sleep 1000", background=True, timeout=0).pid
    assert sandbox.pause() and not sandbox.pause() and not sandbox.is_running()
    with pytest.raises(TimeoutException):
        sandbox.files.read("note")
    assert [each.pid for each in sandbox.connect().commands.list()] == [pid]
    sandbox.pause(keep_memory=False)
    assert sandbox.connect().commands.list() == []
    assert sandbox.files.read("note") == "kept"


def test_at_its_timeout_a_sandbox_is_killed_or_paused_and_traffic_may_resume_it(access, sandbox):
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as lasting:
        port = serve(lasting)
        sandbox.set_timeout(1)
        lasting.set_timeout(1)
        eventually(lambda: lasting.get_info().state == SandboxState.PAUSED and not sandbox.is_running())
        assert visit(access, lasting.get_host(port), "/home").text == "home"
        assert lasting.get_info().state == SandboxState.RUNNING
    with pytest.raises(NotFoundException):
        sandbox.get_info()


def test_a_sandbox_that_is_being_killed_at_its_timeout_is_gone_and_not_paused(e2b_host, sandbox):
    with contextlib.closing(sqlite3.connect(e2b_host.home / "ledger.db", timeout=60)) as db:
        sandbox.set_timeout(2)
        db.execute("BEGIN IMMEDIATE")  # The deletion waits for this.
        eventually(lambda: not sandbox.is_running())
        assert sandbox.sandbox_id not in [each.sandbox_id for each in Sandbox.list().next_items()]
        with pytest.raises(NotFoundException):
            sandbox.get_info()
    sandbox.kill()
    assert not e2b_host.query("SELECT 1 FROM computers WHERE name = ?", sandbox.sandbox_id)


def test_snapshots_and_forks_have_the_files_and_go_their_own_way(sandbox):
    sandbox.files.write("note", "first")
    snapshot = sandbox.create_snapshot(name="Saved_Once")
    sandbox.files.write("note", "second")
    assert [each.snapshot_id for each in sandbox.list_snapshots().next_items()] == [snapshot.snapshot_id]
    for template in (snapshot.snapshot_id, "Saved_Once"):
        with Sandbox.create(template) as restored:
            assert out(restored, "cat note; stat -c %U note; echo $E2B_SANDBOX_ID") == (
                f"firstuser\n{restored.sandbox_id}\n"
            )
    one, other = sandbox.fork(count=2)
    with one, other:
        one.files.write("note", "third")
        assert [each.files.read("note") for each in (sandbox, one, other)] == ["second", "third", "second"]
    assert Sandbox.delete_snapshot(snapshot.snapshot_id) and not Sandbox.delete_snapshot(snapshot.snapshot_id)
    with pytest.raises(SandboxException, match="was not found"):
        Sandbox.create("Saved_Once")


def test_get_host_reaches_any_port_also_with_websockets(access, sandbox):
    assert visit(access, sandbox.get_host(9)).status_code == 502
    name = sandbox.get_host(serve(sandbox))
    assert visit(access, name, "/home").text == "home"
    assert ask("GET", "/home", {"Host": name}).text == "home"
    stream = socket.create_connection(("127.0.0.1", int(name.rpartition(":")[2])))
    with connect(f"ws://{name}/socket", sock=stream, subprotocols=["echo"]) as websocket:
        websocket.send("back")
        assert [websocket.recv(), websocket.recv()] == ["hello", "back"]


def test_curl_and_requests_trust_a_port_under_e2b_run(e2b_host, sandbox):
    url = f"https://{sandbox.get_host(serve(sandbox))}/home"
    script = 'curl -sS "$0" && curl -sS --cacert "$REQUESTS_CA_BUNDLE" "$0"'
    done = e2b_host.cli("e2b", "run", "--", "sh", "-c", script, url)
    assert (done.returncode, done.stdout) == (0, "homehome"), done.stderr


def test_a_port_can_need_the_traffic_token(access, sandbox):
    with Sandbox.create(network={"allow_public_traffic": False}) as closed:
        name = closed.get_host(serve(closed))
        for token, status in ("", 403), (sandbox.traffic_access_token, 403), (closed.traffic_access_token, 200):
            assert visit(access, name, "/home", {"E2B-Traffic-Access-Token": token}).status_code == status


INSIDE = [
    "GET /health", "GET /files?path=/etc/passwd", "POST /files?path=/tmp/x", "POST /execute", "GET /contexts",
    "POST /contexts", "DELETE /contexts/python", "POST /contexts/python/restart",
    *(f"POST /process.Process/{name}" for name in (
        "Start", "Connect", "List", "SendInput", "StreamInput", "CloseStdin", "SendSignal", "Update")),
    *(f"POST /filesystem.Filesystem/{name}" for name in (
        "Stat", "ListDir", "MakeDir", "Move", "Remove", "WatchDir", "CreateWatcher", "GetWatcherEvents",
        "RemoveWatcher")),
]  # fmt: skip


def test_every_route_checks_its_credential(e2b_host, sandbox):
    with Sandbox.create() as other:
        others = {"X-Access-Token": other._envd_access_token, "E2B-Traffic-Access-Token": other.traffic_access_token}
        for route in INSIDE:
            for headers in ({}, key(), others):
                assert ask(*route.split(), {"E2b-Sandbox-Id": sandbox.sandbox_id, **headers}).status_code == 401, route
        for route in ("POST /v2/sandboxes", f"DELETE /sandboxes/{other.sandbox_id}", "GET /secrets", "GET /volumes"):
            for headers in ({}, others, {"X-API-KEY": other._envd_access_token}):
                assert ask(*route.split(), headers).status_code == 401, route
    visitor = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    for route in (route for route in INSIDE if "/contexts" not in route and "/health" not in route):
        assert ask(*route.split(), visitor, json={"code": "1"}).status_code == 401, route
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    with e2b_host.client.computer() as computer:
        assert ask("DELETE", f"/sandboxes/{computer.name}", key()).status_code == 404
    assert e2b_host.http("GET", "/v1/computers", token=os.environ["E2B_API_KEY"])[0] == 401


def test_unknown_keys_are_ignored_and_a_create_that_is_sent_again_makes_one_sandbox():
    def create(_):
        return ask("POST", "/v2/sandboxes", key() | {"Idempotency-Key": "one"}, json={"templateID": "base", "new": 1})

    with concurrent.futures.ThreadPoolExecutor() as threads:
        (made,) = {reply.json()["sandboxID"] for reply in threads.map(create, range(3))}
    assert Sandbox.kill(made)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/sandboxes/ID/snapshots", {"memory": True}, "no memory"),
        ("/sandboxes/ID/fork", {"memory": True}, "no memory"),
        ("/sandboxes", {"templateID": "base", "network": {"exposeLocalhostPorts": False}}, "exposeLocalhostPorts"),
        ("/sandboxes/ID/connect", {"memoryMB": 129}, "keeps its size"),
        ("/sandboxes/ID/timeout", {"timeout": "soon"}, "timeout"),
        ("/sandboxes", {"templateID": "base", "iam": {"tokens": {"a": {}}}}, "iam"),
        ("/sandboxes", {"templateID": "base", "network": {"dnsServers": ["192.0.2.1"]}}, "dnsServers"),
        ("/sandboxes", {"templateID": "base", "network": {"allowOut": ["no such"]}}, "no such"),
        ("/sandboxes", {"templateID": "base", "envVars": {"A=B": "c"}}, "A=B"),
        ("/sandboxes", {"templateID": "base", "volumeMounts": [{"name": "v", "path": "relative"}]}, "absolute"),
    ],
)
def test_what_cannot_be_given_is_refused_by_name(e2b_host, sandbox, path, body, words):
    before = e2b_host.query("SELECT name FROM computers WHERE name NOT LIKE 'e2b-%'")
    reply = ask("POST", path.replace("ID", sandbox.sandbox_id), key(), json=body)
    assert (reply.status_code, reply.json()["code"]) == (400, 400) and words in reply.json()["message"]
    assert set(e2b_host.query("SELECT name FROM computers WHERE name NOT LIKE 'e2b-%'")) <= set(before)


def test_all_goes_on_after_the_host_is_killed(own_host, monkeypatch):
    from e2b_code_interpreter import Sandbox

    before = point_at(own_host, monkeypatch)
    sandbox, paused, doomed, unfinished = (Sandbox.create(timeout=900) for _ in range(4))
    pid = sandbox.commands.run("read line; echo got $line", background=True, stdin=True, timeout=0).pid
    sandbox.run_code("kept = 42")
    name, end = sandbox.get_host(serve(sandbox)), sandbox.get_info().end_at
    volume = Volume.create("kept")
    paused.pause()
    doomed.set_timeout(2)
    own_host.kill()
    with sqlite3.connect(own_host.home / "ledger.db") as ledger:  # As if the kill had come in the middle of a create.
        ledger.execute(
            "DELETE FROM e2b_sandboxes WHERE computer = (SELECT id FROM computers WHERE name = ?)",
            [unfinished.sandbox_id],
        )
    ledger.close()
    own_host.start()

    assert not own_host.client.volumes.list()[0].computers
    assert sandbox.get_info().end_at == end
    assert sandbox.run_code("kept").text == "42"
    assert visit(before, name, "/home").text == "home"
    assert "read line" in next(each for each in sandbox.commands.list() if each.pid == pid).args[-1]
    followed = sandbox.commands.connect(pid)
    sandbox.commands.send_stdin(pid, "it\n")
    assert followed.wait().stdout == "got it\n"
    assert not paused.is_running() and out(paused.connect(), "echo back") == "back\n"
    eventually(lambda: {name for (name,) in own_host.query("SELECT name FROM computers")} == {
        sandbox.sandbox_id, paused.sandbox_id,
    })  # fmt: skip
    assert own_host.client.serve_e2b() == before
    assert volume.list("/") == []
