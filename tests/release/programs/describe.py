"""Print all that a host tells of its records."""

import json

import msgspec

import hutch


def describe(computer):
    processes = computer.processes.list().processes
    return {
        "info": computer.info(),
        "history": computer.commands.list(limit=100),
        "processes": processes,
        "logs": [computer.processes.logs(process.id) for process in processes if process.state == "exited"],
        "ports": computer.ports.list(),
        "network": computer.network.get(),
        "backends": [backend.id for backend in computer.backends.list().backends],
        "losses": computer.call("losses.count"),
    }


with hutch.connect(start=False) as client:
    told = {
        "computers": [describe(client.get(info.name)) for info in client.computers(label="at-rest")],
        "names": [info.name for info in client.computers()],
        "images": client.images.list(),
        "snapshots": client.snapshots.list(),
        "tokens": client.tokens.list(),
        "vms": client.vms.list().images,
    }
print(json.dumps(msgspec.to_builtins(told)))
