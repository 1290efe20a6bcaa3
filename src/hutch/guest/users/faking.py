"""Which calls of a command are faked, in a Computer that has only root's id.

A filter cannot be widened once a command runs, and showing owners slows every `stat`. So that is kept for commands
that are likely to meet another user.
"""

from __future__ import annotations

from hutch.guest.users import accounts, faked_ids, faked_owners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.guest.intercept import Rule

IDS = (*faked_ids.RULES, *faked_owners.REMEMBERING)
IDS_AND_OWNERS = (*IDS, *faked_owners.SHOWING)

_ADDED_IDS = range(100, 65_534)
_UNUSED_ACCOUNTS = ("_apt", "node", "ubuntu")
"""Base images come with these."""


def has_added_accounts() -> bool:
    return any(it.uid in _ADDED_IDS and it.name not in _UNUSED_ACCOUNTS for it in accounts.listed())


def rules(shows_owners: bool) -> tuple[Rule, ...]:
    return IDS_AND_OWNERS if shows_owners or has_added_accounts() else IDS
