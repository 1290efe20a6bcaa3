"""The table of a job's life, walked with no guest and no ledger."""

import pytest

from hutch.host.jobs.lifecycle import GUEST_MAY_FORGET, MOVES, Event, State, Write, is_final


def paths(state=State.CLAIMED, so_far=()):
    """Every way from a new job to a final state, as (event, move) pairs. It ends only if the table has no loop."""
    if is_final(state):
        yield so_far
    for event, move in MOVES.get(state, {}).items():
        yield from paths(move.to, (*so_far, (event, move)))


def events(path):
    return [event for event, _ in path]


def writes(path):
    return [move.write for _, move in path if move.write]


each_path = pytest.mark.parametrize(
    "path", list(paths()), ids=lambda path: "-".join(event.name for event in events(path))
)


def test_every_state_and_event_is_reached():
    assert {move.to for path in paths() for _, move in path} == set(State) - {State.CLAIMED}
    assert {event for path in paths() for event in events(path)} == set(Event)


@each_path
def test_a_job_is_sent_once_and_only_by_the_host_that_has_just_recorded_it(path):
    assert events(path).count(Event.SEND) <= 1
    if Event.SEND in events(path):
        assert writes(path[: events(path).index(Event.SEND)]) == [Write.INSERT]


@each_path
def test_a_record_is_removed_only_if_the_job_never_started(path):
    if Write.REMOVE in writes(path):
        assert events(path) in ([Event.ACCEPT, Event.REFUSE], [Event.ADOPT, Event.GUEST_NEVER_HEARD])


@each_path
def test_no_record_is_left_open(path):
    if events(path) != [Event.REFUSE]:
        assert writes(path)[-1] in (Write.RESULT, Write.LOSS, Write.REMOVE)


@each_path
def test_a_guest_forgets_only_what_the_ledger_has(path):
    assert all(move.write is Write.RESULT for _, move in path if move.to in GUEST_MAY_FORGET)


@each_path
def test_hooks_that_may_have_been_opened_are_closed(path):
    assert Event.ACCEPT not in events(path) or any(move.closes_as for _, move in path)


def test_a_job_that_waits_for_its_guest_has_a_move_for_the_guest_s_end():
    for state in set(MOVES) - {State.CLAIMED, State.ACCEPTED}:
        assert {Event.GUEST_LOST, Event.GUEST_NEVER_HEARD, Event.GUEST_FINISHED} <= MOVES[state].keys()
