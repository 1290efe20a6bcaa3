"""A systemd user unit for a home's host, and the unit's main process.

systemd cannot restart a service whose cgroup still holds guests: it starts the new process in the unit's own cgroup,
and the kernel allows none there while that has children with limits. So the main process stays, and restarts the host.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import hutch
from hutch import _systemd
from hutch._home import EXIT_RESTART
from hutch.backends.container import cgroups
from hutch.contract import HostUnavailableError, HutchError

_UNIT = """\
# Written by `hutch service install`, which replaces it. Put changes in a drop-in: systemctl --user edit {name}
[Unit]
Description=Hutch host

[Service]
ExecStart=/usr/bin/env {command}
ExecReload=/usr/bin/env kill -HUP $MAINPID
{environment}
Delegate=yes
OOMPolicy=continue
TasksMax=infinity
KillMode=mixed
Restart=on-abnormal

[Install]
WantedBy=default.target
"""
_SETTINGS = ("PATH", "PYTHONPATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "HUTCH_TOKEN", "HUTCH_VM_ACCEL")
_FAILURES_IN_A_ROW, _STEADY_SECONDS = 3, 60


def _quoted(text: str) -> str:
    """As one word of a unit file."""
    plain = range(0x20, 0x7F)
    spelled = (chr(byte) if byte in plain and byte not in b'"\\' else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return '"' + "".join(spelled).replace("%", "%%") + '"'


def unit_text(home: str, serve_arguments: Sequence[str], env: Mapping[str, str]) -> str:
    kept = {name: value for name, value in env.items() if name in _SETTINGS or name.lower().endswith("_proxy")}
    command = [sys.executable, "-m", "hutch", "service", "run", "--", *serve_arguments]
    return _UNIT.format(
        name=_systemd.unit_name(home),
        command=" ".join(_quoted(word).replace("$", "$$") for word in command),
        environment="\n".join(
            f"Environment={_quoted('='.join(pair))}" for pair in (kept | {"HUTCH_HOME": home}).items()
        ),
    )


def require_systemd() -> None:
    if not _systemd.is_running():
        raise HostUnavailableError("This machine does not run systemd. Have its own init start `hutch serve`.")
    _systemd.require("show", "--property=Version")


def install(home: str, serve_arguments: Sequence[str]) -> None:
    """Write the unit, and start it now and at each login. No other host may have the home."""
    path = Path(_systemd.unit_path(home))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)  # It may hold a token, or a proxy's password.
    path.write_text(unit_text(home, serve_arguments, os.environ))
    try:
        _systemd.require("daemon-reload")
        _systemd.require("enable", path.name)
        _systemd.require("restart", path.name)
        with hutch.connect(home=home) as client:
            client.info()
    except HutchError:
        with contextlib.suppress(HutchError):
            remove(home)  # Otherwise no client could start a host.
        raise


def remove(home: str) -> None:
    path = Path(_systemd.unit_path(home))
    try:
        if _systemd.is_running():
            _systemd.require("disable", "--now", path.name)
    finally:
        path.unlink()
    if _systemd.is_running():
        _systemd.systemctl("daemon-reload")


def lingers() -> bool:
    """The user's services run while they are logged out."""
    argv = ["loginctl", "show-user", "--property=Linger", "--value", str(os.geteuid())]
    with contextlib.suppress(OSError):
        return subprocess.run(argv, capture_output=True).stdout.strip() == b"yes"
    return False


def supervise(home: str, serve_arguments: Sequence[str]) -> int:
    """Keep a host running until `hutch stop` or SIGTERM, which put Computers to sleep. SIGHUP replaces the host."""
    cgroups.find()  # Steps down into the host's leaf, while this is the unit's only process.
    awaited = {signal.SIGCHLD, signal.SIGHUP, signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    argv = [sys.executable, "-m", "hutch", "serve", "--supervised", *serve_arguments]
    failures, stopping = 0, False
    while True:
        began, host = time.monotonic(), os.posix_spawn(argv[0], argv, os.environ, setsigmask=(), setpgroup=0)
        while not (ended := os.waitpid(host, os.WNOHANG))[0]:
            if stopping:
                with contextlib.suppress(HutchError), hutch.connect(home=home, start=False, retry_seconds=0) as client:
                    client.stop()
            caught = signal.sigtimedwait(awaited, 0.5) if stopping else signal.sigwaitinfo(awaited)
            if caught and caught.si_signo == signal.SIGHUP:
                os.kill(host, signal.SIGTERM)
            elif caught and caught.si_signo != signal.SIGCHLD:
                stopping = True
        code = os.waitstatus_to_exitcode(ended[1])
        failed = code > 0 and code != EXIT_RESTART
        failures = failures + 1 if failed and time.monotonic() - began < _STEADY_SECONDS else 0
        if code == 0 or failures == _FAILURES_IN_A_ROW:
            return code
        if code != EXIT_RESTART:
            print(f"The host ended with {code}. Starting another.", file=sys.stderr)
            time.sleep(0.5)
