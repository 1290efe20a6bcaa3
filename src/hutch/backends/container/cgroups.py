"""Control groups, v1 or v2: one for each guest, beneath the host's own, so that limits on the host hold for all."""

import contextlib
import errno
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from hutch.backends.backend import Reading
from hutch.backends.container import delegation
from hutch.backends.isolation import set_up
from hutch.contract.errors import BackendUnavailableError

Folders = dict[str, str]
"""A cgroup's folder for each controller that it has. Under v2 they are all the same one."""

MOST_TASKS = 2**22
_CONTROLLERS = ("memory", "cpu", "pids", "cpuacct")
_HOST_LEAF = "hutch-host"
_GUEST = re.compile(r"hutch-(\d+)-[0-9a-f]+")
_PERIOD_US = 100_000


def find() -> Folders:
    """Where this process may make cgroups."""
    try:
        membership = os.fsdecode(Path("/proc/self/cgroup").read_bytes())
    except FileNotFoundError:
        return {}
    if not delegation.may_take(membership):
        return {}
    found = usable(os.fsdecode(Path("/proc/self/mountinfo").read_bytes()), membership)
    return {controller: parent for controller, parent in found.items() if _works({controller: parent})}


def _works(parents: Folders) -> bool:
    """A tree can look writable and yet take no cgroup or no limit, as under gVisor or at a limit on depth."""
    with contextlib.suppress(OSError):
        trial = create(parents)
        try:
            limit(trial, 2**30, 1, 8)
        finally:
            remove(trial)
        return True
    return False


def usable(mountinfo: str, membership: str) -> Folders:
    own: dict[str, PurePosixPath] = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), PurePosixPath(path))  # The name of v2's is empty.
    found: Folders = {}
    for line in mountinfo.splitlines():
        fields = [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field) for field in line.split(" ")]
        (root, mount), kind, options = fields[3:5], fields[-3], fields[-1]
        for name in {"cgroup": set(options.split(",")) & set(_CONTROLLERS), "cgroup2": {""}}.get(kind, ()):
            if name in own and own[name].is_relative_to(root) and ".." not in own[name].parts:
                folder = Path(mount, own[name].relative_to(root))
                if os.access(folder, os.W_OK):
                    found |= {name: str(folder)} if name else _enable_controllers(folder)
    return found


def _enable_controllers(folder: Path) -> Folders:
    """Switch on v2's controllers for the children of the host's cgroup.

    Only the root may have both processes and such children. So a host that is alone in its cgroup moves itself into a
    child. One that shares its cgroup with other programs must not move them, and so uses no cgroups.
    """
    if folder.name == _HOST_LEAF:
        folder = folder.parent
    try:
        offered = [name for name in _CONTROLLERS if name in (folder / "cgroup.controllers").read_text().split()]
        if offered and (folder / "cgroup.type").exists():  # The root has no type.
            members = (folder / "cgroup.procs").read_text().split()
            if set(members) - {str(os.getpid())}:
                return {}
            if members:
                (folder / _HOST_LEAF).mkdir(exist_ok=True)
                (folder / _HOST_LEAF / "cgroup.procs").write_text(str(os.getpid()))
        if offered:
            (folder / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in offered))
    except OSError:
        return {}
    return dict.fromkeys(offered, str(folder))


def create(parents: Folders) -> Folders:
    name = f"hutch-{os.getpid()}-{os.urandom(6).hex()}"
    group = {controller: f"{parent}/{name}" for controller, parent in parents.items()}
    try:
        for folder in set(group.values()):
            os.mkdir(folder)
    except OSError:
        remove(group)
        raise
    return group


def _is_v2(folder: str) -> bool:
    return os.path.exists(f"{folder}/cgroup.controllers")


def _write(folder: str, name: str, value: object) -> None:
    set_up.write(f"{folder}/{name}", str(value).encode())


def _read(folder: str, name: str) -> list[str]:
    with open(f"{folder}/{name}", "rb", buffering=0) as file:
        return file.readall().decode().split()


def limit(group: Folders, memory_bytes: int, cpus: float | None, tasks: int) -> None:
    """Set the limits of a new cgroup, for the controllers that it has."""
    if folder := group.get("memory"):
        v2 = _is_v2(folder)
        _write(folder, "memory.max" if v2 else "memory.limit_in_bytes", memory_bytes)
        with contextlib.suppress(FileNotFoundError):  # A kernel that does not count swap.
            _write(folder, *(("memory.swap.max", 0) if v2 else ("memory.memsw.limit_in_bytes", memory_bytes)))
        if not v2:
            _write(folder, "memory.oom_control", 0)  # Inherited: with 1, a guest that is out of memory would hang.
    if cpus and (folder := group.get("cpu")):
        quota = round(cpus * _PERIOD_US)
        try:
            _write(folder, *(("cpu.max", f"{quota} {_PERIOD_US}") if _is_v2(folder) else ("cpu.cfs_quota_us", quota)))
        except OSError as error:
            if error.errno != errno.EINVAL:  # v1's way of saying that a tighter quota above it holds already.
                raise
    if folder := group.get("pids"):
        _write(folder, "pids.max", tasks)


def join(group: Folders, pid: int) -> None:
    """It can take ten milliseconds, since the kernel waits until every processor has seen its lock."""
    with faults(), contextlib.suppress(ProcessLookupError):  # What it printed will say why it ended.
        for folder in set(group.values()):
            _write(folder, "cgroup.procs", pid)


@contextlib.contextmanager
def entrances(group: Folders) -> Iterator[tuple[list[int], Folders]]:
    """Descriptors by which a process with one thread joins at once, by writing 0; and what is left to `join`.

    Only v1 has such files.
    """
    with contextlib.ExitStack() as opened:
        fds, folders = [], {folder for folder in set(group.values()) if not _is_v2(folder)}
        with faults():
            for folder in folders:
                fds.append(os.open(f"{folder}/tasks", os.O_WRONLY))
                opened.callback(os.close, fds[-1])
        yield fds, {controller: folder for controller, folder in group.items() if folder not in folders}


@contextlib.contextmanager
def faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BackendUnavailableError(
            f"The Computer's limits could not be set, so it was not started: {error}. Put other Computers to sleep, "
            "or look at the host's cgroup."
        ) from None


def memory_events(group: Folders) -> str | None:
    """The file whose `oom_kill` line counts the kernel's kills."""
    folder = group.get("memory")
    return folder and f"{folder}/{'memory.events' if _is_v2(folder) else 'memory.oom_control'}"


def meter(group: Folders) -> Reading | None:
    """None unless the cgroup counts everything. Memory leaves out file cache that the kernel would drop first."""
    try:
        memory, v2 = group["memory"], _is_v2(group["memory"])
        used = int(_read(memory, "memory.current" if v2 else "memory.usage_in_bytes")[0])
        used -= _entry(_read(memory, "memory.stat"), "inactive_file")
        if v2:
            cpu_ms = _entry(_read(memory, "cpu.stat"), "usage_usec") // 1000
        else:
            cpu_ms = int(_read(group["cpuacct"], "cpuacct.usage")[0]) // 1_000_000
        return Reading(max(used, 0), cpu_ms, max(int(_read(group["pids"], "pids.current")[0]) - 1, 0))
    except (KeyError, OSError):
        return None


def _entry(words: list[str], key: str) -> int:
    return int(words[words.index(key) + 1])


def remove(group: Folders) -> None:
    """Remove a cgroup whose processes have ended. The kernel may take a moment to let go of them."""
    for folder in set(group.values()):
        for _ in range(200):
            try:
                os.rmdir(folder)
            except OSError as error:
                if error.errno == errno.EBUSY:
                    time.sleep(0.005)
                    continue
            break


def sweep(parents: Folders) -> None:
    """Remove the cgroups of hosts that have died. The kernel keeps any that still holds a guest."""
    for parent in set(parents.values()):
        for name in os.listdir(parent):
            if (ours := _GUEST.fullmatch(name)) and not os.path.exists(f"/proc/{ours[1]}"):
                with contextlib.suppress(OSError):
                    os.rmdir(f"{parent}/{name}")
