"""The table of operations, gathered from the modules that hold their shapes."""

from hutch.contract import (
    backends,
    code,
    commands,
    computers,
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
    shells,
    snapshots,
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
        tokens, shells, keys, losses, leases, mounts,
        history,
    )
    for operation in module.OPERATIONS
}  # fmt: skip
