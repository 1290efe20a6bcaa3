"""`computer.code`."""

import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any, TypedDict, Unpack

import msgspec

from hutch.client.commands import carriage_of
from hutch.client.face import Blocking, Face, blocking, blocking_iterator, resolve, user_text
from hutch.contract import code as contract
from hutch.contract.code import CodeContext, CodeEvent, CodeResult, Language, RunCode, StreamCode
from hutch.contract.commands import CommandReference, OutputChunk
from hutch.contract.ids import mint_request_id
from hutch.contract.shape import Empty


class CellOptions(TypedDict, total=False):
    cwd: str | os.PathLike[str] | None
    backend: str | None
    user: str | int | None
    """A name or a uid. By default the plan's `user`, or else root."""
    timeout_ms: int | None
    request_id: str | None
    env: Mapping[str, str] | None
    """For this cell alone, and never stored."""


def _request(code: str, language: Language, context: str, options: CellOptions) -> RunCode:
    if unknown := options.keys() - CellOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    cwd = options.get("cwd")
    return RunCode(
        code, language, context, None if cwd is None else resolve(cwd), options.get("backend"),
        options.get("timeout_ms"), options.get("request_id") or mint_request_id(), user=user_text(options.get("user")),
    )  # fmt: skip


class AsyncCode(Face):
    _operations = contract.OPERATIONS

    async def run(
        self, code: str, language: Language = "python", context: str = "default",
        *, on_output: Callable[[OutputChunk], object] | None = None,
        on_result: Callable[[dict[str, Any]], object] | None = None, **options: Unpack[CellOptions],
    ) -> CodeResult:  # fmt: skip
        """Run a cell, at most once. `on_output` gets what it prints, and `on_result` what it shows, as they come."""
        if not (on_output or on_result):
            carriage = carriage_of(options.get("env"), None)
            return await self._call(
                "code.run", _request(code, language, context, options), CodeResult, carriage=carriage
            )
        async with contextlib.aclosing(self.stream(code, language, context, **options)) as events:
            results = []
            async for event in events:
                if event.chunk and on_output:
                    on_output(event.chunk)
                if event.shown and on_result:
                    on_result(event.shown)
                results += [event.result] if event.result else []
        return results[0]

    async def stream(
        self, code: str, language: Language = "python", context: str = "default", **options: Unpack[CellOptions]
    ) -> AsyncGenerator[CodeEvent, None]:
        """Run a cell, and yield its output and what it shows as they come, and then its result."""
        asked = StreamCode(**msgspec.structs.asdict(_request(code, language, context, options)))
        seen = {"results_seen": 0}
        events = self._transport.stream(
            self._operation("code.stream"), self._name, asked,
            carriage=carriage_of(options.get("env"), None), resume=lambda: msgspec.structs.replace(asked, **seen),
        )  # fmt: skip
        async with contextlib.aclosing(events):
            async for event in events:
                if chunk := event.chunk:
                    seen[f"{chunk.stream}_offset"] = chunk.offset + len(chunk.data)
                seen["results_seen"] += event.shown is not None
                if event.chunk or event.shown or event.result:
                    yield event

    async def status(self, request_id: str) -> CodeResult:
        """A cell's result so far, with what it showed. It runs nothing and does not wait."""
        return await self._call("code.status", CommandReference(request_id), CodeResult)

    async def interrupt(
        self, language: Language = "python", context: str = "default", *, backend: str | None = None
    ) -> None:
        """Cancel the context's cell and those that wait. Its state is kept. `commands.cancel` takes one cell's id."""
        await self._call("code.interrupt", CodeContext(language, context, backend), Empty)

    async def reset(
        self, language: Language = "python", context: str = "default", *, backend: str | None = None
    ) -> None:
        """End the context. Its next cell starts afresh."""
        await self._call("code.reset", CodeContext(language, context, backend), Empty)


class Code(Blocking[AsyncCode]):
    run = blocking(AsyncCode.run)
    stream = blocking_iterator(AsyncCode.stream)
    status = blocking(AsyncCode.status)
    interrupt = blocking(AsyncCode.interrupt)
    reset = blocking(AsyncCode.reset)
