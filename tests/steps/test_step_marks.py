"""How much of the log an undo reads to find the bases that it makes untrue."""

import contextlib
import random

import msgspec
import pytest

from hutch.contract.steps import Step
from hutch.host.steps import marks
from hutch.host.steps.log import Log

UPLOAD, COMMAND = ("upload", "succeeded", {"archive": True}), ("command", "succeeded", {})


@contextlib.contextmanager
def log_of(folder, steps, keep=1000):
    with contextlib.closing(Log(folder, writing=True)) as log:
        with log.transaction():
            for number, (kind, status, given) in enumerate([("start", "succeeded", {}), *steps]):
                step = Step(
                    number, kind, "/workspace", given, None, None, status, None, None, number, number, False,
                    number - 1, [], [], [], 0, 0, [],
                )  # fmt: skip
                log.add(step, None, 0)
            log.trim(keep, 2**30)
        yield log


def test_an_undo_reads_no_step_from_before_those_that_it_takes_back(tmp_path, monkeypatch):
    with log_of(tmp_path, [UPLOAD, *[COMMAND] * 300, ("rewind", "succeeded", {"step": 298}), COMMAND]) as log:
        assert len(marks.marks_for(log, "rewind", 0)) == 1
        read, decode = [], msgspec.json.decode
        monkeypatch.setattr(msgspec.json, "decode", lambda data, **how: read.append(data) or decode(data, **how))
        assert marks.marks_for(log, "rewind", 301) == []
        assert 0 < len(read) < 10


@pytest.mark.parametrize("seed", range(10))
def test_the_marks_are_those_that_the_whole_log_gives(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)

    def some_step(number):
        kind = chance.choices(["command", "rewind", "revert", "upload", "restore"], [20, 8, 8, 3, 1])[0]
        given = {"step": max(number - chance.randint(1, 6), 1), "archive": True}
        return kind, chance.choices(["succeeded", "unknown"], [20, 1])[0], given

    with log_of(tmp_path, [UPLOAD, *map(some_step, range(2, 40))], keep=chance.choice([8, 100])) as log:
        undos = [(kind, number) for kind in ("rewind", "revert") for number in range(log.oldest() or 1, log.newest + 1)]
        found = [marks.marks_for(log, *undo) for undo in undos]
        monkeypatch.setattr(marks, "_may_cross_a_base", lambda *_: True)
        assert found == [marks.marks_for(log, *undo) for undo in undos]
