"""The code interpreter, on Hutch's code contexts. `kernels/` adds E2B's own forms of a result."""

import codecs
import collections
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from aiohttp import web

from hutch.contract.code import CodeContext, Language, StreamCode
from hutch.contract.commands import CommandReference
from hutch.contract.errors import InvalidRequestError, NotFoundError
from hutch.contract.ids import mint_request_id
from hutch.contract.limits import OWNER_BUDGET_MS
from hutch.contract.seam import Carriage
from hutch.contract.shape import checked, convert
from hutch.host.computers.computer import PerComputer
from hutch.host.core.tasks import Tasks
from hutch.server.e2b import wire
from hutch.server.e2b.sandboxes import USER, Context, Sandbox
from hutch.server.e2b.wire import Failure, Message, reply

_LANGUAGES: dict[str, Language] = {
    "python": "python", "javascript": "javascript", "js": "javascript", "typescript": "typescript", "ts": "typescript",
    "r": "r", "java": "java", "bash": "bash",
}  # fmt: skip
_ALWAYS_LISTED = ("python", "javascript")
_FORMS = {
    "text/plain": "text", "text/html": "html", "text/markdown": "markdown", "image/svg+xml": "svg", "image/png": "png",
    "image/jpeg": "jpeg", "application/pdf": "pdf", "text/latex": "latex", "application/json": "json",
    "application/javascript": "javascript", "e2b/data": "data", "e2b/chart": "chart", "e2b/main": "is_main_result",
}  # fmt: skip
_OWN_TABLE = "application/vnd.dataresource+json"
_HOME = "/home/user"
_MOST_CONTEXTS = 256
_KEEPALIVE_SECONDS = 5


class _NewContext(Message):
    language: str | None = None
    cwd: str | None = None


class _Execute(Message, rename=None):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


def _language(asked: str | None) -> Language:
    if (language := _LANGUAGES.get((asked or "python").lower().strip())) is None:
        known = ", ".join(dict.fromkeys(_LANGUAGES.values()))
        raise InvalidRequestError(f"Hutch has no kernel for {(asked or '')[:64]!r}. It has: {known}.")
    return language


def _line(kind: str, **fields: Any) -> bytes:
    """Some SDKs split lines at U+2028 and its like too, so those are escaped."""
    line = msgspec.json.encode({"type": kind, **fields})
    for separator in "\x85\u2028\u2029":
        line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return line + b"\n"


def _result(shown: dict[str, Any]) -> bytes:
    fields = {"is_main_result": False} | {_FORMS[kind]: value for kind, value in shown.items() if kind in _FORMS}
    if isinstance(text := fields.get("text"), str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        fields["text"] = text[1:-1]
    extra = {kind: value for kind, value in shown.items() if kind not in _FORMS and kind != _OWN_TABLE}
    return _line("result", **fields, extra=extra)


def _user(sandbox: Sandbox, context: Context) -> str:
    """E2B's kernels are root's. On `host`, packages go to a home, which cells must then share with commands."""
    return "root" if sandbox.computer.image or f"{context.cwd}/".startswith("/root/") else USER


class Interpreter:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._counts: PerComputer[collections.Counter[str]] = PerComputer(lambda _: collections.Counter())
        self.routes: wire.Routes = {
            "POST /execute": self._execute,
            "GET /contexts": self._list,
            "POST /contexts": self._create,
            "DELETE /contexts/*": self._remove,
            "POST /contexts/*/restart": self._restart,
        }

    def _find(self, sandbox: Sandbox, context_id: str) -> Context:
        """Each language's default context has that language as its id."""
        defaults = [Context(language, language, _HOME) for language in _LANGUAGES.values()]
        for context in (*defaults, *sandbox.record.contexts):
            if context.id == context_id:
                return context
        raise NotFoundError(f"The context {context_id[:64]} was not found.")

    async def _execute(self, http: web.BaseRequest, sandbox: Sandbox) -> web.StreamResponse:
        asked = await wire.read(http, _Execute)
        if asked.context_id and asked.language:
            raise InvalidRequestError("Give `context_id` or `language`, and not both.")
        context = self._find(sandbox, asked.context_id or _language(asked.language))
        cell = StreamCode(
            asked.code, _language(context.language), context.id, start_in=context.cwd, timeout_ms=OWNER_BUDGET_MS,
            request_id=mint_request_id(), user=_user(sandbox, context),
        )  # fmt: skip
        lines = self._run(sandbox, checked(cell), convert({"env": asked.env_vars or {}}, Carriage))
        return await wire.stream(http, "application/x-ndjson", lines, _line("keepalive"), _KEEPALIVE_SECONDS)

    async def _run(self, sandbox: Sandbox, cell: StreamCode, carriage: Carriage) -> AsyncGenerator[bytes, None]:
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
        counts, result = self._counts[sandbox.computer], None
        try:
            async with sandbox.stream("code.stream", cell, carriage) as events:
                async for event in events:
                    if event.shown:
                        yield _result(event.shown)
                    elif event.chunk:
                        if text := decoders[event.chunk.stream].decode(event.chunk.data):
                            yield _line(event.chunk.stream, text=text, timestamp=time.time_ns())
                    elif not (result := event.result):
                        counts[cell.context] += 1
                        yield _line("number_of_executions", execution_count=counts[cell.context])
        finally:
            if result is None and cell.request_id and not sandbox.computer.deleted:  # To hang up is to interrupt.
                self._tasks.spawn(sandbox.call("commands.cancel", CommandReference(cell.request_id)))
        assert result
        if result.status != "succeeded":
            await sandbox.check_not_stopped()
        if result.status == "unknown":
            lost = "The sandbox's guest was lost, so the outcome is unknown."
            yield _line("error", name="UnexpectedEndOfExecution", value=lost, traceback="")
        elif error := result.error:
            yield _line("error", name=error.name, value=error.value, traceback=error.traceback)
        yield _line("end_of_execution")

    async def _list(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        return reply([*(self._find(sandbox, language) for language in _ALWAYS_LISTED), *sandbox.record.contexts])

    async def _create(self, http: web.BaseRequest, sandbox: Sandbox) -> web.Response:
        asked = await wire.read(http, _NewContext)
        context = Context(str(uuid.uuid4()), _language(asked.language), await sandbox.resolve(asked.cwd or "", USER))
        async with sandbox.changing:
            if len(sandbox.record.contexts) >= _MOST_CONTEXTS:
                raise Failure(429, f"The sandbox has {_MOST_CONTEXTS} contexts, which is the limit. Remove one.")
            await sandbox.save(contexts=(*sandbox.record.contexts, context))
        return reply(context)

    async def _restart(self, http: web.BaseRequest, sandbox: Sandbox, context_id: str) -> web.Response:
        context = self._find(sandbox, context_id)
        await sandbox.call("code.reset", CodeContext(_language(context.language), context.id))
        del self._counts[sandbox.computer][context.id]
        return reply()

    async def _remove(self, http: web.BaseRequest, sandbox: Sandbox, context_id: str) -> web.Response:
        await self._restart(http, sandbox, context_id)
        async with sandbox.changing:
            await sandbox.save(contexts=tuple(it for it in sandbox.record.contexts if it.id != context_id))
        return reply()
