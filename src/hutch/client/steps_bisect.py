"""Finding the step that broke a command. Each try is made in a fork, so the Computer is left as it is."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from hutch.client.computer import AsyncComputer
from hutch.contract.commands import CommandOutput
from hutch.contract.errors import ConflictError, OutcomeUnknownError
from hutch.contract.steps import Step

CANNOT_TELL = 125
"""The exit code with which a command skips a step, as for `git bisect run`."""
_QUOTED_CHARACTERS = 500


async def run_in(fork: AsyncComputer, number: int, command: str, options: dict[str, Any]) -> CommandOutput:
    output, events = None, fork.commands.stream(command, shell="auto", whole_budget=True, **options)
    async with contextlib.aclosing(events):
        async for event in events:
            output = event.result.output if event.result else None
    if output is None:
        raise OutcomeUnknownError(f"The fork of step {number} was lost while the command ran. Try again.")
    return output


def worth_trying(steps: list[Step], first: int, last: int) -> list[int]:
    """A step that changed nothing would end as the one before it."""
    changing = [it.number for it in steps if it.added or it.changed or it.deleted or it.ignored]
    return sorted({first, last, *[number for number in changing if first < number < last]})


def _from_both_ends(numbers: list[int]) -> Iterator[int]:
    """In strides that double."""
    yield numbers[0]
    stride = 1
    while stride < len(numbers):
        yield from (numbers[stride], numbers[-1 - stride])
        stride *= 2


async def first_failing(
    numbers: list[int], run: Callable[[int], Awaitable[CommandOutput]], first_must_pass: bool
) -> int | None:
    """Of those steps, one that fails where the one before passes. None if the last passes.

    The first often fails too, since a Computer starts without the project. Then one that passes is searched for.
    """
    outputs: dict[int, CommandOutput] = {}

    async def passes(number: int) -> bool:
        if number not in outputs:
            outputs[number] = await run(number)
        return outputs[number].exit_code == 0

    if await passes(numbers[-1]):
        return None
    for good in numbers[:1] if first_must_pass else _from_both_ends(numbers):
        if await passes(good):
            break
    else:
        output = outputs[numbers[0] if first_must_pass else numbers[-1]]
        raise ConflictError(
            f"The command passes after none of the steps that were tried: {', '.join(map(str, sorted(outputs)))}. "
            f"Correct it, or name a `good` step. It ended with exit code {output.exit_code}. "
            f"{(output.stdout + output.stderr)[-_QUOTED_CHARACTERS:]}".rstrip()
        )
    while True:
        failed = [it for it, output in outputs.items() if it > good and output.exit_code != CANNOT_TELL]
        suspects = [number for number in numbers if good < number <= min(failed, default=numbers[-1])]
        if not (untried := [number for number in suspects if number not in outputs]):
            break
        if await passes(middle := untried[len(untried) // 2]):
            good = middle
    if len(suspects) > 1 or not failed:
        raise ConflictError(
            f"The command skipped steps, with exit code {CANNOT_TELL}, so the first to fail may be any of these: "
            f"{', '.join(map(str, suspects))}."
        )
    return suspects[0]
