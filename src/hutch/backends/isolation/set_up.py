"""The set-up stage: what is done in a sandbox's new namespaces before bubblewrap builds the sandbox there.

bubblewrap makes the namespaces and waits. A process of this program joins them from outside, with every capability
that counts in them, does its work and exits. Only then does bubblewrap go on, bind what was mounted here, drop its
capabilities and load the filter. So nothing that runs in a sandbox ever has this stage's powers, and the stage never
follows a path that a guest or an image controls: its mount points are in an empty tmpfs of its own.

A plan's mounts do have such paths. So for those it comes back once the sandbox is built, and nothing outside it can be
reached from its root any more.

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
import stat
import struct
import sys
from collections.abc import Callable, Iterator

NAMESPACES = ("user", "mnt", "net")
"""In the order of joining: the first gives the capabilities for the others."""
NETWORK_NAMESPACES = ("user", "net")
SERVICE_NAMESPACES = ("user", "net", "uts")
BIND_NAMESPACES = ("user", "mnt")
MOUNTS = "mounts"
"""A folder of the store. In a sandbox's mount namespace alone, it has a numbered mount point for each mount."""
JOINING = "join the sandbox's namespaces"

libc = ctypes.CDLL(None, use_errno=True)
_setns, _mount = libc.setns, libc.mount
MS_NOSUID, MS_NODEV = 2, 4
_unshare, _syscall = libc.unshare, libc.syscall
_NEW_MOUNTS, _NEW_USERS = 0x2_0000, 0x1000_0000
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_CLONE, _TOP_ONLY, _WHOLE_TREE, _BETWEEN_DESCRIPTORS = 1, 0x1000, 0x9000, 0x44
MS_RDONLY, _MS_PRIVATE, _MAP_OWNERS = 1, 0x4_0000, 0x10_0000
_HERE, _MOST_LINKS, _NOBODY = -100, 40, 65_534


@contextlib.contextmanager
def step(doing: str) -> Iterator[None]:
    """Name what a block does, for its error."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, doing) from None


def checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), "")


def mount(kind: str, place: str, options: str, flags: int = MS_NOSUID | MS_NODEV) -> None:
    checked(_mount(kind.encode(), place.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode()))


def restrict(place: str, flags: int, whole_tree: bool = True) -> None:
    """Add to the flags of a mount."""
    scope = _WHOLE_TREE if whole_tree else _TOP_ONLY
    _call(_MOUNT_SETATTR, _HERE, os.fsencode(place), scope, struct.pack("4Q", flags, 0, 0, 0), 32)


def write(path: str, content: bytes) -> None:
    """To a file of the kernel's."""
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, content)
    finally:
        os.close(fd)


def set_up(namespaces: list[int], as_root: bool, store: str, mounts: list[tuple[str, str]]) -> None:
    """`mounts` has the type and options of each file system."""
    with step(JOINING):
        # An overlay acts for ever with the ids of whoever mounted it, so none of the real root's may be kept.
        if as_root:
            os.setgroups([])
        # bubblewrap brings the loopback up later, and fails if that has been done.
        for namespace in namespaces:
            checked(_setns(namespace, 0))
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

    allow_low_ports_and_ping(last_ping_group())


def last_ping_group() -> int:
    """The kernel compares the ids that groups have outside, and takes a range that runs backwards there for none."""
    with open("/proc/self/gid_map", "rb") as file:
        rows = [[int(word) for word in line.split()] for line in file]
    (_, root_outside, _), (first, outside, count) = rows[0], rows[-1]
    return first + count - 1 if outside >= root_outside else 0


def allow_low_ports_and_ping(last_group: int) -> None:
    """For every user, as under Docker. Both settings belong to the sandbox's own network."""
    with contextlib.suppress(OSError):  # /proc/sys may be read-only. `hutch doctor` says what is then lost.
        write("/proc/sys/net/ipv4/ip_unprivileged_port_start", b"0")
        write("/proc/sys/net/ipv4/ping_group_range", b"0 %d" % last_group)


def configure_network(namespaces: list[int], requests: list[tuple[int, bytes]]) -> None:
    """Send netlink requests, each with its protocol. The kernel has answered a failed one when `send` returns."""
    with step(JOINING):
        for namespace in namespaces:
            checked(_setns(namespace, 0))
    for protocol, request in requests:
        with step("configure the network"), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
            kernel.send(request)
            with contextlib.suppress(BlockingIOError):
                code = -int.from_bytes(kernel.recv(4096, socket.MSG_DONTWAIT)[16:20], sys.byteorder, signed=True)
                if code != errno.EEXIST:  # An earlier host has done it.
                    raise OSError(code, "")


def open_network(namespaces: list[int], hostname: str | None) -> socket.socket:
    """A socket through which the host can connect the sandbox to others. See `container/networks.py`."""
    with step(JOINING):
        for namespace in namespaces:
            checked(_setns(namespace, 0))
    with step("name the sandbox and open its network"):
        if hostname:
            socket.sethostname(hostname)
        return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)


def _call(number: int, *arguments: int | bytes) -> int:
    result: int = _syscall(*[ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments)])
    checked(result < 0)
    return result


def _owners_as_namespace(owner: tuple[int, int], sandbox_id: int) -> int:
    """The map of an id-mapped mount. `owner` is the sandbox's root, and its other users keep their ids outside.

    A folder that the sandbox has given to one of those stays that user's.
    """
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        ours.close()
        theirs.send(b"%d" % _unshare(_NEW_USERS))
        theirs.recv(1)
        os._exit(0)
    theirs.close()
    with ours:
        ours.recv(8)
        for kind, own in zip(("uid", "gid"), owner, strict=True):
            roots = sandbox_id if own in range(sandbox_id, sandbox_id + 65_536) else own
            rows = (roots, sandbox_id, 1), (sandbox_id + 1, sandbox_id + 1, 65_535)
            write(f"/proc/{child}/{kind}_map", b"".join(b"%d %d %d\n" % row for row in rows))
        return os.open(f"/proc/{child}/ns/user", os.O_RDONLY)


def _set_attributes(tree: int, flags: int, owners: int = 0) -> None:
    """Private, so that no later mount passes between the machine and the sandbox."""
    _call(_MOUNT_SETATTR, tree, b"", _WHOLE_TREE, struct.pack("4Q", flags, 0, _MS_PRIVATE, owners), 32)


def bind(
    namespaces: list[int], sandbox_id: int | None, source: str, target: str, read_only: bool,
    owner: tuple[int, int] | None, reserved: tuple[str, ...],
) -> None:  # fmt: skip
    """`sandbox_id` is for a root host."""
    users, mounts = namespaces
    with step(JOINING):
        if sandbox_id:
            os.setgroups([])
        else:  # An ordinary user can copy a mount only in a namespace of its own.
            checked(_setns(users, 0))
            checked(_unshare(_NEW_MOUNTS))
    with step("open the folder"):
        folder = os.open(source, os.O_PATH)
        if not ((is_file := stat.S_ISREG(mode := os.fstat(folder).st_mode)) or stat.S_ISDIR(mode)):
            raise OSError(errno.ENOTDIR, "")
        if os.readlink(f"/proc/self/fd/{folder}") != source:  # A link has been put in since the host looked.
            raise OSError(errno.ELOOP, "")
    with step("copy the folder's mount, which takes Linux 5.12"):
        tree = _call(_OPEN_TREE, folder, b"", _CLONE | _WHOLE_TREE)
        _set_attributes(tree, MS_NOSUID | MS_NODEV | MS_RDONLY * read_only)
    if owner and sandbox_id:
        with step("map the folder's owner, as a root host must, on this kind of file system"):
            _set_attributes(tree, _MAP_OWNERS, _owners_as_namespace(owner, sandbox_id))

    place = _enter_and_make(namespaces if sandbox_id else [mounts], target, reserved, is_file)
    with step("mount the folder"):
        _call(_MOVE_MOUNT, tree, b"", place, b"", _BETWEEN_DESCRIPTORS)


def add_tmpfs(namespaces: list[int], as_root: bool, target: str, options: str, reserved: tuple[str, ...]) -> None:
    if as_root:
        os.setgroups([])
    place = _enter_and_make(namespaces, target, reserved, is_file=False)
    with step("mount tmpfs"):
        os.fchdir(place)
        mount("tmpfs", ".", options)


def seal(namespaces: list[int], writable: tuple[str, ...]) -> None:
    with step(JOINING):
        for namespace in namespaces:
            checked(_setns(namespace, 0))
    with step("make the root read-only"):
        if os.statvfs("/").f_flag & os.ST_RDONLY:  # An earlier host has done it.
            return
        for path in writable:
            if os.path.isfile(path) and not os.path.islink(path):
                file = os.open(path, os.O_PATH | os.O_NOFOLLOW)
                _call(
                    _MOVE_MOUNT,
                    _call(_OPEN_TREE, file, b"", _CLONE | _WHOLE_TREE),
                    b"",
                    file,
                    b"",
                    _BETWEEN_DESCRIPTORS,
                )
        restrict("/", MS_RDONLY, whole_tree=False)


def _enter_and_make(namespaces: list[int], target: str, reserved: tuple[str, ...], is_file: bool) -> int:
    """Become the root of a sandbox that has been built, and make a mount point there. Returns it, open.

    The kernel follows no link here, so another Computer that shares a folder on the way cannot slip one in.
    """
    with step(JOINING):
        for namespace in namespaces:
            checked(_setns(namespace, 0))
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)
    os.umask(0o022)
    making = f"make the target a {'file' if is_file else 'folder'}"
    place, reached, ahead, links = os.open("/", os.O_PATH), "/", _names(target), 0
    above: set[str] = set()  # The users who can change the way so far.
    steering: set[str] = set()  # Those who could have made or moved a link on it.
    while ahead:
        name = ahead.pop()
        above |= (here := _writers(place))
        if is_missing := not os.access(name, os.F_OK, dir_fd=place, follow_symlinks=False):
            _check_is_theirs(steering, here)
            steering.clear()  # What follows is new.
        with step(making):
            if (path := os.path.normpath(os.path.join(reached, name))) in reserved:
                raise OSError(errno.EBUSY, "")
            with contextlib.suppress(FileExistsError):
                if is_missing and is_file and not ahead:
                    os.mknod(name, stat.S_IFREG | 0o644, dir_fd=place)
                elif is_missing:
                    os.mkdir(name, dir_fd=place)
            found = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=place)
            if not stat.S_ISLNK(os.fstat(found).st_mode):
                os.close(place)
                place, reached = found, path
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, "")
            ahead += _names(text := os.readlink("", dir_fd=found))
        steering |= above | _writers(found)
        if text.startswith("/"):
            place, reached = os.open("/", os.O_PATH), "/"
    _check_is_theirs(steering, _writers(place))
    if reached == "/":
        raise OSError(errno.EBUSY, making)
    if not (stat.S_ISREG if is_file else stat.S_ISDIR)(os.fstat(place).st_mode):
        raise OSError(errno.EEXIST, making)
    return place


def _writers(fd: int) -> set[str]:
    """Who but root can change it. The `host` image's /usr is nobody's, and read-only."""
    status = os.fstat(fd)
    if status.st_uid == _NOBODY and os.fstatvfs(fd).f_flag & os.ST_RDONLY:
        return set()
    shared = 0 if stat.S_ISLNK(status.st_mode) or status.st_mode & stat.S_ISVTX else status.st_mode
    can = {f"user {status.st_uid}": status.st_uid, f"group {status.st_gid}": status.st_gid and shared & stat.S_IWGRP}
    return {who for who, may in (can | {"anyone": shared & stat.S_IWOTH}).items() if may}


def _check_is_theirs(steering: set[str], writers: set[str]) -> None:
    """A user could otherwise have a folder that it writes put over /etc."""
    if steering - writers and "anyone" not in writers:
        raise OSError(errno.EACCES, "follow a link that a user can change to a place that the user cannot")


def _names(path: str) -> list[str]:
    """The last one first."""
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


_WORK: dict[str, Callable[..., socket.socket | None]] = {
    "store": set_up, "source": bind, "options": add_tmpfs, "requests": configure_network, "hostname": open_network,
    "writable": seal,
}  # fmt: skip
"""By a key that only its requests have."""


def main() -> None:
    """Each request on stdin has a socket for the answer, and the namespaces. The end of stdin is that of the host."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the children.
    requests = socket.socket(fileno=0)
    while (request := socket.recv_fds(requests, 1 << 16, 1 + len(NAMESPACES)))[0]:
        message, (answer, *namespaces), _, _ = request
        is_child, outcome, opened = False, "0", None
        try:
            with step("fork"):
                is_child = not os.fork()
            if is_child:
                sys.meta_path.clear()  # In a sandbox's mounts, whatever was imported would be the sandbox's.
                asked = marshal.loads(message)
                opened = next(work for key, work in _WORK.items() if key in asked)(namespaces, **asked)
        except OSError as error:
            outcome = f"{error.errno} {error.strerror}"
        except Exception as error:  # Printing a traceback would open the sandbox's files too.
            outcome = f"{errno.EIO} go on after a {type(error).__name__}"
        if is_child or outcome != "0":
            with contextlib.suppress(ConnectionError):  # The host has gone.
                if opened:
                    socket.send_fds(socket.socket(fileno=answer), [outcome.encode()], [opened.fileno()])
                else:
                    os.write(answer, outcome.encode())
        if is_child:
            os._exit(0)
        for fd in (answer, *namespaces):
            os.close(fd)


if __name__ == "__main__":
    main()
