"""Starting a host in the background, for a client that finds none."""

import fcntl
import os
import subprocess
import sys
import threading
import time

from hutch import _systemd
from hutch._home import EXIT_HOME_IN_USE, LOG, SOCKET
from hutch.client.wire import Address, dial
from hutch.contract.errors import HostUnavailableError

_UNUSED_SECONDS = 600
_HANDOVER_SECONDS = 10
"""How long a host that is stopping, or still starting, may hold the home without answering."""
_START_SECONDS = 120
_LOG_BYTES = 1024 * 1024


def start_host(home: str) -> None:
    """Return once a host answers on the home's socket. Clients that start at once take turns, so one host starts."""
    if os.path.exists(_systemd.unit_path(home)):
        _start_service(home)
        return
    try:
        os.makedirs(home, 0o700, exist_ok=True)
        with open(f"{home}/{LOG}", "a+b") as log, open(f"{home}/start.lock", "ab") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            began = time.monotonic()
            while not _answers(home):
                if log.seek(0, os.SEEK_END) > _LOG_BYTES:
                    log.truncate(log.seek(0))
                earlier = log.tell()
                code = _spawn_host(home, log.fileno())
                if code is not None and (code != EXIT_HOME_IN_USE or time.monotonic() - began > _HANDOVER_SECONDS):
                    said = os.pread(log.fileno(), 4096, earlier).decode(errors="replace").strip()
                    cause = said.removeprefix("hutch: ") or f"It exited with {code}. Run `hutch serve` to see why."
                    raise HostUnavailableError(f"No host could be started. {cause}")
    except OSError as error:
        raise HostUnavailableError(f"{home} cannot be a home: {error.strerror}. Set HUTCH_HOME to another.") from None


def _start_service(home: str) -> None:
    """A host started from here would take the home from the service, and have no cgroup."""
    unit, deadline = _systemd.unit_name(home), time.monotonic() + _START_SECONDS
    advice = f"See `journalctl --user -u {unit}`, or do without it: hutch service remove"
    started = False
    while not _answers(home):
        state = _systemd.systemctl("is-active", unit).stdout.strip()
        if (started and state == "failed") or time.monotonic() > deadline:
            raise HostUnavailableError(f"The service's host did not start. {advice}")
        if state != "active":
            if (done := _systemd.systemctl("start", unit)).returncode:
                raise HostUnavailableError(f"The service could not be started: {done.stderr.strip()}\n{advice}")
            started = True
        time.sleep(0.1)


def _spawn_host(home: str, log: int) -> int | None:
    """Start a host. Returns its exit code if it ends before any answers."""
    host = subprocess.Popen(
        [sys.executable, "-m", "hutch", "serve", "--exit-after", str(_UNUSED_SECONDS)],
        env={**os.environ, "HUTCH_HOME": home}, cwd="/", start_new_session=True,
        stdin=subprocess.DEVNULL, stdout=log, stderr=log,
    )  # fmt: skip
    deadline = time.monotonic() + _START_SECONDS
    while host.poll() is None:
        if _answers(home):
            threading.Thread(target=host.wait, name="hutch-reaper", daemon=True).start()
            return None
        if time.monotonic() > deadline:
            host.kill()
        time.sleep(0.005)
    return host.returncode


def _answers(home: str) -> bool:
    try:
        dial(Address(f"{home}/{SOCKET}")).close()
    except (FileNotFoundError, ConnectionRefusedError):
        return False
    return True
