"""A home that is removed when its process ends, even by a kill.

Guests outlive a killed host until the next host adopts them. No other host will open a worker's home, so a small
process waits for the worker to die, and then stops its guests and removes the home.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import hutch
from hutch.backends.ids import remove_subordinates_files
from hutch.contract import HutchError

_WAIT = (
    'trap "" TERM; '  # A batch system that ends a job sends it to every process at once.
    'read _ || exec "$0" -c "import sys, hutch.fleet._temporary_home as it; it.clean_up(sys.argv[1])" "$1"'
)
"""Its stdin ends without a line only if the home's process has died."""


@contextlib.contextmanager
def temporary_home(parent: Path) -> Iterator[Path]:
    home = tempfile.mkdtemp(prefix="hutch-", dir=parent)
    argv = ["sh", "-c", _WAIT, sys.executable, home]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as cleaner:
        try:
            yield Path(home)
        finally:
            _remove(home)
            cleaner.communicate(b"\n")


def clean_up(home: str) -> None:
    for _ in range(100):
        try:
            hutch.Host(home).close()  # It adopts the guests, and puts them to sleep.
            break
        except HutchError as error:
            if not error.details.get("homeInUse"):  # A dying process may give up its pipe before its lock.
                break
        time.sleep(0.1)
    _remove(home)


def _remove(home: str) -> None:
    # A guest may have left folders with no permissions, or nested deeper than Python can follow.
    script = 'rm -rf -- "$0" || { chmod -R u+rwX -- "$0"; rm -rf -- "$0"; }'
    subprocess.run(["sh", "-c", script, home], stderr=subprocess.DEVNULL)
    if os.path.lexists(home):
        remove_subordinates_files([home])
