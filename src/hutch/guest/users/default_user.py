"""Making the plan's user ready, at each boot."""

from __future__ import annotations

import os

from hutch.guest.calls import Refused
from hutch.guest.children import read_proc
from hutch.guest.users import accounts, acting, links

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.guest.state import Guest


def _is_roots(guest: Guest, path: str) -> bool:
    if not acting.are_faked(guest):
        return not os.stat(path).st_uid
    from hutch.guest.users import faked_owners

    return not faked_owners.of(path)[0]


def _is_mounted(path: str) -> bool:
    """It may then be a folder of the machine's, whose owner would lose it."""
    points = [line.split()[4] for line in read_proc("/proc/self/mountinfo").splitlines()]
    return any(os.fsencode(f"{path}/").startswith(point + b"/") for point in points)


def prepare(guest: Guest, user: str) -> None:
    """A failure does not stop the boot, so that root can put it right."""
    try:
        accounts.add_if_missing(user)
        account = accounts.find(user)
        has_own_home = account.home == f"/home/{account.name}"  # Others are shared, or are not meant to exist.
        for path in [guest.workspace, *([account.home] if has_own_home else [])]:
            # In a mount, even root's link may be another Computer's work.
            if account.uid and not _is_mounted(path) and (folder := links.resolve(path)) and not _is_mounted(folder):
                os.makedirs(folder, exist_ok=True)
                if _is_roots(guest, folder):
                    acting.give(guest, folder, account)
    except (OSError, Refused) as error:
        guest.user_fault = (
            f"The plan's user {user} could not be set up: {error}. Mend that with `user` root, and sleep the Computer."
        )
