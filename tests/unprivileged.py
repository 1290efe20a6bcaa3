"""Running a program as an ordinary user, from tests that run as root.

The checkout or the interpreter may lie under a folder such as /root, which that user cannot enter. Run as a script in a
mount namespace of its own, this file covers such a folder with an open one that holds just those.
"""

import os
import subprocess
import sys
from pathlib import Path

UID = 64_123
_NEEDED = sorted({Path(path).resolve() for path in (Path(__file__).parent.parent, sys.prefix, sys.base_prefix)})
_DROP = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]


def _closed_folders():
    closed = [[up for up in reversed(path.parents) if not up.stat().st_mode & 0o001][:1] for path in _NEEDED]
    return {folder for first in closed for folder in first}


def prefix():
    """Arguments to put before a command. The command keeps the pid that they start with."""
    if os.geteuid():
        return []
    return ["unshare", "--mount", sys.executable, "-IS", __file__, sys.prefix] if _closed_folders() else _DROP


def give(path):
    """Hand a file or a whole folder to that user."""
    if not os.geteuid():
        subprocess.run(["chown", "-hR", f"{UID}:{UID}", path], check=True)


if __name__ == "__main__":
    _NEEDED = sorted({*_NEEDED, Path(sys.argv[1]).resolve()})
    held = {path: os.open(path, os.O_PATH) for path in _NEEDED}
    for folder in _closed_folders():
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder], check=True)
    for path, fd in held.items():
        if not path.exists():
            path.mkdir(parents=True)
            subprocess.run(["mount", "-c", "--rbind", f"/proc/self/fd/{fd}", path], check=True, pass_fds=[fd])
    os.execvp(_DROP[0], _DROP + sys.argv[2:])
