"""`computer.steps`."""

import builtins
import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any, Literal, Unpack

from hutch.client import archives, steps_bisect
from hutch.client.client import Opening, PlanKeys
from hutch.client.computer import AsyncComputer, Computer
from hutch.client.face import Blocking, Face, blocking, blocking_as, blocking_iterator, resolve, whole
from hutch.client.snapshots import AsyncSnapshots
from hutch.contract import steps
from hutch.contract.commands import CommandOutput
from hutch.contract.errors import InvalidRequestError
from hutch.contract.leases import Lease
from hutch.contract.shape import convert
from hutch.contract.snapshots import Snapshot
from hutch.contract.steps import (
    CompareSteps,
    ExportSteps,
    FollowSteps,
    ListSteps,
    ReadStep,
    RewindStep,
    SnapshotStep,
    Step,
    StepChange,
    StepList,
    StepReference,
    UndoStep,
)

_Which = Step | int
_Path = str | os.PathLike[str]
_PAGE = 200


def _number(step: _Which) -> int:
    return step.number if isinstance(step, Step) else step


def _under(path: _Path | None) -> str | None:
    return None if path is None else resolve(path)


class AsyncSteps(Face):
    """For a Computer whose plan has `steps`. A `step` is a Step or its number, and -1 is the newest."""

    _operations = steps.OPERATIONS

    async def list(self, path: _Path | None = None, *, after: int | None = None, limit: int | None = None) -> StepList:
        """Oldest first: all, or those that changed something at or under `path`."""
        found: list[Step] = []
        after = -1 if after is None else after
        while True:
            wanted = _PAGE if limit is None else min(limit - len(found), _PAGE)
            page = await self._call("steps.list", ListSteps(_under(path), after, wanted), StepList)
            found += page.steps
            if page.next_after is None or len(found) == limit:
                return StepList(found, page.next_after)
            after = page.next_after

    async def get(self, step: _Which) -> Step:
        return await self._call("steps.get", StepReference(_number(step)), Step)

    async def follow(self, path: _Path | None = None, *, after: int | None = None) -> AsyncGenerator[Step, None]:
        """Yield what `list` gives, and then each new step."""
        last = -1 if after is None else after

        def asked() -> FollowSteps:
            return FollowSteps(_under(path), last)

        events = self._transport.stream(self._operation("steps.follow"), self._name, asked(), resume=asked)
        async with contextlib.aclosing(events):
            async for event in events:
                if event.step:
                    last = event.step.number
                    yield event.step

    def _compare(
        self, operation: str, step: _Which, since: _Which | None, path: _Path | None, ignored: bool
    ) -> AsyncGenerator[Any, None]:
        asked = CompareSteps(_number(step), None if since is None else _number(since), _under(path), ignored)
        return self._transport.stream(self._operation(operation), self._name, asked)

    async def changes(
        self, step: _Which, *, since: _Which | None = None, path: _Path | None = None, ignored: bool = False
    ) -> builtins.list[StepChange]:
        """What the step changed, or all that differs from the step `since`, where -1 stands for no files at all.

        `.git` and what git ignores are left out unless `ignored`.
        """
        return await whole(lambda: self._compare("steps.changes", step, since, path, ignored))

    async def patch(
        self, step: _Which, *, since: _Which | None = None, path: _Path | None = None, ignored: bool = False
    ) -> bytes:
        """The same as a git diff, with names relative to /workspace."""
        return b"".join(await whole(lambda: self._compare("steps.patch", step, since, path, ignored)))

    async def read(self, step: _Which, path: _Path | bytes) -> bytes:
        """A file's content, or a symlink's target, as it was after the step."""
        if isinstance(path, bytes):
            asked = ReadStep(_number(step), raw_path=os.path.join(b"/workspace", path))
        else:
            asked = ReadStep(_number(step), resolve(path))
        return b"".join(await whole(lambda: self._transport.stream(self._operation("steps.read"), self._name, asked)))

    async def rewind(self, step: _Which, *, by: str | None = None, touch: bool = False) -> Step:
        """Make the files as they were after the step. Processes go on. It is a step itself, which is returned.

        With `touch`, a file that it changes gets the time of now unless git ignores it. Some reloaders need that.
        """
        return await self._call("steps.rewind", RewindStep(_number(step), by, touch), Step)

    async def revert(self, step: _Which, *, by: str | None = None) -> Step:
        """Take back that step alone. A conflict is `ComputerFileConflict`, and changes nothing."""
        return await self._call("steps.revert", UndoStep(_number(step), by), Step)

    async def snapshot(self, step: _Which, name: str | None = None) -> Snapshot:
        """A snapshot with the files as they were after the step. What steps do not cover is as it is now."""
        return await self._call("steps.snapshot", SnapshotStep(name, step=_number(step)), Snapshot)

    def fork(self, step: _Which, name: str | None = None, **plan: Unpack[PlanKeys]) -> Opening[AsyncComputer]:
        """A new Computer from such a snapshot, with this one's plan but for the keys given.

        Without a name, it goes at the end of its `with` block, or else of this process.
        """
        if plan.get("snapshot"):
            raise InvalidRequestError("A fork of a step starts from that step. Leave `snapshot` out.")

        async def take(lease: Lease) -> Snapshot:
            return await self._call("steps.snapshot", SnapshotStep(step=_number(step)), Snapshot, lease=lease)

        return Opening(AsyncSnapshots(self._transport, self._name)._fork(name, plan, take))

    async def bisect(
        self, command: str, *, good: _Which | None = None, bad: _Which = -1, cwd: _Path | None = None,
        env: Mapping[str, str] | None = None, timeout_ms: int | None = None,
        on_result: Callable[[int, CommandOutput], object] | None = None,
    ) -> Step | None:  # fmt: skip
        """The first step after which the command fails, found in forks. None if it passes after `bad`.

        `on_result` gets the number of each step that was tried, and how the command ended there.
        """
        options = {"cwd": cwd, "env": env, "timeout_ms": timeout_ms}

        async def run(number: int) -> CommandOutput:
            async with self.fork(number, steps=False) as fork:
                output = await steps_bisect.run_in(fork, number, command, options)
            if on_result:
                on_result(number, output)
            return output

        last, kept = (await self.get(bad)).number, (await self.list()).steps
        first = max(kept[0].number - 1, 0) if good is None else (await self.get(good)).number
        if good is not None and first >= last:
            raise InvalidRequestError(f"The good step, {first}, must come before the bad one, {last}.")
        found = await steps_bisect.first_failing(steps_bisect.worth_trying(kept, first, last), run, good is not None)
        return None if found is None else await self.get(found)

    async def export(self, path: _Path, format: Literal["git", "atif"] = "git", *, folder: _Path | None = None) -> None:
        """Write a file of this machine: a git bundle with a commit for each step, or a trajectory in ATIF.

        A bundle's files are those in `folder`, by default /workspace, that git does not ignore.
        """
        asked = convert({"format": format, "folder": _under(folder)}, ExportSteps)
        pieces = self._transport.stream(self._operation("steps.export"), self._name, asked)
        await archives.save(self._transport, pieces, path, None)


class Steps(Blocking[AsyncSteps]):
    list = blocking(AsyncSteps.list)
    get = blocking(AsyncSteps.get)
    follow = blocking_iterator(AsyncSteps.follow)
    changes = blocking(AsyncSteps.changes)
    patch = blocking(AsyncSteps.patch)
    read = blocking(AsyncSteps.read)
    rewind = blocking(AsyncSteps.rewind)
    revert = blocking(AsyncSteps.revert)
    snapshot = blocking(AsyncSteps.snapshot)
    fork = blocking_as(Computer, AsyncSteps.fork)
    bisect = blocking(AsyncSteps.bisect)
    export = blocking(AsyncSteps.export)
