"""The table of operations, gathered from the modules that hold their shapes."""

from hutch.contract import (
    backends,
    builds,
    code,
    commands,
    computers,
    deadlines,
    e2b,
    files,
    history,
    images,
    keys,
    leases,
    losses,
    mounts,
    network,
    ports,
    processes,
    projects,
    running,
    secrets,
    shells,
    snapshots,
    steps,
    terminals,
    tokens,
    usage,
    vms,
)  # fmt: skip
from hutch.contract.operation import Operation

OPERATIONS: dict[str, Operation] = {
    operation.name: operation
    for module in (
        computers, commands, code, files, processes, ports, terminals, snapshots, images, usage, network, backends, vms,
        history, steps,
        tokens, shells, keys, losses, leases, mounts, projects, secrets,
        builds,
        deadlines, running, e2b,
    )
    for operation in module.OPERATIONS
}  # fmt: skip
