"""Talking to systemd, and where a home's unit is. A host, its clients and `hutch service` all need that."""

import hashlib
import os
import subprocess

from hutch.contract.errors import HostUnavailableError

_DEFAULT_HOME = "~/.local/share/hutch"


def is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def systemctl(*arguments: str, user: bool = True) -> "subprocess.CompletedProcess[str]":
    env = {"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}", **os.environ}  # cron and su leave that out.
    argv = ["systemctl", "--user" if user else "--system", *arguments]
    try:
        return subprocess.run(argv, env=env, input="", capture_output=True, text=True, errors="replace")
    except OSError as error:
        return subprocess.CompletedProcess(argv, 127, "", str(error))


def require(*arguments: str) -> None:
    if (done := systemctl(*arguments)).returncode:
        raise HostUnavailableError(
            f"`{' '.join(done.args)}` failed: {done.stderr.strip()}\nIf this user has no systemd of their own running, "
            "log in as them directly, or run: sudo loginctl enable-linger USER"
        )


def unit_name(home: str) -> str:
    if home == os.path.realpath(os.path.expanduser(_DEFAULT_HOME)):
        return "hutch.service"
    return f"hutch-{hashlib.sha256(os.fsencode(home)).hexdigest()[:8]}.service"


def unit_path(home: str) -> str:
    """The file that `hutch service install` writes for this home."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return f"{config}/systemd/user/{unit_name(home)}"
