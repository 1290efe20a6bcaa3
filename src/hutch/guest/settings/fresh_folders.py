"""What /tmp and /run start with at each wake: the image's files, and the folders that /run had before.

A package makes its folder in /run when it is installed, and counts on an init system to make it again.
"""

from __future__ import annotations

import os
import stat

from hutch.guest import scan
from hutch.guest.snapshots import flatten
from hutch.guest.state import KEPT_RUN

_MOST_KEPT = 256
_LEFT_OUT = ("/lock/", "/hutch")
"""A folder in /run/lock is a lock. Hutch makes its own afresh."""


def _lent() -> set[str]:
    """Among these are the plan's mounts in or on /tmp and /run, which are neither filled nor recorded."""
    places = scan.mount_points()
    return {place for place in places if place not in ("/tmp", "/run") or places.count(place) > 1}


def _copy(source: str, target: str, only: set[str] | None = None) -> None:
    """Add what `target` lacks. Whatever cannot be copied is left out, since the Computer must wake all the same."""
    folders, lent = [], _lent()
    try:
        for entry in scan.walk(source):
            if only is not None and entry.path not in only:
                continue
            try:
                status, place = entry.status(), target + entry.path
                if stat.S_ISDIR(status.st_mode):
                    if not os.path.lexists(place):
                        os.mkdir(place, 0o700)
                        folders.append((source + entry.path, place, status))
                    if stat.S_ISDIR(os.lstat(place).st_mode) and place not in lent:
                        entry.enter(entry.names())
                elif not flatten.is_deletion(status):
                    with scan.Opened(os.path.dirname(place)) as into:
                        flatten.copy(entry.name, entry.parent_fd() or 0, into, status)
            except OSError:
                continue
    except OSError:
        pass
    for original, place, status in reversed(folders):
        try:
            os.chmod(place, stat.S_IMODE(status.st_mode))  # Even if /run can hold no attributes.
            with scan.Opened(original) as old, scan.Opened(place) as new:
                flatten.copy_attributes(old, new, status, has_mode=True)
        except OSError:
            continue


def _folders(top: str) -> set[str]:
    found: set[str] = set()
    lent = _lent()
    for folder, inner, _ in os.walk(top) if not os.path.islink(top) else ():
        if len(found) >= _MOST_KEPT:
            break
        found.add(path := folder[len(top) :])
        names = () if folder in lent else inner
        inner[:] = sorted(name for name in names if not f"{path}/{name}".startswith(_LEFT_OUT))
    return found


def fill(sources: dict[str, str]) -> None:
    """`sources` has where the image's own /tmp and /run are mounted."""
    mask = os.umask(0)
    for place, source in sources.items():
        _copy(source, place)
    _copy(KEPT_RUN, "/run", _folders(KEPT_RUN))
    os.umask(mask)


def keep_run(sources: dict[str, str]) -> None:
    """Record the folders of /run in the root, unless they are only those that every wake has."""
    wanted, kept = _folders("/run"), _folders(KEPT_RUN)
    if wanted != kept and (
        kept or wanted - {"", "/lock"} - (_folders(sources["/run"]) if "/run" in sources else set())
    ):
        for path in sorted(kept - wanted, reverse=True):
            try:
                os.rmdir(KEPT_RUN + path)
            except OSError:
                continue
        _copy("/run", KEPT_RUN, wanted)
