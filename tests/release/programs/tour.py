"""Call every operation through the SDK, check each reply, and stop the host. Prints the operations that it left out.

The arguments are `blocking` or `async`, an image to pull, and a Computer that has a local backend. The host has a VM
image named `test` and cannot build another. To see what is sent, this looks inside the SDK, which a release has frozen.
"""

import asyncio
import inspect
import io
import json
import sys
from pathlib import Path

import hutch
from hutch import contract
from hutch.client.remote import Remote
from hutch.contract.table import OPERATIONS

style, reference, attached_name = sys.argv[1:]
LONG = {"timeout_ms": 60_000}
left_out, make_request, loop = set(OPERATIONS), Remote._request, asyncio.new_event_loop()


def noting_request(remote, operation, *rest):
    left_out.discard(operation.name)
    return make_request(remote, operation, *rest)


class Awaited:
    """An object of the async SDK, whose calls are each run to their end, so that one tour serves both styles."""

    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        return settle(getattr(self._inner, name))

    def __call__(self, *arguments, **keywords):
        return settle(self._inner(*arguments, **keywords))

    def __enter__(self):
        return self.__aenter__()

    def __exit__(self, *error):
        return self.__aexit__(*error)

    def __iter__(self):
        while item := loop.run_until_complete(anext(self._inner, None)):
            yield item


def settle(value):
    if inspect.isawaitable(value):
        value = loop.run_until_complete(value)
    of_the_sdk = callable(value) or inspect.isasyncgen(value) or type(value).__module__.startswith("hutch.client")
    return Awaited(value) if of_the_sdk else value


def refused(kind, work, *arguments, **keywords):
    try:
        work(*arguments, **keywords)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def output(computer, command, **options):
    result = computer.exec(command, **LONG, **options)
    assert result.status == "succeeded", result
    return result.output.stdout


def computers(client):
    plan = {"env": {"A": "é"}, "labels": {"team": "a"}, "limits": {"processes": 300}, "idle_seconds": 900}
    computer = client.computer("named", **plan)
    assert (computer.wake().state, output(computer, "echo $A")) == ("awake", "é\n")
    assert computer.limits.usage().state == "awake"
    assert (computer.sleep().state, computer.call("losses.count").guests) == ("asleep", 0)
    assert client.computers(label="team=a") == [client.get("named").info()]
    refused(contract.PlanConflictError, client.computer, "named", idle_seconds=5)
    computer.delete()
    refused(contract.ComputerNotFoundError, client.get, "named")
    with client.computer() as unnamed:
        assert output(client.get(unnamed.name), "echo hi") == "hi\n"
    refused(contract.ComputerNotFoundError, client.get, unnamed.name)


def commands(computer):
    key = computer.call("requests.identify", {"key": "call"}).request_id
    first, again = (computer.bash("echo once | tee -a runs; exit 3", request_id=key, **LONG) for _ in range(2))
    assert first == again == computer.commands.status(key) and first.output.exit_code == 3
    refused(contract.RequestConflictError, computer.bash, "true", request_id=key)
    assert output(computer, "cat runs -; echo $B", env={"B": "b"}, stdin="in\n") == "once\nin\nb\n"
    assert output(computer, "wc -c", stdin=io.BytesIO(bytes(700_000))) == "700000\n"
    key = contract.mint_request_id()
    events = iter(computer.commands.stream("echo up; sleep 100", request_id=key, **LONG))
    assert next(events).chunk.data == b"up\n"
    assert computer.commands.cancel(key).output.status == "cancelled"
    assert list(events)[-1].result == list(computer.commands.follow(key))[-1].result
    assert [record.reason for record in computer.commands.list(limit=2).commands] == ["cancelled", "exit"]


def files(computer):
    files = computer.files
    assert computer.mkdir("d").path == "/workspace/d"
    assert files.write("d/a", "é\n").bytes == 3
    files.replace("d/a", "é\n", "one\n")
    refused(contract.ComputerFileConflict, files.replace, "d/a", "é\n", "")
    assert files.edit("d/a", "one", "two").first_changed_line == 1
    assert files.patch("*** Begin Patch\n*** Update File: d/a\n@@\n+three\n*** End Patch").exit_code == 0
    files.move("d/a", "d/b")
    refused(contract.ComputerFileNotFoundError, files.read, "d/a")
    assert (files.read("d/b").content, files.stat("d/b").size) == ("two\nthree\n", 10)
    assert files.read_bytes("d/b", 1, 2).truncated
    assert [entry.name for entry in files.list("d").entries] == ["b"]
    assert len(files.glob("d", "*").matches) == 1
    assert [(match.line, match.text) for match in files.grep("d", "thr").matches] == [(2, "three")]
    files.write_bytes("d/bytes", data := bytes(range(256)) * 8192, mode=0o750)
    files.download("d", "copy")
    files.upload("copy", "back")
    assert Path("copy/bytes").read_bytes() == files.read_all("back/bytes") == data
    assert files.stat("back/bytes").mode & 0o777 == 0o750 and files.remove("back", recursive=True).removed
    asked = contract.WriteBytes("/workspace/raw")  # No method sends this one.
    sending = computer._inner._transport.call(OPERATIONS["files.writeBytes"], computer.name, asked, body=b"\xff")
    assert (settle(sending).bytes, files.read_all("raw")) == (1, b"\xff")


def processes(computer):
    processes, ports = computer.processes, computer.ports
    process = processes.start("echo $B; sleep 100", port=3000, env={"B": "up"})
    assert processes.wait(process.id, log="up", **LONG).reason == "log"
    assert processes.list().processes == [processes.get(process.id)]
    assert computer.call("processes.scopes").scopes == ["default"]
    assert ports.expose(3001).exposed and 3001 in ports.list().ports
    assert ports.preview(3000).preview_url.startswith("http://") and ports.remove(3001).removed
    assert processes.kill(process.id).signalled
    assert processes.logs(process.id).text == "".join(logs.text for logs in processes.follow(process.id)) == "up\n"


def terminals(computer):
    terminal = computer.terminals.open("read line; stty size; exit 7")
    assert [listed.id for listed in computer.terminals.list().terminals] == [terminal.id]
    with computer.terminals.attach(terminal.id) as viewer:
        viewer.resize(100, 30)
        viewer.write("\r")
        assert b"30 100" in b"".join(iter(lambda: viewer.read(**LONG), b"")) and viewer.exit_code == 7
    assert computer.terminals.close(computer.terminals.open("sleep 100").id).state == "exited"


def network(computer):
    computer.network.set(["example.com", "a.example.com"])
    computer.network.allow("b.example.com")
    computer.network.remove("example.com")
    assert list(computer.network.get().allow) == ["a.example.com", "b.example.com"]


def snapshots(client, computer):
    computer.files.write("f", "before\n")
    snapshot = computer.snapshots.create("saved")
    computer.files.write("f", "after\n")
    assert [(change.path, change.change) for change in computer.snapshots.changes("saved")] == [
        ("/workspace/f", "modified")
    ]
    assert b"-before\n+after\n" in computer.snapshots.patch("saved")
    with computer.snapshots.fork() as now, computer.snapshots.fork("named-fork", snapshot="saved") as then:
        assert (output(now, "cat f"), output(then, "cat f")) == ("after\n", "before\n")
    refused(contract.ComputerNotFoundError, client.get, now.name)
    assert client.get("named-fork").info().plan.snapshot
    assert computer.snapshots.list() == [client.snapshots.get("saved")] == [snapshot]
    digest = client.snapshots.export(snapshot, "exported")
    client.snapshots.delete(snapshot)
    computer.snapshots.restore(client.snapshots.import_("exported", digest=digest))
    assert output(computer, "cat f") == "before\n"


def images(client):
    image = client.images.pull(reference, name="box", insecure=True)
    assert client.images.list() == [client.images.get("box")] == [image]
    client.images.delete(client.images.export("box", "exported"))
    assert client.images.import_("exported", name="again").digest == image.digest
    with client.computer(image="again") as computer:
        assert output(computer, "cat /mark") == "here"


def vms(client):
    steps = []
    error = refused(contract.BackendUnavailableError, client.vms.build, "other", on_progress=steps.append)
    assert steps and "no mirror here" in error.message
    (image,) = client.vms.list().images
    assert client.vms.delete("test") == image


def tokens(client):
    made = client.tokens.create("agent", computers=[attached_name], ttl_ms=600_000)
    assert [token.name for token in client.tokens.list().tokens] == ["agent"]
    with connect(client.info().url, made.token) as limited:
        assert [info.name for info in limited.computers()] == [attached_name]
        assert client.tokens.revoke("agent").revoked
        refused(contract.UnauthorizedError, limited.computers)


def backends(computer):
    _, local = computer.backends.list().backends
    computer.files.write("sent", "there\n")
    assert output(computer, "cat sent; echo back > made", backend=local.id) == "there\n"
    assert computer.files.read("made").content == "back\n"
    assert computer.backends.detach(local.id).detached


Remote._request = noting_request
connect = {"blocking": hutch.connect, "async": Awaited(hutch.connect_async)}[style]
with connect(start=False) as client:
    computers(client)
    with client.computer() as computer:
        for part in (commands, files, processes, terminals, network):
            part(computer)
        snapshots(client, computer)
    for part in (images, vms, tokens):
        part(client)
    backends(client.get(attached_name))
    assert client.info().pid == client.stop().pid
print(json.dumps(sorted(left_out)))
