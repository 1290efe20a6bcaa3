"""Answering system calls of commands in the guest, through a seccomp listener. It works on static programs too.

A process can be under only one listener, so all the rules that a command needs go into one `Interceptor`. A filter
passes to whatever its thread starts, so an interceptor keeps a thread that does nothing but start commands. The guest's
other threads stay unfiltered, and one of them answers.

An intercepted call takes many times as long, and a signal can end it with EINTR. Intercept as little as will do.
"""

from __future__ import annotations

import _thread
import errno
import fcntl
import os
import sys

from hutch.channel import shortcuts
from hutch.guest import syscalls
from hutch.guest.libc import pointer_to
from hutch.guest.stdlib import signal, struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from queue import SimpleQueue
    from typing import TypeVar

    T = TypeVar("T")
else:
    SimpleQueue = shortcuts.module("_queue", "queue").SimpleQueue

AT_FDCWD = -100
ANY_BIT = 0xFFFF_FFFF

_ARCHITECTURES = {"x86_64": 0xC000_003E, "aarch64": 0xC000_00B7}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _SUCCEED = 0x7FFF_0000, 0x7FC0_0000, 0x0005_0000
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 8, 32
_RECEIVE, _SEND, _IS_VALID, _ADD_FD, _SET_FLAGS = 0xC050_2100, 0xC018_2101, 0x4008_2102, 0x4018_2103, 0x4008_2104
_CONTINUE = _WAKE_ON_THIS_PROCESSOR = 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_OWN_PATHS = (
    (b"/proc/self/", b""), (b"/proc/thread-self/", b""), (b"/dev/fd/", b"fd/"),
    (b"/dev/stdin", b"fd/0"), (b"/dev/stdout", b"fd/1"), (b"/dev/stderr", b"fd/2"),
)  # fmt: skip
"""Paths that mean something else to each process, and what they are in its folder of /proc."""


class Rule:
    """`answer` gives the call's result or minus an errno, or None to let the kernel make the call.

    `equal` and `any_bit` narrow the rule, by the low 32 bits of the arguments with those numbers. A rule that
    `succeeds` makes its call do nothing and return 0 when it has no `answer`, or when that cannot be given.
    """

    def __init__(
        self, name: str, answer: Callable[[Request], int | None] | None, *, succeeds: bool = False,
        equal: dict[int, int] | None = None, any_bit: dict[int, int] | None = None,
    ) -> None:  # fmt: skip
        self.number, self.answer, self.succeeds = syscalls.number(name), answer, succeeds
        self.tests = [(_IF_EQUAL, *test) for test in (equal or {}).items()]
        self.tests += [(_IF_ANY_BIT, *test) for test in (any_bit or {}).items()]


class Request:
    """A call that a thread waits in. The methods raise OSError if it has gone, or hides its memory."""

    def __init__(self, listener: int, key: int, pid: int, arguments: Sequence[int]) -> None:
        self._listener, self._key, self.pid, self.arguments = listener, key, pid, arguments

    def integer(self, index: int) -> int:
        """An argument that is a C int."""
        return (self.arguments[index] + 2**31) % 2**32 - 2**31

    def _open_memory(self, flags: int) -> int:
        """Root here may not trace other users, so for a real user's process this thread passes for that user."""
        try:
            return os.open(f"/proc/{self.pid}/mem", flags)
        except PermissionError:
            owner = os.stat(f"/proc/{self.pid}")
        try:
            syscalls.set_file_ids(owner.st_uid, owner.st_gid)
            return os.open(f"/proc/{self.pid}/mem", flags)
        finally:
            syscalls.set_file_ids(0, 0)

    def read(self, address: int, size: int) -> bytes:
        memory = self._open_memory(os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        memory = self._open_memory(os.O_WRONLY)
        try:
            fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", self._key))  # Or the memory is in other use by now.
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def text(self, index: int) -> bytes:
        """The string that an argument points to."""
        address = self.arguments[index]
        return self.read(address, 4096).partition(b"\0")[0] if address else b""

    def path(self, name: bytes, folder: int = AT_FDCWD) -> bytes:
        """How the guest reaches what the caller names from a descriptor. With no name, it is that descriptor."""
        process = b"/proc/%d/" % self.pid
        if not name.startswith(b"/"):
            return process + (b"cwd" if folder == AT_FDCWD else b"fd/%d" % folder) + (name and b"/" + name)
        for prefix, meaning in _OWN_PATHS:
            if name.startswith(prefix):
                return process + meaning + name[len(prefix) :]
        return process + b"root" + name

    def status(self, field: bytes) -> bytes:
        """A field of the caller's /proc/self/status."""
        with open(f"/proc/{self.pid}/status", "rb", buffering=0) as file:
            return file.readall().partition(b"\n%b:" % field)[2].split(maxsplit=1)[0]

    def as_caller(self, work: Callable[[], T]) -> T:
        """Work with the caller's ids for files. Only so can this thread read the memory of another real user."""
        caller = os.stat(f"/proc/{self.pid}")
        if not (caller.st_uid or caller.st_gid):
            return work()
        syscalls.set_file_ids(caller.st_uid, caller.st_gid)
        try:
            return work()
        finally:
            syscalls.set_file_ids(0, 0)

    def give(self, fd: int, flags: int) -> int:
        """Copy a descriptor into the caller. Returns its number there."""
        asked = bytearray(struct.pack("QIIII", self._key, 0, fd, 0, flags))
        return int(fcntl.ioctl(self._listener, _ADD_FD, asked))


def _program(rules: Sequence[Rule], listens: bool) -> bytes:
    code = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURES.get(syscalls.MACHINE, 0)), (_RETURN, 0, 0, _ALLOW)]
    for rule in rules:
        action = _NOTIFY if listens and rule.answer else _SUCCEED if rule.succeeds else None
        if rule.number is not None and action is not None:
            tests = [(_IF_EQUAL, 0, rule.number), *((kind, 16 + 8 * index, value) for kind, index, value in rule.tests)]
            for done, (kind, offset, value) in enumerate(tests, 1):
                code += [(_LOAD, 0, 0, offset), (kind, 0, 2 * (len(tests) - done) + 1, value)]
            code.append((_RETURN, 0, 0, action))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*code, (_RETURN, 0, 0, _ALLOW)])


def _install(program: bytes, flags: int) -> int:
    return syscalls.call(
        "seccomp", _SET_MODE_FILTER, flags, struct.pack("H0P", len(program) // 8) + pointer_to(program)
    )


def _filter_this_thread(rules: Sequence[Rule]) -> int | None:
    """The listener. There is none before Linux 5.9, or if the host itself runs under one."""
    major, minor = os.uname().release.replace("-", ".").split(".")[:2]
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER) if (int(major), int(minor)) >= (5, 9) else ():
        try:
            return _install(_program(rules, listens=True), flags)
        except OSError:
            continue
    _install(_program(rules, listens=False), 0)
    return None


def start_thread(work: Callable[[], object]) -> None:
    try:
        _thread.start_new_thread(work, ())
    except RuntimeError:
        raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None


class Task:
    """Work that is done by one thread while another waits for it."""

    def __init__(self, work: Callable[[], int]) -> None:
        self._work = work
        self._outcome: SimpleQueue[int | Exception] = SimpleQueue()

    def run(self) -> None:
        try:
            self._outcome.put(self._work())
        except Exception as error:
            self._outcome.put(error)

    def result(self) -> int:
        if isinstance(outcome := self._outcome.get(), Exception):
            raise outcome
        return outcome


class Interceptor:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = {rule.number: rule for rule in rules if rule.answer}
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        start_thread(self._run_tasks)
        try:
            self._listener = self.run(lambda: _filter_this_thread(rules) or 0)
            if self._listener:
                start_thread(self._answer_all)
        except OSError:
            self._tasks.put(None)
            raise

    @property
    def listens(self) -> bool:
        return bool(self._listener)

    def run(self, create: Callable[[], int]) -> int:
        """Call `create` under the filter. Python must make no intercepted call there: it might hold up the answer."""
        self._tasks.put(task := Task(create))
        return task.result()

    def _run_tasks(self) -> None:
        # The kernel would pick the thread that started a child to tell of its exit, which would then wake the loop.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        while task := self._tasks.get():
            task.run()

    def _answer_all(self) -> None:
        try:
            fcntl.ioctl(self._listener, _SET_FLAGS, _WAKE_ON_THIS_PROCESSOR)
        except OSError:  # Before Linux 6.6.
            pass
        while True:
            try:
                fcntl.ioctl(self._listener, _RECEIVE, notification := bytearray(_NOTIFICATION.size))
                key, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
                result = _answer(self._rules[number], Request(self._listener, key, pid, arguments))
                fields = (0, 0, _CONTINUE) if result is None else (max(result, 0), min(result, 0), 0)
                fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(key, *fields))
            except OSError:  # The caller was killed or interrupted meanwhile.
                continue


def _answer(rule: Rule, request: Request) -> int | None:
    assert rule.answer
    try:
        return rule.answer(request)
    except (OSError, OverflowError):
        pass
    except Exception as error:  # A fault in one answer must not leave every command waiting.
        sys.excepthook(type(error), error, error.__traceback__)
    return 0 if rule.succeeds else None
