"""The tools that show and undo steps, and the note that somebody else has undone some."""

import contextlib
import re
from typing import Annotated

from hutch.contract import HutchError, Step
from hutch.tools._call import Call
from hutch.tools._results import ToolResult, fitted, lines, result
from hutch.tools._tool import Arguments, about, tool

_LISTED_STEPS = 40
_NAMED_FILES = 8
_TOLD_FILES = 50
_ASKED_WIDTH = 100
_MOST_NOTES = 3
_UNDOING = {"rewind": "rewound the files to step", "revert": "took back step", "restore": "restored the snapshot"}
_BINARY = re.compile(r"^GIT binary patch\n.*?(?=^diff --git |\Z)", re.MULTILINE | re.DOTALL)
_NOT_UNDONE = "Running processes, the shell's state, and what was done outside {} or over the network are as they were."


async def _files(call: Call, step: Step, most: int) -> str:
    marks = ("+", step.added), ("~", step.changed), ("-", step.deleted)
    named = [mark + await call.shown(path) for mark, paths in marks for path in paths]
    counts = (len(named[most:]) + step.unlisted, "more"), (step.ignored, "ignored by git")
    return " ".join([*named[:most], *[f"({count} {word})" for count, word in counts if count]]) or "no file changed"


async def _line(call: Call, step: Step) -> str:
    asked = " ".join(step.asked.split())
    asked = asked if len(asked) <= _ASKED_WIDTH else f"{asked[:_ASKED_WIDTH]}…"
    ended = f"exit code {step.exit_code}" if step.exit_code else step.status
    remarks = [*[ended] * (ended != "succeeded"), *["overlaps another"] * step.overlaps]
    said = " ".join(filter(None, [f"{step.number}.", step.kind, asked, *[f"[{remark}]" for remark in remarks]]))
    return f"{said}: {await _files(call, step, _NAMED_FILES)}" if step.number else said


async def _newest(call: Call) -> list[Step]:
    number = (await call.computer.steps.get(-1)).number
    return (await call.computer.steps.list(after=max(number - _LISTED_STEPS, -1))).steps


async def notice_undoing(call: Call) -> None:
    """The first call is told of what has been undone since the last request, which an earlier `Tools` may have made."""
    conversation, undone = call.conversation, list[Step]()
    with contextlib.suppress(HutchError):  # Steps cannot be read on a full disk, where `rm` must still run.
        seen = conversation.last_step
        for step in await _newest(call) if seen is None else (await call.computer.steps.list(after=seen)).steps:
            conversation.last_step = step.number
            if step.kind in _UNDOING and step.by != conversation.name:
                undone += [step] * (step.status != "failed")
            elif seen is None and step.kind != "background":
                undone.clear()
    for step in undone[-_MOST_NOTES:]:
        files = await _files(call, step, _TOLD_FILES)
        call.notes.append(f"Before this call, someone else {_UNDOING[step.kind]} {step.asked}: {files}")
    if undone:
        earlier = f"They also undid work {len(undone) - _MOST_NOTES} times before. " * (len(undone) > _MOST_NOTES)
        call.notes.append(f"{earlier}Read files again before you rely on them, and ask before you redo that work.")


class Showing(Arguments):
    step: Annotated[int | None, about("Show this step's diff. -1 is the newest.")] = None
    since: Annotated[int | None, about("With step, the diff from this one. Alone, list from here on.")] = None
    path: Annotated[str | None, about("Only this file or folder.")] = None


@tool("show_steps", Showing, "reads")
async def show(call: Call, it: Showing) -> ToolResult:
    """Each command and each change of a file is a numbered step. List the latest, with the files that each added (+),
    changed (~) and deleted (-), or show a diff."""
    steps, path = call.computer.steps, None if it.path is None else await call.existing_path(it.path)
    if it.step is not None:
        step, patch = await steps.get(it.step), await steps.patch(it.step, since=it.since, path=path)
        diff = _BINARY.sub("Binary files differ\n", patch.decode(errors="replace"))
        return result(lines(await _line(call, step), fitted(diff) or "[No diff.]"), step)
    if it.since is not None:
        page = await steps.list(path, after=max(it.since - 1, -1), limit=_LISTED_STEPS)
        listed = page.steps
        if page.next_after is not None:
            call.notes.append(f"There are more. Go on with since={page.next_after + 1}.")
    else:
        listed = (await steps.list(path)).steps[-_LISTED_STEPS:] if path else await _newest(call)
        if len(listed) >= _LISTED_STEPS and listed[0].number:
            call.notes.append("For earlier steps, give since.")
    return result(fitted(lines(*[await _line(call, step) for step in listed])) or "[No steps.]", {"steps": listed})


class Undoing(Arguments):
    step: Annotated[int, about("Its number, from show_steps.")]


async def _undo(call: Call, kind: str, number: int, **more: bool) -> ToolResult:
    step: Step = await call.once(f"steps.{kind}", {"step": number, "by": call.conversation.name, **more})
    options = (await call.computer.info()).plan.steps
    covered = ", ".join(["/workspace", *(() if isinstance(options, bool) else options.paths)])
    if step.skipped:
        call.notes.append(f"These could not be taken back: {' '.join(step.skipped[:_TOLD_FILES])}")
    call.notes.append(_NOT_UNDONE.format(covered))
    files = await _files(call, step, _TOLD_FILES)
    return result(f"{_UNDOING[kind].capitalize()} {step.asked}, as step {step.number}: {files}", step)


@tool("revert_step", Undoing, "changes")
async def revert(call: Call, it: Undoing) -> ToolResult:
    """Take back what one step did to the files, and keep later steps. A conflict changes nothing."""
    return await _undo(call, "revert", it.step)


@tool("rewind_to_step", Undoing, "changes")
async def rewind(call: Call, it: Undoing) -> ToolResult:
    """Make the files exactly as they were after a step. This is a step too, so it can be undone."""
    return await _undo(call, "rewind", it.step, touch=True)
