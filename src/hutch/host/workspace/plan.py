"""What a sync must do, decided from three versions of each path: each side's, and the one that they last agreed on.

| changed since they agreed       | what happens                                                       |
|---------------------------------|--------------------------------------------------------------------|
| both, to the same               | they agree again                                                   |
| one side                        | the other gets that version, or loses the path                     |
| both, and one side deleted it   | the other's version is put back                                    |
| both, and only the modes differ | the first backend's mode holds                                     |
| both, otherwise                 | the attached side's is moved to another name, and both are copied  |

A folder counts as changed if anything in it has, so deleting or replacing a folder takes only what was agreed on. What
cannot be read or copied is left alone on both sides, with everything beneath it. There is no I/O here.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hutch.channel.versions import ABSENT, SPECIAL, UNREADABLE, differ_only_in_mode, is_folder

Versions = Mapping[bytes, bytes]
_STUCK = (SPECIAL, UNREADABLE)


class Step(NamedTuple):
    path: bytes
    old: bytes
    new: bytes
    aside: bytes = b""
    """A name in the same folder that `old` moves to, in place of being deleted."""


@dataclass
class Plan:
    outward: list[Step] = field(default_factory=list)
    """For the attached side, in order."""
    homeward: list[Step] = field(default_factory=list)
    agreed: dict[bytes, bytes] = field(default_factory=dict)
    """Paths that both sides have alike."""
    conflicts: dict[bytes, bytes] = field(default_factory=dict)
    """Paths that changed on both sides, with where the attached side's version goes; empty if one side deleted it."""
    stuck_here: list[bytes] = field(default_factory=list)
    """Changes of the first backend that cannot be copied."""
    stuck_there: list[bytes] = field(default_factory=list)


def _ancestors(path: bytes) -> Iterator[bytes]:
    while path := path.rpartition(b"/")[0]:
        yield path


def _holding_changes(paths: Iterable[bytes], side: Versions, agreed: Versions) -> set[bytes]:
    folders: set[bytes] = set()
    for path in paths:
        if path in side and side[path] != agreed.get(path):
            for folder in _ancestors(path):
                if folder in folders:
                    break
                folders.add(folder)
    return folders


def _aside(path: bytes, version: bytes, label: str, *sides: Versions) -> bytes:
    """A free path beside `path` that keeps its extension, so that the same programs open it."""
    folder, slash, name = path.rpartition(b"/")
    stem, extension = os.path.splitext(name)
    while True:
        version = hashlib.sha256(version).hexdigest().encode()
        free = b"%b%b%b.conflict-%b-%b%b" % (folder, slash, stem[:140], label.encode(), version[:6], extension[:20])
        if not any(free in side for side in sides):
            return free


def make(paths: Iterable[bytes], first: Versions, attached: Versions, agreed: Versions, label: str) -> Plan:
    """`paths` are all those that may differ among the three. `label` names the attached side."""
    plan, ordered = Plan(), sorted(paths)
    busy_here, busy_there = (_holding_changes(ordered, side, agreed) for side in (first, attached))
    left_alone: set[bytes] = set()
    for path in ordered:
        here, there, before = first.get(path, ABSENT), attached.get(path, ABSENT), agreed.get(path, ABSENT)
        changed_here = here != before or (path in busy_here and not is_folder(there))
        changed_there = there != before or (path in busy_there and not is_folder(here))
        if left_alone and not left_alone.isdisjoint(_ancestors(path)):
            continue
        if here in _STUCK or there in _STUCK:
            left_alone.add(path)
            plan.stuck_here += [path] if changed_here and here != SPECIAL else []
            plan.stuck_there += [path] if changed_there and there != SPECIAL else []
        elif here == there:
            plan.agreed[path] = here
        elif not changed_there or (changed_here and differ_only_in_mode(here, there)):
            plan.outward.append(Step(path, there, here))
        elif not changed_here:
            plan.homeward.append(Step(path, here, there))
        elif not (here and there):
            (plan.outward if here else plan.homeward).append(Step(path, ABSENT, here or there))
            plan.conflicts[path] = b""
        else:
            left_alone.add(path)  # Until the next round, in which there is no conflict.
            plan.conflicts[path] = _aside(path, there, label, first, attached)
            plan.outward.append(Step(path, there, ABSENT, plan.conflicts[path].rpartition(b"/")[2]))
    plan.outward, plan.homeward = _in_order(plan.outward), _in_order(plan.homeward)
    return plan


def _in_order(steps: list[Step]) -> list[Step]:
    """A folder is emptied before it goes, and made before it is filled."""
    return [step for step in reversed(steps) if not step.new] + [step for step in steps if step.new]
