"""The builds and pulls that run or have lately ended, whoever asked for them. They are kept in memory alone."""

import collections
import contextlib
import itertools
from collections.abc import AsyncGenerator, Callable
from typing import Any

from msgspec.structs import replace

from hutch.contract.builds import BuildEvent, BuildImage, BuildInfo, BuildList, BuildLog, ReadBuildLog
from hutch.contract.errors import HutchError, NotFoundError
from hutch.contract.images import PullEvent, PullImage
from hutch.contract.shape import Empty
from hutch.host.core.clock import Clock
from hutch.host.core.handlers import Handler, handles
from hutch.host.core.request import Request

KEPT_ENDED = 50
_KEPT_CHARACTERS = 256 << 10

_Events = AsyncGenerator[BuildEvent | PullEvent, None]


def _weight(event: BuildEvent) -> int:
    return len(event.text) + 64


def _cause(error: Exception) -> str:
    """Without the end of a failed step's output, which the events have."""
    if not isinstance(error, HutchError):
        return "The host's log has the cause."
    return error.message.removesuffix(error.details.get("output", "").rstrip()).rstrip()


class _Record:
    def __init__(self, info: BuildInfo) -> None:
        self.info = info
        self.events: collections.deque[BuildEvent] = collections.deque()
        self.total = self._kept = 0
        self.error: str | None = None

    def note(self, event: BuildEvent | PullEvent) -> None:
        if isinstance(event, PullEvent):
            self.info = replace(self.info, downloaded_bytes=event.downloaded_bytes)
            event = BuildEvent("step", event.stage)
            if event.text == "done" or event in self.events:
                return
        if event.kind in ("step", "output", "warning"):
            self.events.append(event)
            self.total += 1
            self._kept += _weight(event)
        while self._kept > _KEPT_CHARACTERS and len(self.events) > 1:
            self._kept -= _weight(self.events.popleft())


class RecentBuilds:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._records: dict[str, _Record] = {}
        self._ended: collections.deque[_Record] = collections.deque()
        self._numbers = itertools.count(1)

    def note_requests(self, handlers: dict[str, Handler]) -> None:
        for name in ("images.build", "images.pull"):
            handlers[name] = handlers[name]._replace(function=self._noting(handlers[name].function))

    def _noting(self, handler: Callable[..., _Events]) -> Callable[..., _Events]:
        async def noting(request: Request, asked: BuildImage | PullImage) -> _Events:
            record = None  # What is refused before its first event has not begun.
            try:
                async with contextlib.aclosing(handler(request, asked)) as events:
                    async for event in events:
                        record = record or self._begin(request, asked)
                        record.note(event)
                        if event.image:
                            self._end(record, status="succeeded", digest=event.image.digest)
                        yield event
            except Exception as error:
                if record:
                    record.error = _cause(error)
                    self._end(record, status="failed")
                raise
            finally:
                if record:
                    self._end(record, status="cancelled")

        return noting

    def _begin(self, request: Request, asked: BuildImage | PullImage) -> _Record:
        now = self._clock.now_ms()
        identity = request.key or f"{now}-{next(self._numbers)}"
        if isinstance(asked, PullImage):
            info = BuildInfo(identity, "pull", asked.name or asked.reference, "running", now)
        else:
            info = BuildInfo(identity, "build", asked.name, "running", now)
        record = self._records[identity] = _Record(info)
        return record

    def _end(self, record: _Record, **outcome: Any) -> None:
        """Only the first call counts."""
        if record.info.status != "running":
            return
        record.info = replace(record.info, ended_at=self._clock.now_ms(), **outcome)
        self._ended.append(record)
        if len(self._ended) > KEPT_ENDED:
            oldest = self._ended.popleft()
            if self._records.get(oldest.info.id) is oldest:  # Or a retry has taken its place.
                del self._records[oldest.info.id]

    @handles("images.builds")
    async def list_builds(self, request: Request, _: Empty) -> BuildList:
        return BuildList(sorted((record.info for record in self._records.values()), key=lambda info: info.started_at))

    @handles("images.build.log")
    async def log(self, request: Request, asked: ReadBuildLog) -> BuildLog:
        if not (record := self._records.get(asked.id)):
            raise NotFoundError(
                f"No such build is kept. The host has the last {KEPT_ENDED} that ended since its start."
            )
        first = record.total - len(record.events)
        offset = min(max(asked.offset, first), record.total)
        return BuildLog(record.info, offset, list(record.events)[offset - first :], record.error)
