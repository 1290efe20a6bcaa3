"""The life of a job, as a table. There is no I/O here: `job.py` follows the table, and tests walk it with no guest.

A job is a command, a process or a terminal. It must run at most once, and what we say of it must be true, although the
host or the guest may die between any two steps. Three rules give that:

1. The job's id is in the ledger before its guest hears of it.
2. A guest starts each id once, and remembers it until the host says that its end is in the ledger.
3. A record is removed, so that the id may be run again, only when the job is known never to have started.

So a host that finds a record with no end asks the guest. If that is the same boot and has never heard of the id, the
earlier host died before it sent it. If the guest has gone, nobody can know, and the job is lost.

A move's write is on disk before the job is in the next state. A write that fails leaves it where it was.
"""

from enum import Enum, auto
from typing import NamedTuple

from hutch.contract.seam import CloseReason


class State(Enum):
    CLAIMED = auto()
    """Its id is taken in this host's memory, and nowhere else."""
    ACCEPTED = auto()
    """It is in the ledger, and has not been sent."""
    SENT = auto()
    """The guest may have it. A command stays here to its end, since the reply to its start is its result."""
    RUNNING = auto()
    """The guest has said that it has it."""
    ADOPTED = auto()
    """An earlier host recorded it, and may or may not have sent it."""
    EXITED = auto()
    """Its exit is in the ledger, but a child that it left may still print."""
    FINISHED = auto()
    """All that there is to know of it is in the ledger."""
    CANCELLED = auto()
    """It was cancelled before it was sent. That is its result."""
    LOST = auto()
    """Its guest went without telling how it ended."""
    UNSTARTED = auto()
    """It never ran and has no record, so its id may be run."""


class Event(Enum):
    ACCEPT = auto()
    """Its guest is awake, and the embedding code agrees."""
    REFUSE = auto()
    """The wake, the embedding code, the ledger, the workspace's sync or the `open` hook said no."""
    CANCEL = auto()
    SEND = auto()
    ADOPT = auto()
    """A new host found its record, with no end."""
    ADOPT_EXITED = auto()
    """A new host found its record, with an exit, and with output still to come."""
    GUEST_STARTED = auto()
    GUEST_EXITED = auto()
    GUEST_FINISHED = auto()
    """It has exited, and no more output will come."""
    GUEST_NEVER_HEARD = auto()
    GUEST_LOST = auto()


class Write(Enum):
    INSERT = auto()
    RESULT = auto()
    LOSS = auto()
    REMOVE = auto()


class Move(NamedTuple):
    to: State
    write: Write | None = None
    closes_as: CloseReason | None = None
    """What the `close` hook is told, if `open` may have run and has not been closed."""


_EXIT = Move(State.EXITED, Write.RESULT, "native_exit")
_FINISH = Move(State.FINISHED, Write.RESULT, "native_exit")
_LOSE = Move(State.LOST, Write.LOSS, "unknown")

MOVES: dict[State, dict[Event, Move]] = {
    State.CLAIMED: {
        Event.ACCEPT: Move(State.ACCEPTED, Write.INSERT),
        Event.REFUSE: Move(State.UNSTARTED),
        Event.ADOPT: Move(State.ADOPTED),
        Event.ADOPT_EXITED: Move(State.EXITED),
    },
    State.ACCEPTED: {
        Event.SEND: Move(State.SENT),
        Event.REFUSE: Move(State.UNSTARTED, Write.REMOVE, "refused_start"),
        Event.CANCEL: Move(State.CANCELLED, Write.RESULT, "refused_start"),
    },
    State.SENT: {
        Event.GUEST_STARTED: Move(State.RUNNING),
        Event.GUEST_FINISHED: _FINISH,
        Event.GUEST_NEVER_HEARD: _LOSE,
        Event.GUEST_LOST: _LOSE,
    },
    State.RUNNING: {
        Event.GUEST_EXITED: _EXIT,
        Event.GUEST_FINISHED: _FINISH,
        Event.GUEST_NEVER_HEARD: _LOSE,
        Event.GUEST_LOST: _LOSE,
    },
    State.ADOPTED: {
        Event.GUEST_EXITED: _EXIT,
        Event.GUEST_FINISHED: _FINISH,
        Event.GUEST_NEVER_HEARD: Move(State.UNSTARTED, Write.REMOVE),
        Event.GUEST_LOST: _LOSE,
    },
    State.EXITED: {
        Event.GUEST_FINISHED: _FINISH,
        Event.GUEST_NEVER_HEARD: _LOSE,
        Event.GUEST_LOST: _LOSE,
    },
}
"""A state with no row is final."""

BEFORE_SENDING = frozenset({State.CLAIMED, State.ACCEPTED})
IN_GUEST = frozenset({State.SENT, State.RUNNING, State.ADOPTED, State.EXITED, State.FINISHED})
"""Its guest can be asked about it."""
GUEST_MAY_FORGET = frozenset({State.FINISHED})


def is_final(state: State) -> bool:
    return state not in MOVES
