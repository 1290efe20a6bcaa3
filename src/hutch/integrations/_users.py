"""Faked users are denied nothing, so a task that involves other users could get a wrong score. It is refused."""

import os

import hutch
from hutch.contract import ComputerFileNotFoundError

_STOCK_ACCOUNTS = ("nobody", "node", "nonroot", "ubuntu")
"""Common base images come with these, whatever the task."""


class FakedUsersError(RuntimeError):
    pass


def is_root(user: str | int | None) -> bool:
    return user is None or str(user).partition(":")[0] in ("", "root", "0")


def faking_is_allowed() -> bool:
    return os.environ.get("HUTCH_EVAL_FAKE_USERS", "") not in ("", "0")


def refuse(*users: str | int | None) -> None:
    """For a Computer whose users are faked: raise if any of these is not root."""
    if others := [str(user) for user in users if not is_root(user)]:
        raise FakedUsersError(
            f"This task involves the user {others[0][:64]}, and this Computer can only fake users. A faked user is "
            "denied nothing, so a score could be wrong. Either give the host subordinate ids (`sudo hutch doctor "
            "--fix`) and use an imported image or `realUsers`, or use a VM (a plan's `backends`, or for a Docker task "
            "HUTCH_EVAL_BACKEND=vm-dev). To go on as it is, set HUTCH_EVAL_FAKE_USERS=1."
        )


def added_accounts(passwd: bytes) -> list[str]:
    """The people in an /etc/passwd. A daemon's account, below 1000, works when it is faked."""
    rows = [line.split(":") for line in passwd.decode(errors="replace").splitlines()]
    people = [row[0] for row in rows if len(row) > 2 and row[2].isdecimal() and int(row[2]) >= 1000]
    return [name for name in people if name not in _STOCK_ACCOUNTS]


async def refuse_added_accounts(computer: hutch.AsyncComputer) -> None:
    """A task's tests may become an account with `su`, which no adapter sees."""
    try:
        passwd = await computer.files.as_user("root").read_bytes("/etc/passwd")
    except ComputerFileNotFoundError:
        return
    refuse(*added_accounts(passwd.content))
