"""What works on this machine, as the home's host finds it. With no host running, one is started on a scratch home."""

import contextlib
import os
import tempfile

import hutch
from hutch import _systemd
from hutch._home import find_home
from hutch.contract import Check, HostUnavailableError, HutchError, NotFoundError


def examine() -> list[Check]:
    try:
        home = find_home()
        expected = bool(os.environ.get("HUTCH_URL")) or os.path.exists(_systemd.unit_path(home))
        with hutch.connect(start=expected, retry_seconds=0) as client:
            try:
                info = client.info()
            except HostUnavailableError:
                if expected:
                    raise
                return [*_try_beside(home), Check("host", True, False, "none is running, so a trial one was asked")]
            try:
                return [*_ask(client), Check("host", True, False, f"the running one was asked: pid {info.pid}")]
            except NotFoundError:
                older = "The running host is too old to be asked, so a trial one was. Replace it: hutch stop"
                return [*_try_beside(home), Check("host", False, False, older)]
    except (HutchError, OSError) as error:
        return [Check("host", False, True, error.message if isinstance(error, HutchError) else str(error))]


def _ask(client: "hutch.Client") -> list[Check]:
    sandbox, *others = client.check().checks
    if sandbox.works:
        try:
            with client.computer() as computer:
                computer.exec("true", timeout_ms=60_000)
        except HutchError as error:
            sandbox = Check(sandbox.name, False, True, error.message)
    return [sandbox, *others]


def _try_beside(home: str) -> list[Check]:
    """What can be mounted depends on the file system, so the scratch home is on that of the real one."""
    with contextlib.suppress(FileExistsError):
        os.makedirs(home, 0o700)
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=home) as scratch, hutch.Host(scratch) as host:
        return _ask(host)
