"""Acting as a user. The kernel keeps ids for each thread, so one can become a user while the guest stays root."""

from __future__ import annotations

import _thread
import os

from hutch.guest import threads
from hutch.guest.calls import Refused, threaded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hutch.guest.calls import Call, H, Handler, Result
    from hutch.guest.state import Guest
    from hutch.guest.users.accounts import Account

_CAPABILITIES_VERSION = 0x2008_0522
_by_thread: dict[int, tuple[Guest, Account]] = {}


def are_faked(guest: Guest) -> bool:
    return guest.settings.get("users") == "faked"


def account_for(guest: Guest, asked: object) -> Account | None:
    """The user that a request names, or else the plan's. None stands for root."""
    if not asked and guest.user_fault:
        raise Refused("invalid_request", guest.user_fault)
    if (text := asked or guest.settings.get("user") or "root") in ("root", "0"):
        return None
    from hutch.guest.users import accounts

    return accounts.find(str(text))


def become(account: Account) -> None:
    """For good, in this thread alone. The C library's own calls would change every thread."""
    import struct

    from hutch.guest import syscalls

    try:
        syscalls.call("setgroups", len(account.groups), struct.pack(f"{len(account.groups)}I", *account.groups))
        syscalls.call("setresgid", *[account.gid] * 3)
        syscalls.call("setresuid", *[account.uid] * 3)
    except OSError:
        message = f"{account.name} has a user or group id that this Computer lacks. A container's end at 65535."
        raise Refused("invalid_request", message) from None
    finally:
        syscalls.stay_undumpable()


def drop_capabilities(mask: int) -> None:
    """For good, in this thread alone. No program gets them back, since a sandbox grants no new privileges."""
    import struct

    from hutch.guest import syscalls

    header, held = struct.pack("Ii", _CAPABILITIES_VERSION, 0), bytes(24)
    syscalls.call("capget", header, held)
    sets = [bits & ~mask for bits in struct.unpack_from("3I", held)]
    syscalls.call("capset", header, struct.pack("3I", *sets) + held[12:])


def give(guest: Guest, place: str | int, account: Account) -> None:
    if are_faked(guest):
        from hutch.guest.users import faked_owners

        faked_owners.assign(place, (account.uid, account.gid))
    else:
        os.chown(place, account.uid, account.gid)


def claim(place: str | int) -> None:
    """Call this on each new file and folder. Only a real user owns what it makes without that."""
    if (acting := _by_thread.get(_thread.get_ident())) and are_faked(acting[0]):
        give(acting[0], place, acting[1])


def may_write(path: str) -> bool:
    """Replacing a file by a rename would otherwise take no notice of its mode."""
    return _thread.get_ident() not in _by_thread or os.access(path, os.W_OK)


def threaded_as_user(work: Callable[[Call[H]], Result]) -> Handler[H]:
    """Like `threaded`, as the header's `user`."""

    def run(call: Call[H]) -> Result:
        asked = call.header.get("user") if isinstance(call.header, dict) else None
        if not (account := account_for(call.guest, asked)):
            return work(call)
        if not are_faked(call.guest):
            threads.never_reuse()
            become(account)
        _by_thread[_thread.get_ident()] = call.guest, account
        try:
            return work(call)
        finally:
            del _by_thread[_thread.get_ident()]

    return threaded(run)
