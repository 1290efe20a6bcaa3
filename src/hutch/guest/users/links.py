"""Following only the symlinks that no user could have made or moved."""

from __future__ import annotations

import os

_MOST_LINKS = 40


def resolve(path: str) -> str | None:
    """Like `realpath`, but None if the way has a link in or under a folder that is not root's alone."""
    reached, ahead, links, is_roots = "/", path.split("/")[::-1], 0, True
    while ahead:
        if os.path.isdir(reached):
            status = os.stat(reached)
            is_roots &= not (status.st_uid or status.st_mode & 0o002 or (status.st_gid and status.st_mode & 0o020))
        if not os.path.islink(step := os.path.normpath(os.path.join(reached, ahead.pop()))):
            reached = step
        elif not is_roots or (links := links + 1) > _MOST_LINKS:
            return None
        else:
            ahead += (text := os.readlink(step)).split("/")[::-1]
            reached = "/" if text.startswith("/") else reached
    return reached
