"""The set-up stage: what is done in a sandbox's new namespaces before bubblewrap builds the sandbox there.

bubblewrap makes the namespaces and waits. A process of this program joins them from outside, with every capability
that counts in them, does its work and exits. Only then does bubblewrap go on, bind what was mounted here, drop its
capabilities and load the filter. So nothing that runs in a sandbox ever has this stage's powers, and the stage never
follows a path that a guest or an image controls: its mount points are in an empty tmpfs of its own.

It also comes back to a running sandbox that has been given a network, and configures that. It then joins neither the
sandbox's mounts nor its processes, so nothing there can see it.

`stage.py` runs this file once for a host, with the standard library alone. It forks for each sandbox, because joining
a user namespace cannot be undone and takes a process with one thread. That costs far less than starting a program.
"""

import contextlib
import ctypes
import errno
import marshal
import os
import signal
import socket
import sys
from collections.abc import Iterator

NAMESPACES = ("user", "mnt", "net")
"""In the order of joining: the first gives the capabilities for the others."""
NETWORK_NAMESPACES = ("user", "net")
MOUNTS = "mounts"
"""A folder of the store. In a sandbox's mount namespace alone, it has a numbered mount point for each mount."""
JOINING = "join the sandbox's namespaces"

_libc = ctypes.CDLL(None, use_errno=True)
_setns, _mount = _libc.setns, _libc.mount
_MS_NOSUID, _MS_NODEV = 2, 4


@contextlib.contextmanager
def step(doing: str) -> Iterator[None]:
    """Name what a block does, for its error."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, doing) from None


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), "")


def mount(kind: str, place: str, options: str) -> None:
    _checked(
        _mount(kind.encode(), place.encode(), kind.encode(), ctypes.c_ulong(_MS_NOSUID | _MS_NODEV), options.encode())
    )


def set_up(namespaces: list[int], as_root: bool, store: str, mounts: list[tuple[str, str]]) -> None:
    """`mounts` has the type and options of each file system."""
    with step(JOINING):
        # An overlay acts for ever with the ids of whoever mounted it, so none of the real root's may be kept.
        if as_root:
            os.setgroups([])
        # bubblewrap brings the loopback up later, and fails if that has been done.
        for namespace in namespaces:
            _checked(_setns(namespace, 0))
        # Become the sandbox's root, which is to own what is made here.
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)
        # Layers are named from here, since the path of a home may have the commas and colons that divide options.
        os.chdir(store)
        # No mount leaves this namespace: the kernel made its mounts slaves when a new user namespace got them.
        mount("tmpfs", MOUNTS, "mode=755")

    for number, (kind, options) in enumerate(mounts):
        with step(f"mount {kind}"):
            os.mkdir(f"{MOUNTS}/{number}")
            mount(kind, f"{MOUNTS}/{number}", options)

    with contextlib.suppress(OSError):  # /proc/sys may be read-only. `hutch doctor` says what is then lost.
        _allow_low_ports_and_ping()


def _allow_low_ports_and_ping() -> None:
    """For every user, as under Docker. Both settings belong to the sandbox's own network."""
    with open("/proc/self/gid_map", "rb") as file:
        rows = [[int(word) for word in line.split()] for line in file]
    (_, root_outside, _), (first, outside, count) = rows[0], rows[-1]
    # The kernel compares the ids that they have outside, and takes a range that runs backwards there for an empty one.
    last_group = first + count - 1 if outside >= root_outside else 0
    for name, value in (("ip_unprivileged_port_start", b"0"), ("ping_group_range", b"0 %d" % last_group)):
        with open(f"/proc/sys/net/ipv4/{name}", "wb", buffering=0) as file:
            file.write(value)


def configure_network(namespaces: list[int], requests: list[tuple[int, bytes]]) -> None:
    """Send netlink requests, each with its protocol. The kernel has answered a failed one when `send` returns."""
    with step(JOINING):
        for namespace in namespaces:
            _checked(_setns(namespace, 0))
    for protocol, request in requests:
        with step("configure the network"), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
            kernel.send(request)
            with contextlib.suppress(BlockingIOError):
                code = -int.from_bytes(kernel.recv(4096, socket.MSG_DONTWAIT)[16:20], sys.byteorder, signed=True)
                if code != errno.EEXIST:  # An earlier host has done it.
                    raise OSError(code, "")


def main() -> None:
    """Each request on stdin has a socket for the answer, and the namespaces. The end of stdin is that of the host."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the children.
    requests = socket.socket(fileno=0)
    while (request := socket.recv_fds(requests, 1 << 16, 1 + len(NAMESPACES)))[0]:
        message, (answer, *namespaces), _, _ = request
        is_child, outcome = False, "0"
        try:
            with step("fork"):
                is_child = not os.fork()
            if is_child:
                asked = marshal.loads(message)
                (configure_network if "requests" in asked else set_up)(namespaces, **asked)
        except OSError as error:
            outcome = f"{error.errno} {error.strerror}"
        if is_child or outcome != "0":
            with contextlib.suppress(ConnectionError):  # The host has gone.
                os.write(answer, outcome.encode())
        if is_child:
            os._exit(0)
        for fd in (answer, *namespaces):
            os.close(fd)


if __name__ == "__main__":
    main()
