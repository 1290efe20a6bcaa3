"""Whether systemd has handed the host's cgroup over. Root, and a user in their own services, can write to it anyway."""

from collections.abc import Callable
from pathlib import PurePosixPath

from hutch._systemd import is_running, systemctl


def unit_of(membership: str) -> tuple[str, bool] | None:
    """The unit that a process is in, by its /proc/self/cgroup, and whether a user's own systemd has that unit."""
    paths = {controllers: path for _, controllers, path in (line.split(":", 2) for line in membership.splitlines())}
    parts = PurePosixPath(paths.get("name=systemd", paths.get("", "/"))).parts
    # systemd puts an underscore before a name that could be taken for one of the kernel's files.
    units = [part.removeprefix("_") for part in parts if part.endswith((".service", ".scope"))]
    if units and units[0].startswith("user@"):
        return (units[1], True) if units[1:] else None
    return (units[0], False) if units else None


def _delegates(unit: str, of_user: bool) -> bool:
    return systemctl("show", "--property=Delegate", "--value", "--", unit, user=of_user).stdout.strip() == "yes"


def may_take(membership: str, delegates: Callable[[str, bool], bool] = _delegates) -> bool:
    """With no systemd, nothing else manages a cgroup that the host can write to."""
    if not is_running():
        return True
    unit = unit_of(membership)
    return unit is not None and delegates(*unit)
