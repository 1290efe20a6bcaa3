"""Starting, reaping and finding the guest's descendants.

Ending a command means finding all that it started, also what called `setsid` and lost its parent. Each job therefore
gets a tag that every descendant inherits and that anyone can read: a unique soft value of RLIMIT_LOCKS, a limit that
Linux has not enforced since 2.4. That costs no extra process for each command, and it still holds after the shell has
exited. A process that resets the limit is found through its parent. One that does both on purpose escapes its job, but
not the Computer. A soft limit cannot pass the hard one, so where that is low, another limit carries the tag.
"""

from __future__ import annotations

import _thread
import os
import resource

from hutch.guest.loop import READ, Loop
from hutch.guest.stdlib import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable

_TAG_LIMITS = {10: b"Max file locks", 5: b"Max resident set"}
"""By number, with their names in /proc."""
_HIGHEST_TAG = 1 << 57
_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}

_kept_open: dict[str, int] = {}


def _read_all(fd: int) -> bytes:
    parts = []
    while part := os.read(fd, 16_384):
        parts.append(part)
    return b"".join(parts)


def read_proc(path: str) -> bytes:
    """A small file of /proc or /sys; empty if it has gone."""
    try:
        fd = os.open(path, os.O_RDONLY)  # A file object would double the system calls.
        try:
            return _read_all(fd)
        finally:
            os.close(fd)
    except OSError:
        return b""


def reread_proc(path: str) -> bytes:
    """Like `read_proc`, for a file that every job needs. It stays open. Only for the main thread."""
    try:
        if path not in _kept_open:
            _kept_open[path] = os.open(path, os.O_RDONLY)
        os.lseek(_kept_open[path], 0, os.SEEK_SET)
        return _read_all(_kept_open[path])
    except OSError:
        return b""


def living() -> dict[int, int]:
    """The parent of every process that has not ended."""
    parents = {}
    for name in os.listdir("/proc"):
        fields = read_proc(f"/proc/{name}/stat").rpartition(b")")[2].split() if name.isdigit() else None
        if fields and (fields[0] not in b"ZX" or int(fields[17]) > 1):  # A dead leader may leave live threads.
            parents[int(name)] = int(fields[1])
    return parents


def with_descendants(roots: Iterable[int], parents: dict[int, int]) -> set[int]:
    children: dict[int, list[int]] = {}
    for pid, parent in parents.items():
        children.setdefault(parent, []).append(pid)
    found, pending = set(), list(roots)
    while pending:
        if (pid := pending.pop()) not in found:
            found.add(pid)
            pending += children.get(pid, ())
    return found


def signal_each(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            pass


def terminate_tree(pids: Collection[int], number: int = signal.SIGTERM) -> None:
    """TERM to each, parents first: a shell that saw its child die would go on to its next command."""
    parents = living() if pids else {}
    unsignalled = set(pids)
    while unsignalled:
        oldest = {pid for pid in unsignalled if parents.get(pid) not in unsignalled} or unsignalled
        signal_each(oldest, number)
        unsignalled = unsignalled - oldest


def kill_tree(find: Callable[[], set[int]]) -> set[int]:
    """Kill what `find` finds. It is stopped first, until nothing new turns up, so that it cannot fork its way out."""
    stopped: set[int] = set()
    for _ in range(100):
        if not (fresh := find() - stopped):
            break
        signal_each(fresh, signal.SIGSTOP)
        stopped |= fresh
    signal_each(stopped, signal.SIGKILL)
    return stopped


def _room_for_tags(limit: int) -> int:
    hard = resource.getrlimit(limit)[1]
    return _HIGHEST_TAG if hard < 0 else min(hard, _HIGHEST_TAG)


class Children:
    """The one place that starts and reaps, so that no exit code goes to the wrong owner."""

    def __init__(self, loop: Loop) -> None:
        self._lock = _thread.allocate_lock()
        self._waiting: dict[int, Callable[[int], object]] = {}
        self._tag_limit = max(_TAG_LIMITS, key=_room_for_tags)
        quarter = _room_for_tags(self._tag_limit) // 4
        self._last_tag = quarter + int.from_bytes(os.urandom(8)) % (quarter + 1)  # Guests may share a machine.
        self._wakes, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        loop.watch(self._wakes, READ, self._reap)

    def new_tag(self) -> int:
        self._last_tag += 1
        return self._last_tag

    def tag_of(self, pid: int) -> int | None:
        """None if the process has gone, or has put the limit back."""
        soft = read_proc(f"/proc/{pid}/limits").partition(_TAG_LIMITS[self._tag_limit])[2].split()[:1]
        return int(soft[0]) if soft and soft[0].isdigit() else None

    def spawn(
        self, program: str, argv: list[str], env: dict[str, str], cwd: str, fds: Iterable[int],
        on_exit: Callable[[int], object], tag: int | None = None,
        through: Callable[[Callable[[], int]], int] | None = None,
    ) -> int:  # fmt: skip
        """Start a program with `fds` as its descriptors 0, 1, 2 and default signal handling. Any thread may call this.

        `on_exit` gets the exit code (128+n for signal n) on the main thread. `through` is given the starting to do.
        """
        actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(fds)]

        def create() -> int:
            return os.posix_spawn(
                program, argv, env, file_actions=actions, setpgroup=0, setsigdef=_SIGNALS, setsigmask=()
            )

        return self.start((lambda: through(create)) if through else create, cwd, on_exit, tag)

    def start(self, create: Callable[[], int], cwd: str, on_exit: Callable[[int], object], tag: int | None) -> int:
        """Like `spawn`, for a child that `create` makes in its own way."""
        with self._lock:  # The child inherits the folder and the tag from the guest, which takes them for a moment.
            before = resource.getrlimit(self._tag_limit)
            os.chdir(cwd)
            try:
                resource.setrlimit(self._tag_limit, (tag or before[0], before[1]))
                pid = create()
            finally:
                resource.setrlimit(self._tag_limit, before)
                try:
                    os.chdir("/")
                except OSError:  # The child has already closed it to the guest, and must count as started.
                    pass
            self._waiting[pid] = on_exit
        try:  # When memory runs out, the kernel should pick a command and never the guest.
            score = os.open(f"/proc/{pid}/oom_score_adj", os.O_WRONLY)
            try:
                os.write(score, b"1000")
            finally:
                os.close(score)
        except OSError:
            pass
        return pid

    def _reap(self) -> None:
        while True:
            with self._lock:
                try:
                    pid, status = os.waitpid(-1, os.WNOHANG)
                except ChildProcessError:
                    pid = 0
                on_exit = self._waiting.pop(pid, None)
            if on_exit:
                code = os.waitstatus_to_exitcode(status)
                on_exit(code if code >= 0 else 128 - code)
            elif not pid:
                try:
                    os.read(self._wakes, 4096)
                except BlockingIOError:
                    return

    def tree(self, tag: int, root: int | None) -> set[int]:
        """Every live process of a job. `root` is its first process, if that has not been reaped."""
        parents = living()
        parents.pop(os.getpid(), None)
        mark = b"%-25b %d " % (_TAG_LIMITS[self._tag_limit], tag)
        tagged = [pid for pid in parents if pid == root or mark in read_proc(f"/proc/{pid}/limits")]
        return with_descendants(tagged, parents)

    def everything(self) -> set[int]:
        """Every live descendant of the guest."""
        return with_descendants([os.getpid()], living()) - {os.getpid()}

    def kill_all(self) -> None:
        kill_tree(self.everything)
