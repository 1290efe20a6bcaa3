"""The sandbox's boundary: the namespaces that it gets and the system calls that it is denied.

What it can see of the machine's files is in `root.py`. bubblewrap itself sets no_new_privs. A forked guest gives itself
the same, in `fork_server.py`, so change the two together.
"""

import errno
import functools
import itertools
import resource
import socket
import termios

from hutch import _linux
from hutch.contract.errors import BackendUnavailableError
from hutch.contract.services import CAPABILITIES

HOSTNAME = "hutch"
CPUS = "/sys/devices/system/cpu"
"""All that a sandbox gets of /sys."""

FLAGS = (
    # Named one by one: `--unshare-all` would go on without a user namespace if it could not have one.
    "--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try",
    "--uid", "0", "--gid", "0",
    "--hostname", HOSTNAME,
    "--cap-drop", "ALL",
    "--as-pid-1",  # The guest reaps orphans, ignores signals from inside, and takes everything with it when it ends.
    "--new-session",  # No way to the terminal that the host was started from.
    "--clearenv",
    # There is no `--die-with-parent`: a guest outlives its host.
)  # fmt: skip

FORK_SERVER_FLAGS = (
    # It shares the host's pids, so that its forks outlive it.
    "--unshare-user", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--uid", "0", "--gid", "0",
    "--cap-add", "ALL", "--new-session", "--clearenv",
)  # fmt: skip

USERS_FLAGS = tuple(word for name in CAPABILITIES for word in ("--cap-add", f"CAP_{name}"))
"""What root needs to run an image that has users. They count only inside the sandbox's own user namespace."""

_DENIED = (
    # Namespaces and mounts, which open much of the kernel to an unprivileged user.
    "setns", "mount", "umount", "umount2", "pivot_root", "open_tree", "move_mount", "mount_setattr",
    "fsopen", "fsconfig", "fsmount", "fspick",
    # State that no namespace divides.
    "add_key", "keyctl", "request_key", "syslog", "acct", "quotactl", "quotactl_fd", "open_by_handle_at",
    "settimeofday", "clock_settime", "swapon", "swapoff", "reboot", "kexec_load", "kexec_file_load",
    "init_module", "finit_module", "delete_module", "iopl", "ioperm",
    # Large interfaces with a record of privilege escalation, which ordinary programs do without.
    "bpf", "perf_event_open", "userfaultfd", "modify_ldt", "uselib",
)  # fmt: skip
# Their arguments are out of a filter's sight. "Not implemented" sends libraries to the older calls.
_ABSENT = ("clone3", "io_uring_setup", "io_uring_enter", "io_uring_register")
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
_CLONE_NEWUSER = 0x1000_0000
_LOW_WORD = 0xFFFF_FFFF
_OWNER_ARGUMENTS = {"chown": 1, "fchown": 1, "lchown": 1, "fchownat": 2}
"""Where each call has its user id. The group id follows it."""
# Ids over 65,535, as masks and values, but for -1, which means "as it is". A filter cannot compare one argument twice.
# Unless an id's upper 16 bits are all alike, some bit of them is set and the next one round is not.
_UNMAPPED_IDS = (
    *((0x1_0000 << bit | 0x1_0000 << (bit + 1) % 16, 0x1_0000 << bit) for bit in range(16)),
    (_LOW_WORD, _LOW_WORD - 1),  # NFS's nobody.
)


@functools.cache
def seccomp_program(ignore_chown: bool = False) -> bytes:
    """The filter as BPF. A call made by another architecture's convention kills the caller.

    With a single id, a change of owner can only fail, and take tar or a package's installation with it. `ignore_chown`
    makes it do nothing instead. With subordinate ids, so does a change to an owner beyond them.
    """
    try:
        import pyseccomp as seccomp
    except (RuntimeError, OSError) as error:
        raise BackendUnavailableError("libseccomp is missing. Install it: sudo apt-get install libseccomp2") from error

    rules = seccomp.SyscallFilter(seccomp.ALLOW)

    def deny(code: int, name: str, *conditions: object) -> None:
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) != -1:  # An older libseccomp lacks the newest names.
            rules.add_rule(seccomp.ERRNO(code), name, *conditions)

    for name in _DENIED:
        deny(errno.EPERM, name)
    for name in _ABSENT:
        deny(errno.ENOSYS, name)
    for name, user in _OWNER_ARGUMENTS.items():
        if ignore_chown:
            deny(0, name)
        else:
            for argument, (mask, value) in itertools.product((user, user + 1), _UNMAPPED_IDS):
                deny(0, name, seccomp.Arg(argument, seccomp.MASKED_EQ, mask, value))
    for name in ("clone", "unshare"):
        deny(errno.EPERM, name, seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_NEWUSER, _CLONE_NEWUSER))
    for request in (termios.TIOCSTI, termios.TIOCLINUX):
        deny(errno.EPERM, "ioctl", seccomp.Arg(1, seccomp.MASKED_EQ, _LOW_WORD, request))
    # Setting another process's limits could starve the guest, by its pid or that of any of its threads. The one
    # that is left binds only real-time processes, and the guest keeps faked ids in it.
    sets_anothers = seccomp.Arg(0, seccomp.NE, 0), seccomp.Arg(2, seccomp.NE, 0)
    deny(errno.EPERM, "prlimit64", *sets_anothers, seccomp.Arg(1, seccomp.NE, resource.RLIMIT_RTTIME))
    # A network namespace does not confine every socket family: vsock reaches the hypervisor from anywhere.
    deny(errno.EAFNOSUPPORT, "socket", seccomp.Arg(0, seccomp.GT, max(_FAMILIES)))
    for family in set(range(max(_FAMILIES))) - set(_FAMILIES):
        deny(errno.EAFNOSUPPORT, "socket", seccomp.Arg(0, seccomp.EQ, family))

    with open(_linux.memory_file("seccomp"), "w+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
