"""The fork server: a guest that has loaded its code and runs nothing, from which Computers' guests are forked.

That spares a start both bubblewrap and a new Python, and lets guests share most of their memory. The server is itself
in bubblewrap, which shows it the store and what sandboxes are lent, and runs it from a read-only mount. No sandbox can
see it. It is told nothing about any Computer, so no fork finds a trace of another in its memory.

A fork gives itself what `boundary.py` has bubblewrap give, and only then becomes a guest. It makes few objects on the
way, since each page that it touches is copied. `forking.py` is the host's side.
"""

import contextlib
import ctypes
import errno
import fcntl
import marshal
import os
import signal
import socket
import struct
import sys
from collections.abc import Sequence

from hutch.backends.isolation import fork_tree, set_up
from hutch.backends.isolation.set_up import checked

_python = ctypes.PyDLL(None, use_errno=True)
_prctl, _capset, _syscall = _python.prctl, _python.capset, _python.syscall
_before_fork = _python.PyOS_BeforeFork
_in_parent, _in_child = _python.PyOS_AfterFork_Parent, _python.PyOS_AfterFork_Child
_CLONE3, _WRITE_THREAD_ID = 435, 0x100_0000
_NAMESPACES = {
    "mnt": 0x2_0000, "cgroup": 0x200_0000, "uts": 0x400_0000, "ipc": 0x800_0000, "user": 0x1000_0000,
    "pid": 0x2000_0000, "net": 0x4000_0000,
}  # fmt: skip
_SET_NAME, _SET_SECCOMP, _DROP_BOUND, _NO_NEW_PRIVILEGES, _AMBIENT = 15, 22, 24, 38, 47
_FILTER = _RAISE = 2
_SET_DEVICE_FLAGS, _LOOPBACK_UP = 0x8914, struct.pack("16sH22x", b"lo", 1)
_OWN_CAPABILITIES = struct.pack("Ii", 0x2008_0522, 0)
_LONGEST_REQUEST, _DESCRIPTORS_BYTES = 1 << 16, socket.CMSG_LEN(16 * 4)


def _control(option: int, first: object, second: object = 0) -> None:
    checked(_prctl(option, first, second, 0, 0))


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _receive(channel: socket.SocketType, size: int) -> tuple[bytes, list[int]]:
    message, attached, _, _ = channel.recvmsg(size, _DESCRIPTORS_BYTES)
    return message, memoryview(attached[0][2]).cast("i").tolist() if attached else []


def _clone_arguments() -> bytes:
    """glibc's `fork` cannot make namespaces. Like it, these have the kernel put the child's id in glibc's record.

    glibc tells debuggers where that is.
    """
    _python.pthread_self.restype = ctypes.c_size_t
    with contextlib.suppress(ValueError):
        _, _, offset = (ctypes.c_uint32 * 3).in_dll(_python, "_thread_db_pthread_tid")
        if ctypes.c_int.from_address(address := _python.pthread_self() + offset).value == os.getpid():
            return struct.pack(
                "8Q", sum(_NAMESPACES.values()) | _WRITE_THREAD_ID, 0, address, 0, signal.SIGCHLD, 0, 0, 0
            )
    raise OSError(errno.ENOSYS, "")


class _Server:
    def __init__(self) -> None:
        self._clone_arguments = _clone_arguments()
        self._capabilities = range(int(_read("/proc/sys/kernel/cap_last_cap")) + 1)
        self._last_ping_group = set_up.last_ping_group()
        # A fork has the server's ids, under the same numbers.
        self._id_files = {"setgroups": _read("/proc/self/setgroups")}
        for name in ("uid_map", "gid_map"):
            rows = [line.split() for line in _read(f"/proc/self/{name}").splitlines()]
            self._id_files[name] = b"".join(b"%b %b %b\n" % (first, first, count) for first, _, count in rows)

    def fork(self) -> int:
        """Like `os.fork`, but the child is the first process of new namespaces."""
        _before_fork()
        pid: int = _syscall(_CLONE3, self._clone_arguments, len(self._clone_arguments))
        (_in_parent if pid else _in_child)()
        checked(pid < 0)
        return pid

    def give_ids(self, pid: int) -> None:
        for name, content in self._id_files.items():
            set_up.write(f"/proc/{pid}/{name}", content)

    def become_sandbox(self, host: socket.SocketType) -> int:
        """Returns the guest's listening socket. The host sends its request once the ids have been given."""
        _control(_SET_NAME, b"hutch-guest")
        os.setsid()
        message, fds = _receive(host, _LONGEST_REQUEST)
        asked = marshal.loads(message)
        if len(fds) != asked["descriptors"]:
            raise OSError(errno.EMFILE, "")
        for _ in range(asked["cgroups"]):
            os.write(fds[-1], b"0")
            os.close(fds.pop())
        any_socket = socket.SocketType(socket.AF_UNIX)
        fcntl.ioctl(any_socket, _SET_DEVICE_FLAGS, _LOOPBACK_UP)
        any_socket.close()
        set_up.allow_low_ports_and_ping(self._last_ping_group)
        socket.sethostname(asked["hostname"])
        fork_tree.build(asked["store"], asked["tree"])

        log, *kept = fds
        nothing = os.open(os.devnull, os.O_RDWR)
        for number, fd in enumerate((nothing, nothing, log)):  # The server's own would connect all forks.
            os.dup2(fd, number)
        os.close(nothing)
        os.close(log)
        self._keep_only(asked["capabilities"])
        _control(_NO_NEW_PRIVILEGES, 1)
        _control(_SET_SECCOMP, _FILTER, struct.pack("HP", len(asked["seccomp"]) // 8, _address_of(asked["seccomp"])))
        host.send(marshal.dumps(kept))
        return kept[0]

    def _keep_only(self, capabilities: Sequence[int]) -> None:
        for number in self._capabilities:
            if number not in capabilities:
                _control(_DROP_BOUND, number)
        high, low = divmod(sum([1 << number for number in capabilities]), 1 << 32)
        sets = struct.pack("6I", low, low, low, high, high, high)  # Effective, permitted and inheritable.
        checked(_capset(_OWN_CAPABILITIES, sets))
        for number in capabilities:
            _control(_AMBIENT, _RAISE, number)


def _address_of(data: bytes) -> int:
    return int.from_bytes(ctypes.c_char_p(data), sys.byteorder)


def _report(channel: socket.SocketType, error: BaseException) -> None:
    code, doing = errno.EIO, f"go on after {error!r}"
    if isinstance(error, OSError) and error.errno:
        code, doing = error.errno, "" if error.strerror == os.strerror(error.errno) else error.strerror or ""
    with contextlib.suppress(OSError):  # The host has given up.
        channel.send(marshal.dumps((code, doing)))


def serve(fd: int) -> int:
    """Each request on `fd` is two sockets: one for the server's answer, a pid, and one for the host and the fork.

    Returns only in a fork that has become a sandbox, with the guest's listening socket. Exits when the host does.
    """
    _control(_SET_NAME, b"hutch-forks")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the guests. Each then sets a handler of its own.
    try:
        fork_tree.check_kernel()
        server, requests = _Server(), socket.SocketType(fileno=fd)
    except OSError as error:
        sys.exit(os.strerror(error.errno or errno.EIO))
    while len(fds := _receive(requests, 1)[1]) == 2:
        answer, host, pid = socket.SocketType(fileno=fds[0]), socket.SocketType(fileno=fds[1]), None
        try:
            if not (pid := server.fork()):
                requests.close()
                answer.close()
                return server.become_sandbox(host)
            host.close()  # Now it is open for as long as the fork lives.
            server.give_ids(pid)
            answer.send(marshal.dumps(pid))
        except BaseException as error:
            _report(host if pid == 0 else answer, error)
            if pid == 0:
                os._exit(1)
        finally:
            answer.close()
            host.close()
    os._exit(0)
