"""Which bases of `hutch apply` an undo makes untrue, and which true again.

A base outlasts the undoing of the upload or the restore that brought it, and applying would then take the user's edits
out of their files. So the base has a mark for as long as that step is undone. A set of such steps is bits.
"""

from typing import Literal

from hutch.channel.steps import MARK, UNMARK
from hutch.contract.files import BASE_UNDONE, BASES_FOLDER, base_folder
from hutch.host.steps.log import Log


def _after_undo(held: list[int], kind: str, place: int) -> int:
    if kind == "rewind":
        return held[place]
    before, after = held[place - 1], held[place]
    return held[-1] & ~(after & ~before) | before & ~after


def _may_cross_a_base(log: Log, since: int) -> bool:
    """Whether any was brought after the step `since`, or after the earliest that an undo since then went back to."""
    first = log.oldest() - 1
    for step in log.newest_first():
        if step.number <= since:
            break
        if step.kind in ("rewind", "revert"):
            since = min(since, step.input["step"] - (step.kind == "revert"))
            if step.status != "succeeded" or since < first:
                return True
        elif step.kind == "restore" or (step.kind == "upload" and step.input.get("archive")):
            return True
    return False


def marks_for(log: Log, kind: Literal["rewind", "revert"], number: int) -> list[tuple[bytes, bytes]]:
    """Orders, each with its path. Where steps cover the bases, those go back by themselves."""
    if log.entry(BASES_FOLDER.encode(), log.newest) or not _may_cross_a_base(log, number - (kind == "revert")):
        return []
    first, every = log.oldest() - 1, f"{BASES_FOLDER}/*"
    held = [0]  # After each step from `first` on: the uploads and restores that the files have.
    marks: list[str] = []
    unclear = restored_at = 0
    for step in log.steps(first):
        now, folder, bit = held[-1], None, 1 << len(marks)
        if step.kind in ("rewind", "revert"):
            place = step.input["step"] - first
            if step.status == "succeeded" and place >= (step.kind == "revert"):
                now = _after_undo(held, step.kind, place)
            else:  # It was not whole, or what it went back to is no longer kept.
                folder, unclear = every, unclear | bit
        elif step.kind == "restore" and step.status != "failed":
            folder, restored_at = every, step.started_at
        elif step.kind == "upload" and step.input.get("archive"):
            folder = base_folder(step.asked)
        if folder:
            marks.append(f"{folder}/{BASE_UNDONE}/{step.number}-{step.started_at}")
        held.append(now | bit if folder else now)
    wanted = _after_undo(held, kind, number - first)
    # The marks that came with a snapshot have other names, and so stay.
    return [
        (UNMARK if (wanted & ~unclear) >> at & 1 else MARK, f"{mark}-{restored_at}".encode())
        for at, mark in enumerate(marks)
        if (held[-1] ^ wanted) >> at & 1
    ]
