import pytest
from faults.leaks import processes_of
from hosts import Host, eventually

import hutch
from hutch.contract import HostUnavailableError

DYING_BEFORE_ITS_FIRST_REQUEST = """
import os, sys
if sys.orig_argv[-1] == "serve":
    from hutch.host.storage import snapshot_changes
    snapshot_changes._manifest = lambda *_: os.kill(os.getpid(), 9)
"""


def test_a_temporary_guest_that_was_asked_nothing_yet_goes_with_its_host(folder):
    (folder / "sitecustomize.py").write_text(DYING_BEFORE_ITS_FIRST_REQUEST)
    with Host(env={"PYTHONPATH": str(folder)}) as host:
        snapshot = (computer := host.client.computer("compared")).snapshots.create()
        computer.sleep()
        with hutch.connect(host.url, host.token, retry_seconds=0) as client, pytest.raises(HostUnavailableError):
            client.get("compared").snapshots.changes(snapshot)
        eventually(lambda: not processes_of(host, host.folder.name))
