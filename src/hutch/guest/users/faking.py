"""Which calls of a command are faked, in a Computer that has only root's id.

A filter cannot be widened once a command runs, and showing owners slows every `stat`. So that is kept for commands
that are likely to meet another user.
"""

from __future__ import annotations

from hutch.guest.users import faked_ids, faked_owners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.guest.intercept import Rule

IDS = (*faked_ids.RULES, *faked_owners.REMEMBERING)
IDS_AND_OWNERS = (*IDS, *faked_owners.SHOWING)


def rules(shows_owners: bool) -> tuple[Rule, ...]:
    return IDS_AND_OWNERS if shows_owners else IDS
