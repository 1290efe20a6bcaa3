"""Finding the step that broke a command."""

import itertools
import json
import math

import pytest
from hosts import run
from steps.states import newest

from hutch.client.steps_bisect import first_failing
from hutch.contract import CommandOutput, ConflictError, InvalidRequestError


@pytest.fixture(scope="module")
def broken(host):
    """The check arrives with step 1, and step 5 breaks it."""
    with host.client.computer(steps=True) as computer:
        computer.files.write("app/check", 'touch ran; test "$(cat value)" = "${WANTED-1}"')
        for command in ("echo 1 > app/value", "true", "touch other", "echo 2 > app/value", "true", "touch last"):
            run(computer, command)
        yield computer


def test_the_step_is_found_in_forks_which_leave_nothing(broken, client):
    def present():
        return {it.name for it in client.computers()} | {it.id for it in client.snapshots.list()}

    before, tried = present(), {}
    found = broken.steps.bisect("sh check", cwd="app", on_result=lambda n, output: tried.update({n: output.exit_code}))
    assert (found.number, found.changed) == (5, ["/workspace/app/value"])
    assert tried[4] == 0 and tried[5] == 1 and not {3, 6} & tried.keys()
    assert present() <= before and broken.info().state == "awake"
    assert newest(broken) == 7 and [it.name for it in broken.files.list("app").entries] == ["check", "value"]
    assert broken.steps.bisect("sh check", cwd="app", env={"WANTED": "2"}) is None


def test_the_command_line_and_what_cannot_be_bisected(broken, host):
    done = host.cli("steps", "bisect", broken.name, "test ! -e other", "--good", "2", "--bad", "-3", "--json")
    assert json.loads(done.stdout)["number"] == 4 and "After step 5: exit code 1" in done.stderr
    done = host.cli("steps", "bisect", broken.name, "true")
    assert done.returncode == 1 and "passes after the newest step" in done.stderr
    with pytest.raises(ConflictError, match=r"tried: 5, 7\..*pytets: command not found"):
        broken.steps.bisect("pytets", good=5)
    with pytest.raises(InvalidRequestError, match="must come before"):
        broken.steps.bisect("true", good=5, bad=2)


async def search(codes):
    tried = []

    async def attempt(number):
        tried.append(number)
        return CommandOutput("completed", codes[number], "", "", False)

    return await first_failing(list(range(len(codes))), attempt, False), tried


async def test_an_answer_fails_where_the_step_before_passes_whatever_the_exit_codes():
    for codes in itertools.product((0, 1, 125), repeat=5):
        try:
            found, tried = await search(codes)
        except ConflictError:
            assert codes[-1] and (125 in codes or 0 not in codes)
        else:
            assert codes[-1] == 0 if found is None else codes[found - 1 : found + 1] == (0, 1)
            assert len(tried) == len(set(tried))


async def test_a_thousand_steps_take_few_tries():
    for first in (2, 3, 500, 998, 999):
        found, tried = await search([1] + [0] * (first - 1) + [1] * (1000 - first))
        assert found == first and len(tried) <= 3 + math.ceil(math.log2(1000))
