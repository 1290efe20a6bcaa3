"""A plan's mounts: which folders may be lent, and putting them into a sandbox whose guest has run nothing yet."""

import os
import stat
from pathlib import Path

from hutch.backends import ids, processes
from hutch.backends.backend import Identity, Spec
from hutch.backends.container import sandbox
from hutch.backends.isolation import stage
from hutch.backends.store import Store
from hutch.contract.errors import BackendUnavailableError, ForbiddenError, HutchError, InvalidRequestError
from hutch.contract.mounts import RESERVED_TARGETS, plain_target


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
    if not stat.S_ISDIR(status.st_mode):
        raise InvalidRequestError(f"{source} cannot be lent: it is not a folder. Lend the folder that holds it.")
    return status


def binds(store: Store, spec: Spec) -> list[stage.Bind]:
    """Raises for a folder that cannot be lent as things stand now. Outer targets come first."""
    found = []
    for mount in sorted(spec.plan.mounts, key=lambda mount: len(plain_target(mount))):
        owner = None
        if mount.source:
            status = _checked_source(store, source := Path(mount.source))
            owner = (status.st_uid, status.st_gid) if ids.is_root() else None
        elif not (source := store.volume_files(str(mount.volume)).resolve()).is_dir():
            raise BackendUnavailableError(f"The volume {mount.volume} has gone. Make it with `hutch volume create`.")
        found.append(stage.Bind(str(source), plain_target(mount), mount.read_only, owner))
    return found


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
    for bind in wanted:
        try:
            stage.of(store).bind(identity["process"], bind, RESERVED_TARGETS)
        except BackendUnavailableError as error:
            raise BackendUnavailableError(
                f"{spec.name} was not woken, since {bind.source} cannot be mounted on {bind.target}. {error.message}. "
                "Its own files are whole, and a fork with `mounts=[]` has them."
            ) from None
