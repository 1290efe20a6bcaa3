"""A model of one request id, its client, the ledger and a guest, around the real table of a job's life.

Each move is three steps (the event, its write, the new state), and a crash or a failed write can come between any two.
"""

import copy

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from hutch.host.jobs import lifecycle
from hutch.host.jobs.lifecycle import Event, Move, State, Write


class World(RuleBasedStateMachine):
    moves, may_forget = lifecycle.MOVES, lifecycle.GUEST_MAY_FORGET

    def __init__(self):
        super().__init__()
        self.runs = 0
        self.guest = "never heard"  # Or "running", "exited", "finished" or "gone".
        self.guest_was_lost = False
        self.record = None  # Or "open", "exited", "finished", "cancelled" or "lost".
        self.told = set()
        self.crash_host()

    def crash_host(self):
        self.state = self.event = None
        self.written = self.unsent = False
        if self.record in ("open", "exited"):
            self.state = self.moves[State.CLAIMED][Event.ADOPT if self.record == "open" else Event.ADOPT_EXITED].to

    def lose_guest(self):
        self.guest, self.guest_was_lost = "gone", True

    def request(self):
        if self.state is None and self.record is None:
            self.state = State.CLAIMED
        elif self.state is None:
            self.told.add(self.record)

    def guest_goes_on(self):
        self.guest = {"running": "exited", "exited": "finished"}.get(self.guest, self.guest)

    def refuse(self):
        if self.state in lifecycle.BEFORE_SENDING and not self.written:  # A failed first write is a refusal too.
            self.event = Event.REFUSE

    def cancel(self):
        if self.state is State.ACCEPTED and not self.event:
            self.event = Event.CANCEL

    def give_up_write(self):
        """As after a fault in Hutch: the job leaves the host's memory, and whatever the table allows is released."""
        if self.event and self.moves[self.state][self.event].write and not self.written:
            self.leave()

    def leave(self):
        if self.state in self.may_forget and self.guest != "gone":
            self.guest = "never heard"
        self.state = self.event = None

    def host_goes_on(self):
        if self.state is None:
            self.request()
        elif lifecycle.is_final(self.state):
            self.leave()
        elif self.unsent:
            self.unsent = False
            if self.guest == "never heard":
                self.guest, self.runs = "running", self.runs + 1
        elif self.event is None:
            self.event = self.next_event()
        elif not self.written:
            self.write(self.moves[self.state][self.event].write)
        else:
            self.state, self.unsent = self.moves[self.state][self.event].to, self.event is Event.SEND
            self.event, self.written = None, False

    def next_event(self):
        if self.state is State.CLAIMED:
            self.guest = "never heard" if self.guest == "gone" else self.guest  # It is woken.
            return Event.ACCEPT
        if self.state is State.ACCEPTED:
            return Event.SEND
        said = {
            "gone": Event.GUEST_LOST, "never heard": Event.GUEST_NEVER_HEARD, "running": Event.GUEST_STARTED,
            "exited": Event.GUEST_EXITED, "finished": Event.GUEST_FINISHED,
        }[self.guest]  # fmt: skip
        if said in self.moves[self.state]:
            return said
        assert self.guest in ("running", "exited"), f"{self.state} has no move for {said}"
        return Event.GUEST_STARTED if self.state is State.SENT else None

    def write(self, write):
        results = {Event.GUEST_EXITED: "exited", Event.GUEST_FINISHED: "finished", Event.CANCEL: "cancelled"}
        records = {Write.INSERT: "open", Write.REMOVE: None, Write.LOSS: "lost", Write.RESULT: results.get(self.event)}
        self.record, self.written = records.get(write, self.record), True

    def work(self, steps):
        for _ in range(steps):
            self.host_goes_on()
            self.check()

    @rule(
        steps=st.sampled_from(range(16)),
        guest_steps=st.sampled_from(range(3)),
        fault=st.sampled_from([None, crash_host, lose_guest, refuse, cancel, give_up_write]),
    )
    def work_and_then_meet(self, steps, guest_steps, fault):
        self.work(steps)
        if fault:
            fault(self)
        for _ in range(guest_steps):
            self.guest_goes_on()

    @invariant()
    def check(self):
        assert self.runs <= 1, "it ran twice"
        assert self.record or not self.runs, "it ran, and its id is free to run again"
        assert self.record != "lost" or self.guest_was_lost, "its result was lost, though its guest was not"
        assert self.record not in ("exited", "finished") or self.runs, "it has a result, and never ran"
        assert self.record != "cancelled" or not self.runs, "it ran, and is recorded as never started"
        assert len(self.told - {"open", "exited"}) <= 1, "its client got two answers"

    def teardown(self):
        """Left in peace, a new host brings it to an end."""
        self.crash_host()
        for _ in range(40):
            self.guest_goes_on()
            self.work(1)
        assert self.record in ("finished", "cancelled", "lost"), "it never came to an end"


def explore(world, examples):
    run_state_machine_as_test(
        world, settings=settings(max_examples=examples, stateful_step_count=6, phases=[Phase.generate])
    )


def test_no_order_of_steps_and_crashes_breaks_a_promise():
    explore(World, 1000)


@pytest.mark.parametrize(
    ("state", "event", "move"),
    [
        (State.CLAIMED, Event.ACCEPT, Move(State.ACCEPTED)),
        (State.RUNNING, Event.GUEST_FINISHED, Move(State.FINISHED)),
        (State.ADOPTED, Event.GUEST_LOST, Move(State.UNSTARTED, Write.REMOVE)),
        (State.ADOPTED, Event.GUEST_NEVER_HEARD, Move(State.LOST, Write.LOSS)),
    ],
    ids=["sent-unrecorded", "result-unrecorded", "lost-taken-for-unsent", "unsent-taken-for-lost"],
)
def test_the_model_catches_a_wrong_move(state, event, move):
    moves = copy.deepcopy(lifecycle.MOVES)
    moves[state][event] = move
    with pytest.raises(AssertionError):
        explore(type("Broken", (World,), {"moves": moves}), 1000)


def test_the_model_catches_a_job_that_is_released_though_its_result_was_not_written():
    with pytest.raises(AssertionError):
        explore(type("Broken", (World,), {"may_forget": lifecycle.IN_GUEST}), 1000)
