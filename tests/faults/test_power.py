import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from needs import needs, needs_root

pytestmark = pytest.mark.timeout(400)

WITHOUT_SYNCING_THE_LEDGER = """
import sys
if sys.orig_argv[-1] == "serve":
    import sqlite3
    def never_sync(action, name, *_):
        return sqlite3.SQLITE_IGNORE if (action, name) == (sqlite3.SQLITE_PRAGMA, "synchronous") else sqlite3.SQLITE_OK
    def connect(*arguments, connect=sqlite3.connect, **options):
        db = connect(*arguments, **options)
        db.execute("PRAGMA synchronous = NORMAL")
        db.set_authorizer(never_sync)
        return db
    sqlite3.connect = connect
"""


def cut_power(cuts, *options, **env):
    needs_root("to mount a disk image")
    needs("mkfs.ext4", "losetup", "busybox", "skopeo", "umoci")
    if not os.path.exists("/dev/loop-control"):
        pytest.skip("this machine has no loop devices")
    argv = [sys.executable, "-m", "faults.power", "--cuts", str(cuts), *options]
    return subprocess.run(argv, cwd=Path(__file__).parent.parent, env=os.environ | env, capture_output=True, text=True)


def test_power_cuts_lose_what_was_not_synced_and_nothing_that_was_acknowledged():
    done = cut_power(4)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert counts["cuts"] == 4 and counts["controls lost"] and counts["writes"] and counts["commands succeeded"]


def test_power_cuts_catch_a_ledger_that_is_not_synced(folder):
    """Commands alone: other work may sync the whole disk just before a cut, or trip over the loss in its own way."""
    (folder / "sitecustomize.py").write_text(WITHOUT_SYNCING_THE_LEDGER)
    done = cut_power(4, "--only", "command", PYTHONPATH=str(folder))
    signs = "ran twice", "a replay ran", "a result changed"
    assert done.returncode and any(sign in done.stderr.splitlines()[-1] for sign in signs), done.stderr
