"""Changing files on the strength of what they hold: whole or not at all, and once, whoever is killed.

The host looks at the files, works out the steps, and then:

| the ledger says | the guest has                  | after a crash, the next link                                   |
|-----------------|--------------------------------|----------------------------------------------------------------|
| begun           | staged some steps              | discards them                                                  |
| decided         | staged all, and taken any      | finishes them; if none was taken and a file has changed since, |
|                 |                                | discards them and voids the receipt                            |
| nothing         | taken all, or discarded all    |                                                                |

The receipt is written with the decision. Nobody gets a new link until the rows are settled, and a sleep or a
snapshot waits for a commit that is under way, so half of one is never seen.
"""

import asyncio
import contextlib
import os
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from hutch.channel import actions, headers
from hutch.channel.headers import CommitStep
from hutch.contract.errors import (
    ComputerFileConflict,
    ComputerFileTooLargeError,
    HutchError,
    InvalidRequestError,
    OutcomeUnknownError,
)
from hutch.contract.files import MAX_PATCH_CONTENT_BYTES
from hutch.contract.ids import mint_request_id
from hutch.contract.limits import MAX_EDIT_FILE_BYTES
from hutch.contract.shape import Offset, Reply
from hutch.host.computers.computer import Computer, PerComputer
from hutch.host.computers.guest import Guest
from hutch.host.computers.link import Done, Link
from hutch.host.core.errors import GuestLost
from hutch.host.core.receipts import Receipts
from hutch.host.core.request import Request
from hutch.host.core.tasks import Tasks
from hutch.host.files.edits import File
from hutch.host.ledger import Ledger, Statement

T = TypeVar("T")
_Outcome = Literal["made", "not made", "unknown"]
_Spelled = Annotated[str, Meta(pattern=r"^[\x01-\xff]*$")]
"""A path's bytes as Latin-1 text, in which a name that is not UTF-8 survives JSON."""

_ATTEMPTS = 5
_STEPS_BYTES = 768 * 1024
_PATHS_BYTES = 128 * 1024
"""The guest's answer repeats each path, escaped, and must fit in one message too."""


class Found(Reply, frozen=True):
    """What the guest saw at one path."""

    path: _Spelled
    """Where it really is."""
    folder: _Spelled
    """The deepest folder above it that exists."""
    blocker: _Spelled
    """The file that stands where one of its folders should, if any."""
    version: str | None
    mode: Annotated[int, Meta(ge=0, le=0o177777)]
    size: Offset


class Seen(NamedTuple):
    found: Found
    file: File | None


class _Looked(Reply, frozen=True):
    found: list[Found]


class _Applied(Reply, frozen=True):
    changed: _Spelled | None
    """A file that is no longer as it was seen, for which reason nothing was done."""


class _OpenCommits:
    """What the host keeps in memory of one Computer's commits."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        """Held from the look to the end, so that changes queue up and do not collide."""
        self.disk = asyncio.Lock()
        """Held to commit, and to take a snapshot."""
        self.rows = asyncio.Lock()
        """Held by whoever acts on the rows. Its holder never waits for a new link."""
        self.recovered: tuple[str, _Outcome] | None = None


def _spelled(path: str) -> str:
    return path.encode(errors="surrogateescape").decode("latin-1")


def shown(spelled: str) -> str:
    return spelled.encode("latin-1").decode(errors="backslashreplace")


def _check_fits(paths: object, most_bytes: int) -> None:
    if len(msgspec.json.encode(paths)) > most_bytes:
        raise InvalidRequestError("The patch's paths are too long in all. Send it in parts.")


async def look(link: Link, paths: Mapping[str, bool], user: str | None) -> dict[str, Seen]:
    """Read the files at `paths`, each of which says whether to follow a symlink at its end."""
    spelled = [(_spelled(path), follow) for path, follow in paths.items()]
    _check_fits(spelled, _PATHS_BYTES)
    header = headers.LookAtFiles(paths=spelled, limit=MAX_EDIT_FILE_BYTES, user=user)
    content = bytearray()
    with link.open(actions.FILES_COMMIT_LOOK, header) as exchange:
        async for piece in exchange:
            content += piece
            check_total(len(content))
        looked, _ = await exchange.result(_Looked)
    if len(looked.found) != len(paths):
        raise link.drop("a look at other files than it was asked for")
    seen, at = {}, 0
    for path, found in zip(paths, looked.found, strict=True):
        check_size(shown(_spelled(path)), found.size, "is")
        file = File(bytes(memoryview(content)[at : at + found.size]), stat.S_IMODE(found.mode))
        seen[path] = Seen(found, file if found.version else None)
        at += found.size
    return seen


def check_size(path: str, size: int, verb: str) -> None:
    if size > MAX_EDIT_FILE_BYTES:
        raise ComputerFileTooLargeError(
            f"{path} {verb} {size} bytes, and edit and patch work on up to {MAX_EDIT_FILE_BYTES}. "
            "Change it with a command such as `sed -i`, or upload it anew.",
            size=size,
        )


def check_total(size: int) -> None:
    if size > MAX_PATCH_CONTENT_BYTES:
        message = f"The patch's files come to more than {MAX_PATCH_CONTENT_BYTES} bytes. Send it in parts."
        raise ComputerFileTooLargeError(message, size=size)


Changes = list[tuple[Found, File | None]]
"""What each file is to become. None removes it."""


def _begin(computer: Computer, commit_id: str, work: headers.Commit) -> Statement:
    row = commit_id, msgspec.json.encode(work["steps"]), work["user"], computer.id  # That may just have been deleted.
    return "INSERT INTO commits (id, steps, user, computer) SELECT ?, ?, ?, id FROM computers WHERE id = ?", row


def _end(commit_id: str) -> Statement:
    return "DELETE FROM commits WHERE id = ?", (commit_id,)


class Commits:
    def __init__(self, ledger: Ledger, tasks: Tasks, receipts: Receipts) -> None:
        self._ledger, self._tasks, self._receipts = ledger, tasks, receipts
        self._open = PerComputer(lambda _: _OpenCommits())

    async def change(
        self, request: Request, computer: Computer, operation: str, asked: Any, shape: type[T],
        decide: Callable[[Link], Awaitable[tuple[T, Changes]]],
    ) -> T:  # fmt: skip
        """Commit what `decide` makes of the files that it looks at. If one changes meanwhile, it decides anew."""
        receipt = self._receipts.of(request, operation, asked)
        commits = self._open[computer]
        async with commits.turn:
            for attempt in range(1, _ATTEMPTS + 1):
                link = await computer.link()  # First, because a new link may void the receipt.
                if (replayed := receipt.replay(shape)) is not None:
                    return replayed
                commit_id, begun = mint_request_id(), False
                try:
                    with link.busy():
                        reply, changes = await decide(link)
                        if not changes:
                            return reply
                        await request.accept()
                        async with commits.disk, commits.rows:
                            if link.closed:
                                raise GuestLost("the connection to the guest closed")
                            begun, keep = True, receipt.keep(reply)
                            changed = await self._commit(
                                computer, link, commit_id, changes, asked.user, request.key, keep
                            )
                except GuestLost:
                    link.close()  # Also if the guest only fell silent: it is the next link that settles the commit.
                    try:
                        await computer.link()
                    except HutchError as error:
                        raise GuestLost(error.message) if begun else error from None
                    if commits.recovered == (commit_id, "made"):
                        return reply
                    if commits.recovered == (commit_id, "unknown") or attempt == _ATTEMPTS:
                        raise
                else:
                    if changed is None:
                        return reply
        raise ComputerFileConflict(
            f"{shown(changed or '')} keeps changing, so nothing was done. Stop what writes to it."
        )

    async def _commit(
        self, computer: Computer, link: Link, commit_id: str, changes: Changes, user: str | None, key: str | None,
        keep: list[Statement],
    ) -> str | None:  # fmt: skip
        """Returns the file that has changed since it was seen, if that is why nothing was done."""
        ledger = self._ledger
        steps = []
        for number, (found, file) in enumerate(changes):
            token = os.path.join(found.folder, f".hutch-{commit_id}-{number}")
            size, mode = (len(file.content), file.mode) if file else (None, None)
            steps.append(CommitStep(token=token, path=found.path, version=found.version, size=size, mode=mode))
        _check_fits(steps, _STEPS_BYTES)
        work = headers.Commit(steps=steps, user=user)
        await ledger.write(_begin(computer, commit_id, work))
        try:
            with link.open(actions.FILES_COMMIT_STAGE, work) as exchange:
                for _, file in changes:
                    await exchange.send(file.content if file else b"")
                await exchange.result(Done)
            decision = "UPDATE commits SET decided = 1, receipt = ? WHERE id = ?", (key, commit_id)
            await ledger.write(decision, *keep)
        except HutchError:
            await self._discard(link, commit_id, work)
            raise
        return await self._apply(link, commit_id, work, key, again=False)

    async def _apply(
        self, link: Link, commit_id: str, work: headers.Commit, key: str | None, *, again: bool
    ) -> str | None:
        ledger = self._ledger

        async def retract(statement: str) -> None:
            await ledger.write(("UPDATE commits SET decided = 0 WHERE id = ?", (commit_id,)), (statement, (key,)))
            await self._discard(link, commit_id, work)

        void = "DELETE FROM receipts WHERE key = ?"
        try:
            header = headers.ApplyCommit(**work, again=again, limit=MAX_EDIT_FILE_BYTES)
            applied, _ = await link.call(actions.FILES_COMMIT_APPLY, header, _Applied)
        except HutchError as error:
            unknown = isinstance(error, OutcomeUnknownError)
            await retract("UPDATE receipts SET reply = NULL WHERE key = ?" if unknown else void)
            raise
        if applied.changed is not None:
            await retract(void)
        else:
            with contextlib.suppress(HutchError):  # A row that stays does no harm: its steps have no tokens left.
                await ledger.write(_end(commit_id))
        return applied.changed

    async def _discard(self, link: Link, commit_id: str, work: headers.Commit) -> None:
        with contextlib.suppress(HutchError):  # What cannot be removed now must not keep the Computer from waking.
            await link.call(actions.FILES_COMMIT_DISCARD, work, Done)
        with contextlib.suppress(HutchError):
            await self._ledger.write(_end(commit_id))

    @contextlib.asynccontextmanager
    async def staging(self, computer: Computer, link: Link, token: bytes, user: str | None) -> AsyncIterator[None]:
        """While a guest fills `token` from a stream. If that fails, the token goes soon, or with the next link."""
        commit_id = mint_request_id()
        steps = [CommitStep(token=token[:8192].decode("latin-1"), path="", version=None, size=None, mode=None)]
        work = headers.Commit(steps=steps, user=user)
        await self._ledger.write(_begin(computer, commit_id, work))
        try:
            yield
        except BaseException:
            self._tasks.spawn(self._discard(link, commit_id, work))
            raise
        with contextlib.suppress(HutchError):
            await self._ledger.write(_end(commit_id))

    async def recover(self, computer: Computer, guest: Guest, link: Link) -> None:
        if guest.attached:
            return
        commits = self._open[computer]
        async with commits.rows:
            for row in self._ledger.read("SELECT * FROM commits WHERE computer = ?", computer.id):
                steps = msgspec.json.decode(row["steps"], type=list[CommitStep])
                work = headers.Commit(steps=steps, user=row["user"])
                if not row["decided"]:
                    await self._discard(link, row["id"], work)
                    continue
                commits.recovered = row["id"], "unknown"
                try:
                    changed = await self._apply(link, row["id"], work, row["receipt"], again=True)
                    commits.recovered = row["id"], "made" if changed is None else "not made"
                except HutchError as error:
                    commits.recovered = row["id"], "unknown" if isinstance(error, OutcomeUnknownError) else "not made"

    @contextlib.asynccontextmanager
    async def settled(self, computer: Computer) -> AsyncIterator[None]:
        """Hold the Computer's lock with no half of a commit or a rewind on its disk, waking it to finish one."""
        rows = "SELECT computer, decided FROM commits UNION ALL SELECT computer, decided FROM rewinds"
        unfinished = f"SELECT 1 FROM ({rows}) WHERE computer = ? AND (decided OR ?)"  # Asleep, no upload is under way.
        for _ in range(_ATTEMPTS):
            async with computer.lock, self._open[computer].disk:
                if not self._ledger.one(unfinished, computer.id, not computer.guests):
                    yield
                    return
            await computer.link()
        raise OutcomeUnknownError(
            f"{computer.name} has a patch that cannot be finished. Put it to sleep and try again."
        )
