"""Readies a Computer for one RUN. It is started there as root, and told on stdin what to do."""

from __future__ import annotations

import json
import os
import sys

_IN_MEMORY = "/dev/shm/.hutch-lent"


def _lend(asked: list[dict[str, object]]) -> None:
    os.mkdir(_IN_MEMORY, 0o711)
    for number, each in enumerate(asked):
        place = target = str(each["target"])
        if isinstance(content := each["content"], str):  # Only a link to a secret ever reaches the disk.
            with open(place := f"{_IN_MEMORY}/{number}", "xb") as file:
                file.write(bytes.fromhex(content))
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if os.path.lexists(target):
                os.unlink(target)
            os.symlink(place, target)
        uid, gid, mode = (int(str(each[key])) for key in ("uid", "gid", "mode"))
        os.chown(place, uid, gid)
        os.chmod(place, mode)


def main() -> None:
    try:
        _lend(json.load(sys.stdin))
    except OSError as error:
        raise SystemExit(str(error)) from None
