"""What a storm's workers asked of one Computer, what they were told, and when."""

import contextlib
import dataclasses
import math
import threading
import time

PATCHED = ("patched/a", "patched/deep/b", "patched/c", "elsewhere/d")


def _script(file, word, step):
    """It syncs its mark, or a power cut or the loss of a VM could hide that it ran."""
    return f"echo {word} >> {file}; sync {file}; sleep 0.0{step % 10}; echo {word}; exit {step % 3}"


def run_command(computer, request_id, step, **options):
    """Most steps get a fresh shell, and some a named one."""
    text, options = _script("commands", request_id, step), {"request_id": request_id, "timeout_ms": 100_000, **options}
    if step % 5 == 4:
        options["shell"], text = "storm", f"( {text} )"
    return computer.exec(text, **options)


def process_text(step):
    return _script("processes", step, step)


@dataclasses.dataclass
class Span:
    began: float = dataclasses.field(default_factory=time.monotonic)
    ended: float = math.inf

    def meets(self, spans):
        return any(other.began <= self.ended and self.began <= other.ended for other in list(spans))


@dataclasses.dataclass
class Asked(Span):
    step: int = 0
    reply: object = None
    """None if it was refused, or its outcome is unknown."""


class Record:
    def __init__(self):
        self.client = None
        """For the work that is asked of the host, and not of the Computer."""
        self.commands, self.processes, self.edits, self.patches = {}, {}, {}, {}
        """Each `Asked`, by the line that it adds to its file."""
        self.writes = {}
        """By path, and then by content."""
        self.snapshots = {}
        self.cancelled = set()
        self.forks = self.forwarded = 0
        self.kept = []
        """The names of unnamed Computers that were taken from their leases."""
        self.sleeps = []
        """Spans in which it was put to sleep, restored or deleted, which ends its jobs."""
        self.going_back = threading.Lock()
        """Held for a restore or a rewind, either of which could bring back what the other took away."""
        self.undo_steps = []
        """The steps that rewinds and reverts were answered with."""
        self.power_cuts = False
        """Whether it has had one."""
        self.rewinds = []
        """Spans from before a snapshot or a step to after going back to it. What was done in one may be gone."""
        self.undone = []
        """Spans from after a snapshot to before its restore. What was done wholly in one must be gone."""
        self.losses, self.host_kills = [], []
        """Spans in which its guest, or its host, was killed."""

    @contextlib.contextmanager
    def during(self, spans):
        spans.append(span := Span())
        try:
            yield
        finally:
            span.ended = time.monotonic()

    @contextlib.contextmanager
    def asking(self, table, key, step):
        asked = table[key] = Asked(step=step)
        try:
            yield asked
        finally:
            asked.ended = time.monotonic()

    def may_be_undone(self, asked):
        return asked.meets(self.rewinds)

    def was_undone(self, asked):
        return bool(asked.reply) and any(span.began < asked.began and asked.ended < span.ended for span in self.undone)

    def lasting(self, table, before=math.inf):
        """The keys of what was acknowledged by then, and cannot have been undone."""
        told = list(table.items())
        return {key for key, asked in told if asked.reply and asked.ended < before and not self.may_be_undone(asked)}
