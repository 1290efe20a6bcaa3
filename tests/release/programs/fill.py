"""Give a host every kind of record, on Computers that are then put to sleep. Prints what was asked and answered.

The arguments are the backends to use. The working folder has the OCI layout `layout`, and gets the exported files.
"""

import json
import sys

import msgspec

import hutch
from hutch.contract import MAX_PROCESS_RECORDS, mint_request_id

AT_REST = {"at-rest": "é"}
client = hutch.connect(start=False)


def run(computer, command):
    result = computer.exec(command, timeout_ms=120_000)
    assert result.status == "succeeded", result


def sent(computer, operation, asked):
    """A request that must never take effect again."""
    key = mint_request_id()
    return {
        "operation": operation,
        "input": asked,
        "key": key,
        "reply": computer.call(operation, asked, request_id=key),
    }


def disks(name, **plan):
    """A Computer with a snapshot, a fork of that, and later changes in each."""
    computer = client.computer(name, labels=AT_REST, **plan)
    run(computer, "echo before > 'é file'; chmod 750 'é file'; ln -s 'é file' link; echo home > ~/home; touch gone")
    computer.snapshots.create(name)
    fork = computer.snapshots.fork(f"{name}-fork", snapshot=name)
    run(fork, "echo fork >> link; rm gone")
    run(computer, "echo after >> link")
    fork.sleep()
    computer.sleep()
    return client.snapshots.export(name, f"{name}.snapshot")


def records():
    plan = {"env": {"A": "é"}, "limits": {"processes": 500}, "idle_seconds": 900, "network": {"allow": ["example.com"]}}
    computer = client.computer("records", labels=AT_REST, **plan)
    computer.files.write("edited", "a\n")
    requests = [
        sent(computer, "bash", {"command": "echo bash >> runs; echo $A; echo no >&2; exit 3", "timeoutMs": 60_000}),
        sent(computer, "files.edit", {"path": "/workspace/edited", "oldText": "a", "newText": "aa"}),
        sent(computer, "snapshots.create", {}),
        sent(computer, "requests.identify", {"key": "a tool call"}),
    ]
    process = sent(computer, "processes.start", {"command": "echo process >> runs; echo log; exit 42"})
    process["reply"] = computer.processes.wait(process["reply"].id, timeout_ms=60_000).process
    computer.network.allow("*.example.com:443")
    computer.ports.expose(3000)
    computer.sleep()
    return [*requests, process]


def forgotten():
    """A command and a process that later ones have pushed out of the history."""
    computer = client.computer("forgotten", labels=AT_REST)
    command = sent(computer, "exec", {"command": "echo command >> runs", "timeoutMs": 60_000})
    process = sent(computer, "processes.start", {"command": "echo process >> runs"})
    computer.processes.wait(process["reply"].id, timeout_ms=60_000)
    for _ in range(MAX_PROCESS_RECORDS):
        computer.processes.wait(computer.processes.start("true").id, timeout_ms=60_000)
    while computer.commands.status(command["key"]).output:
        run(computer, "head -c 65536 /dev/zero; head -c 65536 /dev/zero >&2")
    computer.sleep()
    return {"command": command, "process": process}


client.images.import_("layout", name="box")
plans = {"plain": {}, "imaged": {"image": "box"}} | {backend: {"backends": [backend]} for backend in sys.argv[1:]}
made = {
    "image": client.images.export("box", "box.image"),
    "snapshots": {name: disks(name, **plan) for name, plan in plans.items()},
    "requests": records(),
    "forgotten": forgotten(),
    "token": client.tokens.create("agent", computers=["records"], budget=hutch.Budget(70_000)).token,
    "revoked": client.tokens.create("revoked", computers=None).token,
}
client.tokens.revoke("revoked")
print(json.dumps(msgspec.to_builtins(made)))
