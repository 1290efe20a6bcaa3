"""Today's code takes over from a release's host that was killed, in a home with every kind of record."""

import contextlib
import json
import os
import signal
import sys

import msgspec
import pytest
from hosts import Host, eventually, run
from images import samples
from local.attached import Attached
from previews.visitors import Visitor, read_until
from release.versions import VersionedHost
from snapshots.trees import sh
from vm import cached

from hutch.contract import BackendUnavailableError, ComputerProcessNotFoundError, Preview

pytestmark = pytest.mark.timeout(900)
DISK = "cat link ~/home; stat -c %a 'é file'; ls"
SAVED = "before\nhome\n750\ngone\nlink\né file\n"


def replay(computer, request):
    """The reply, as JSON, to a request that the release's SDK has sent before."""
    return as_json(computer.call(request["operation"], request["input"], request_id=request["key"]))


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def without_new_keys(now, then):
    """A reply may gain keys between releases."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_new_keys(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [without_new_keys(*pair) for pair in zip(now, then, strict=True)]
    return now


def runs(computer):
    return sorted(computer.files.read("runs").content.split())


@pytest.mark.parametrize("ordinary_user", [False, True], ids=["own-user-with-vms", "ordinary-user"])
def test_its_home_opens_whole_and_its_guests_are_adopted(release, ordinary_user):
    """One test of many steps, since filling a home is slow and each xdist worker would do it again."""
    vms = [] if ordinary_user else [cached.BACKEND]
    host = VersionedHost(ordinary_user=ordinary_user)
    host.python = release
    assert host.program("lend", "echo $LENT; sleep 1000") == []
    with host, contextlib.ExitStack() as stack:
        if vms:
            cached.install(host)
        attached = stack.enter_context(Attached(host, host.client.computer("synced")))
        attached.run("echo one > file; head -c 2000000 /dev/zero > large")
        samples.layout(host.folder / "layout", samples.tar(*samples.busybox(), samples.entry("mark", b"here")))
        made = host.program("fill", *vms)
        eventually(lambda: attached.run("echo scanned") and host.query("SELECT 1 FROM large_files"))
        told = host.program("describe")
        begun = host.program("crash", "container", *vms)
        assert host.process.wait(30) == -signal.SIGKILL
        host.kill_guest("lost")
        guests = {backend: host.guest_pids(f"busy-{backend}") for backend in ("container", *vms)}
        tables = [name for (name,) in host.query("SELECT name FROM sqlite_master WHERE type = 'table'")]
        assert [name for name in tables if not host.query(f"SELECT 1 FROM {name} LIMIT 1")] == []

        host.python = sys.executable
        host.start()
        now = host.program("describe")
        assert set(now.pop("names")) == {*told.pop("names"), "lost", "torn", *(f"busy-{name}" for name in guests)}
        assert without_new_keys(now, told) == told
        for backend, pids in guests.items():
            check_users_are_refused(host.client.get(f"busy-{backend}"))
            check_adopted(host, host.client.get(f"busy-{backend}"), begun[backend], pids)
        check_lost(host.client.get("lost"), begun["lost"])
        check_torn(host.client.get("torn"), begun["patch"])
        check_records(host, made)
        check_forgotten(host.client.get("forgotten"), **made["forgotten"])
        check_attached(attached)
        for name in made["snapshots"]:
            check_disks(host.client, name)
        check_exports(host.folder, made, ordinary_user)
        stack.close()

        (process,) = (lent := host.client.get("lent")).processes.list().processes
        assert (process.state, lent.processes.logs(process.id).text) == ("running", "value\n")
        host.kill(signal.SIGTERM)
        assert host.program("lend") == [["process", {"user": "é"}, "reconstructed"]]


def check_users_are_refused(computer):
    """An adopted guest would pass over `user`, and act as root."""
    for attempt in (
        lambda: computer.bash("touch as-root", user="nobody"),
        lambda: computer.processes.start("touch as-root", user="nobody"),
        lambda: computer.terminals.open("touch as-root", user="nobody"),
        lambda: computer.files.as_user("nobody").write("as-root", ""),
        lambda: computer.files.as_user("nobody").patch("--- /dev/null\n+++ b/as-root\n@@ -0,0 +1 @@\n+a\n"),
    ):
        with pytest.raises(BackendUnavailableError, match="older Hutch"):
            attempt()
    assert computer.bash("test ! -e as-root", user="root", timeout_ms=60_000).status == "succeeded"


def check_adopted(host, computer, begun, pids):
    """The guest is still the release's, so this also holds today's host to the release's side of the channel."""
    files, key = computer.files, begun["command"]["key"]
    assert (computer.commands.status(key).status, computer.processes.get(begun["server"]).state) == ("running",) * 2
    files.write("go", "")
    result = replay(computer, begun["command"])
    assert (result["status"], result["output"]["stdout"]) == ("succeeded", "before\nafter\n")
    assert run(computer, "cat; echo $A", stdin="in\n", env={"A": "b"}) == "in\nb\n"

    files.write("d/page", "one\n")
    snapshot = computer.snapshots.create()
    files.edit("d/page", "one", "two")
    assert files.patch("*** Begin Patch\n*** Update File: d/page\n@@\n+three\n*** End Patch").exit_code == 0
    assert [match.line for match in files.grep("d", "three").matches] == [2]
    assert len(files.glob("d", "*").matches) == len(files.list("d").entries) == 1
    for ask in (
        lambda: next(files.watch()),
        lambda: files.read_lines("d/page"),
        lambda: files.glob("d", "*", gitignore=True),
        lambda: files.grep("d", "two", include="!page"),
        lambda: files.grep("d", "two", context=1),
        lambda: files.grep("d", "two", output="counts"),
        lambda: computer.processes.start("cat", terminal=True),
        lambda: computer.processes.write(begun["server"], "x"),
    ):
        with pytest.raises(BackendUnavailableError, match="older Hutch"):
            ask()
    files.download("d", copy := host.folder / computer.name)
    files.upload(copy, "back")
    files.move("back/page", "moved")
    assert files.remove("back").removed and files.read_all("moved") == b"two\nthree\n"
    with computer.snapshots.fork(snapshot=snapshot.id) as fork:
        assert fork.files.read("d/page").content == "one\n"
    assert b"-one\n+two\n" in computer.snapshots.patch(snapshot, "d")

    for preview in (msgspec.convert(begun["preview"], Preview), computer.ports.preview(3000)):
        assert Visitor(preview).get("/d/page").data == b"two\nthree\n"
    with computer.terminals.attach(begun["terminal"]) as viewer:
        viewer.write("keys\r")
        assert b"ready" in read_until(viewer, b"got keys")
    with computer.terminals.attach(computer.terminals.open("echo new; exit 7").id) as viewer:
        assert (b"".join(viewer), viewer.exit_code) == (b"new\r\n", 7)
    assert computer.processes.logs(begun["server"]).text.startswith("serving\n")
    assert computer.processes.kill(begun["server"]).signalled and computer.limits.usage().state == "awake"

    assert (host.guest_pids(computer.name), computer.call("losses.count").guests) == (pids, 0)
    computer.sleep()
    eventually(lambda: not os.path.exists(f"/proc/{pids[0]}/fd/0"))
    assert runs(computer) == ["command", "process", "terminal"]


def check_lost(computer, begun):
    assert replay(computer, begun["command"])["status"] == "unknown"
    assert [record.reason for record in computer.commands.list().commands] == ["lost"]
    server = computer.processes.get(begun["server"])
    assert (server.state, server.exit_code, computer.terminals.list().terminals) == ("exited", None, [])
    assert (runs(computer), computer.call("losses.count").guests) == (["command", "process", "terminal"], 1)


def check_torn(computer, patch):
    """The patch is made once, and nothing is left of the upload."""
    assert replay(computer, patch)["exitCode"] == 0
    assert run(computer, "ls -A | wc -l; cat * | sort | uniq -c").split() == ["200", "200", "line", "200", "more"]


def check_records(host, made):
    computer = host.client.get("records")
    for request in made["requests"]:
        assert without_new_keys(replay(computer, request), request["reply"]) == request["reply"]
    assert (runs(computer), run(computer, "cat edited; echo $A")) == (["bash", "process"], "aa\né\n")
    assert len(computer.snapshots.list()) == 1

    def status(token, name, timeout_ms):
        return host.http("POST", f"/v1/computers/{name}/exec", {"command": ":", "timeoutMs": timeout_ms}, token=token)[
            0
        ]

    assert [status(made["token"], "records", timeout_ms) for timeout_ms in (70_000, 70_001)] == [200, 400]
    assert (status(made["token"], "plain", 1), status(made["revoked"], "records", 1)) == (404, 401)


def check_forgotten(computer, command, process):
    result = replay(computer, command)
    assert (result["status"], result.get("output")) == ("succeeded", None)
    with pytest.raises(ComputerProcessNotFoundError):
        replay(computer, process)
    assert runs(computer) == ["command", "process"]


def check_attached(attached):
    """The release's `hutch attach` comes back by itself. Then today's takes over its folder."""
    eventually(lambda: attached.state() != "unreachable")
    attached.computer.files.remove("large")
    assert attached.run("ls; echo two >> file") == "file\n"
    first_id = attached.id
    attached.stop()
    attached.start()
    assert (attached.id, attached.run("cat file")) == (first_id, "one\ntwo\n")
    assert attached.computer.files.read("file").content == "one\ntwo\n"


def check_disks(client, name):
    computer, fork = client.get(name), client.get(f"{name}-fork")
    assert sh(computer, DISK) == SAVED.replace("before\n", "before\nafter\n")
    assert sh(fork, DISK) == SAVED.replace("before\n", "before\nfork\n").replace("gone\n", "")
    computer.snapshots.restore(name)
    assert sh(computer, DISK) == SAVED
    computer.delete()
    fork.delete()


def check_exports(folder, made, ordinary_user):
    with Host(ordinary_user=ordinary_user) as other:
        for name, digest in made["snapshots"].items():
            snapshot = other.client.snapshots.import_(folder / f"{name}.snapshot", digest=digest)
            if name == cached.BACKEND:
                cached.install(other)
            with other.client.computer(snapshot=snapshot.id, backends=[snapshot.backend]) as computer:
                assert sh(computer, DISK) == SAVED
        other.client.images.import_(folder / "box.image", name="box", digest=made["image"])
        with other.client.computer(image="box") as computer:
            assert sh(computer, "cat /mark") == "here"
