"""`Tools` and `AsyncTools`."""

import asyncio
import contextlib
import copy
import dataclasses
import hashlib
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeVar, cast

import msgspec

from hutch import AsyncComputer, Computer
from hutch.contract import Budget, Capability, HutchError, InvalidRequestError
from hutch.tools import _apis, _steps, _toolsets
from hutch.tools._apis import Given, ToolCall
from hutch.tools._call import Call, Conversation
from hutch.tools._results import ToolResult, failure, lines
from hutch.tools._tool import Tool, strict

T = TypeVar("T")


class _Dispatcher:
    def __init__(
        self, computer: AsyncComputer, offload: Callable[..., Awaitable[Any]], only: Iterable[str] | None,
        budget: Budget | None, scope: str, toolset: str, has_steps: bool,
    ) -> None:  # fmt: skip
        self._toolset, self._has_steps = _toolsets.find(toolset), has_steps
        budget = budget or self._toolset.budget
        tools = [*self._toolset.tools(budget), *(self._toolset.with_steps if has_steps else ())]
        known = {tool.capability.name: tool for tool in tools}
        names = list(known if only is None else only)
        if unknown := set(names) - known.keys():
            raise ValueError(f"There is no tool {min(unknown)!r}. There are: {', '.join(known)}.")
        self._offered, self._scope = {name: known[name] for name in names}, scope
        shell = f"tools-{hashlib.sha256(scope.encode()).hexdigest()[:16]}" if scope else "tools"
        self._conversation = Conversation(computer, offload, budget, shell, names)

    def capabilities(self) -> list[Capability]:
        """The tools in no vendor's shape. Changing what this returns changes nothing here."""
        return [copy.deepcopy(tool.capability) for tool in self._offered.values()]

    def openai(self) -> list[dict[str, Any]]:
        """`tools=` for the Chat Completions API, and the servers that copy it."""
        return [{"type": "function", "function": self._function(it)} for it in self.capabilities()]

    def openai_responses(self) -> list[dict[str, Any]]:
        """`tools=` for the Responses API."""
        built_in = copy.deepcopy(self._toolset.in_responses)
        return [
            built_in.get(it.name) or {"type": "function", **self._function(it), "strict": self._toolset.strict}
            for it in self.capabilities()
        ]

    def anthropic(self) -> list[dict[str, Any]]:
        """`tools=` for the Messages API."""
        built_in = copy.deepcopy(self._toolset.in_messages)
        return [
            built_in.get(it.name) or {"name": it.name, "description": it.description, "input_schema": it.parameters}
            for it in self.capabilities()
        ]

    def _function(self, it: Capability) -> dict[str, Any]:
        function = {"name": it.name, "description": it.description, "parameters": it.parameters}
        return function | {"parameters": strict(it.parameters), "strict": True} if self._toolset.strict else function

    def _read(self, name: str, arguments: Given) -> tuple[Tool, dict[str, Any]]:
        if not (tool := self._offered.get(name)):
            raise InvalidRequestError(f"There is no tool {name[:100]!r}. Use one of: {', '.join(self._offered)}.")
        try:
            given = msgspec.json.decode(arguments or "{}") if isinstance(arguments, str) else arguments or {}
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidRequestError(f"The arguments are not JSON ({error}). Send them again.") from None
        allowed = tool.capability.parameters["properties"]
        if not isinstance(given, Mapping) or given.keys() - allowed.keys():
            raise InvalidRequestError(f"{name} takes an object with no keys but these: {', '.join(allowed) or 'none'}.")
        return tool, {key: value for key, value in given.items() if value is not None}

    async def _run(self, call: Call, name: str, arguments: Given, call_id: str | None) -> ToolResult:
        try:
            tool, values = self._read(name, arguments)
            if call_id and tool.capability.kind == "write":
                await call.identify(msgspec.json.encode(["tool", self._scope, call_id]).decode())
            if self._toolset.notices_sleep:
                await call.look()
                if self._has_steps:
                    await _steps.notice_undoing(call)
            result = await tool.run(call, values)
        except HutchError as error:
            result = failure(error, self._toolset.reword(error.message))
        if not call.notes:
            return result
        return dataclasses.replace(result, text=lines(result.text, *[f"[{note}]" for note in call.notes]))


class Tools(_Dispatcher):
    """`only` names the tools of `toolset` to offer. `budget` bounds their time, even where the caller itself has more.

    `scope` names a conversation, which then has call ids, a shell and code contexts of its own.
    """

    def __init__(
        self, computer: Computer, *, only: Iterable[str] | None = None, budget: Budget | None = None,
        scope: str = "", toolset: str = "basic",
    ) -> None:  # fmt: skip
        awaitable = cast(AsyncComputer, _Awaitable(computer))
        super().__init__(awaitable, _at_once, only, budget, scope, toolset, computer.has_steps)

    def call(self, name: str, arguments: Given = None, *, call_id: str | None = None) -> ToolResult:
        """Run a tool. With the same `call_id` it takes effect once, also after the caller or the host restarts."""
        return _finish(self._run(Call(self._conversation), name, arguments, call_id))

    def answer(self, tool_call: Any) -> dict[str, Any]:
        """Run a call as OpenAI or Anthropic gave it, and return what the same API takes as its result."""
        call = ToolCall.of(tool_call)
        return call.answered(self.call(call.name, call.arguments, call_id=call.id))

    def answer_all(self, tool_calls: Iterable[Any]) -> list[dict[str, Any]]:
        """Like `answer`, for a turn's calls in order. For Chat Completions, a last message holds their pictures."""
        calls = [ToolCall.of(call) for call in tool_calls]
        return _apis.answers([(call, self.call(call.name, call.arguments, call_id=call.id)) for call in calls])


class AsyncTools(_Dispatcher):
    """Like `Tools`, for asyncio."""

    def __init__(
        self, computer: AsyncComputer, *, only: Iterable[str] | None = None, budget: Budget | None = None,
        scope: str = "", toolset: str = "basic",
    ) -> None:  # fmt: skip
        super().__init__(computer, asyncio.to_thread, only, budget, scope, toolset, computer.has_steps)
        self._cancelling: set[asyncio.Task[None]] = set()

    async def call(self, name: str, arguments: Given = None, *, call_id: str | None = None) -> ToolResult:
        """Like `Tools.call`. Cancelling it ends a command that has no `call_id`: nobody could come back for it."""
        call = Call(self._conversation)

        async def cancel(request_id: str) -> None:
            with contextlib.suppress(HutchError):
                await call.computer.commands.cancel(request_id)

        try:
            return await self._run(call, name, arguments, call_id)
        except asyncio.CancelledError:
            if call.cancellable:
                self._cancelling.add(task := asyncio.create_task(cancel(call.cancellable)))
                task.add_done_callback(self._cancelling.discard)
            raise

    async def answer(self, tool_call: Any) -> dict[str, Any]:
        """Like `Tools.answer`."""
        call = ToolCall.of(tool_call)
        return call.answered(await self.call(call.name, call.arguments, call_id=call.id))

    async def answer_all(self, tool_calls: Iterable[Any]) -> list[dict[str, Any]]:
        """Like `Tools.answer_all`."""
        calls = [ToolCall.of(call) for call in tool_calls]
        return _apis.answers([(call, await self.call(call.name, call.arguments, call_id=call.id)) for call in calls])


class _Awaitable:
    """A blocking Computer in place of an async one. Its methods block, so a tool that awaits them never suspends."""

    def __init__(self, blocking: Any) -> None:
        self._blocking = blocking

    def __getattr__(self, name: str) -> "_Awaitable":
        return _Awaitable(getattr(self._blocking, name))

    async def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._blocking(*arguments, **keywords)


async def _at_once(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def _finish(work: Coroutine[Any, Any, ToolResult]) -> ToolResult:
    try:
        work.send(None)
    except StopIteration as done:
        return cast(ToolResult, done.value)
    raise TypeError("`Tools` takes a blocking Computer. Use `AsyncTools` for an async one.")
