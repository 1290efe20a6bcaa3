"""A plan's mounts: which folders may be lent, and putting them into a sandbox whose guest has run nothing yet."""

import os
import stat
from pathlib import Path

from hutch.backends import ids, processes
from hutch.backends.backend import Identity, Spec
from hutch.backends.container import resource_limits, sandbox
from hutch.backends.isolation import stage
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError, ForbiddenError, HutchError, InvalidRequestError
from hutch.contract.mounts import RESERVED_TARGETS, SHARED_MEMORY, plain_path, plain_target


def _inodes(*paths: Path) -> set[tuple[int, int]]:
    """By these a folder is known under any name, as through a bind mount."""
    return {(status.st_dev, status.st_ino) for status in map(os.stat, paths)}


def _checked_source(store: Store, source: Path) -> os.stat_result:
    home = store.path.parent.absolute()
    try:
        status, real = source.stat(), source.resolve()
        homes = home, home.resolve(), store.path.resolve()
        holds_home = (status.st_dev, status.st_ino) in _inodes(*(above for path in homes for above in path.parents))
        is_in_home = _inodes(*homes) & _inodes(real, *real.parents)
    except OSError as error:
        raise InvalidRequestError(f"{source} cannot be lent: {error.strerror}, on the host's machine.") from None
    if holds_home or is_in_home:
        raise ForbiddenError(
            f"{source} cannot be lent: it {'contains' if holds_home else 'is, or is in,'} the home {home}, which has "
            "every Computer's files and the host's token. Lend another folder, or use a volume."
        )
    if real != source:
        raise ForbiddenError(f"{source} cannot be lent: since it was first lent, it has become a link to {real}.")
    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        raise InvalidRequestError(f"{source} cannot be lent: it is neither a folder nor a regular file.")
    return status


def binds(store: Store, spec: Spec) -> list[stage.Bind]:
    """Raises for a folder that cannot be lent as things stand now."""
    found = []
    for mount in spec.plan.mounts:
        owner = None
        if mount.source:
            status = _checked_source(store, source := Path(mount.source))
            owner = (status.st_uid, status.st_gid) if ids.is_root() else None
        elif not (source := store.volume_files(str(mount.volume)).resolve()).is_dir():
            raise BackendUnavailableError(f"The volume {mount.volume} has gone. Make it with `hutch volume create`.")
        found.append(stage.Bind(str(source), plain_target(mount), mount.read_only, owner))
    return found


def _in_memory(spec: Spec) -> list[stage.Tmpfs]:
    """None is larger than the Computer's memory, since without a cgroup nothing else bounds it."""
    limits, asked = spec.plan.limits, spec.plan.service.tmpfs if spec.plan.service else ()
    usual, most = resource_limits.scratch_bytes(limits), resource_limits.memory_mib(limits) * resource_limits.MIB
    return [stage.Tmpfs(plain_path(each.target), min(each.size or usual, most), each.mode) for each in asked]


def attach(store: Store, spec: Spec, identity: Identity) -> None:
    """bubblewrap is not asked: before 0.12 it follows a link in a target's path out of the sandbox."""
    try:
        wanted = binds(store, spec)
    except HutchError as error:
        raise BackendUnavailableError(f"{spec.name} was not woken. {error.message}") from None
    try:
        sandbox.wait_until_built(identity)
    except OSError:
        if not processes.is_alive(identity["process"]):
            return  # The handshake will fail, and say why.
        raise BackendUnavailableError(f"{spec.name} was too slow to start, so its mounts were not made.") from None
    by_target: dict[str, stage.Bind | stage.Tmpfs] = {bind.target: bind for bind in wanted}
    by_target |= {tmpfs.place: tmpfs for tmpfs in _in_memory(spec)}
    for target in sorted(by_target, key=len):  # Outer ones first.
        try:
            if isinstance(part := by_target[target], stage.Bind):
                stage.of(store).bind(identity["process"], part, RESERVED_TARGETS)
            else:
                stage.of(store).add_tmpfs(
                    identity["process"], part, () if target == SHARED_MEMORY else RESERVED_TARGETS
                )
        except BackendUnavailableError as error:
            source = part.source if isinstance(part, stage.Bind) else "a tmpfs"
            raise BackendUnavailableError(
                f"{spec.name} was not woken, since {source} cannot be mounted on {target}. {error.message}. "
                "Its own files are whole, and a fork with `mounts=[]` has them."
            ) from None
