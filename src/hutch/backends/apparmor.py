"""Hutch's AppArmor profile, for machines that deny user namespaces, or capabilities in them, to other programs.

A profile belongs to a program's path and cannot name a user. So it is given to a copy of `env` that only one user can
run, and sandboxes are started through that. All that it starts stays in the profile, so it holds for any bubblewrap,
and the machine's own profile for bubblewrap is left as it is for every other program.
"""

import os
import shlex
import sys
from pathlib import Path

_RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_CAPABILITIES = (
    # bubblewrap's, while it builds a sandbox.
    "sys_admin", "net_admin", "sys_ptrace", "sys_resource", "dac_read_search", "mknod",
    # Those that the root of an image keeps.
    "chown", "dac_override", "fowner", "fsetid", "kill", "net_bind_service", "net_raw", "setfcap", "setgid", "setpcap",
    "setuid", "sys_chroot",
)  # fmt: skip
_PROFILE = """\
# Written by `hutch doctor --fix`. It lets user {uid} start Hutch's sandboxes, and gives no privilege outside them.
abi <abi/4.0>,

profile hutch-{uid} {launcher} flags=(attach_disconnected,mediate_deleted) {{
  userns,
  capability {capabilities},
  mount,
  umount,
  pivot_root,

  # What any program of this user may do. The sandbox bounds these, and denies its programs all of the above but
  # some capabilities.
  file rwlkm /{{**,}},
  file ix /**,
  network,
  unix,
  signal,
  ptrace,
  mqueue,
  dbus,
}}
"""


def restricts() -> bool:
    return _RESTRICTION.exists() and _RESTRICTION.read_text().strip() == "1"


def launcher_path(uid: int) -> Path:
    return Path(f"/usr/local/libexec/hutch/{uid}/env")


def profile_path(uid: int) -> Path:
    return Path(f"/etc/apparmor.d/hutch-{uid}")


def profile(uid: int) -> str:
    return _PROFILE.format(uid=uid, launcher=launcher_path(uid), capabilities=" ".join(_CAPABILITIES))


def launcher(uid: int) -> list[str]:
    """Arguments to put before a command that makes a user namespace as that user."""
    return [str(path)] if os.path.exists(path := launcher_path(uid)) else []


def advice() -> str:
    """With the interpreter's path, which sudo's PATH would lack."""
    return f"To mend that, once: sudo {shlex.quote(sys.executable)} -m hutch doctor --fix"
