"""Making a step of each request that changes files and is no job."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from hutch.contract.errors import HutchError, OutcomeUnknownError
from hutch.contract.files import BASES_FOLDER, PatchOutput
from hutch.contract.ids import mint_request_id
from hutch.contract.steps import Step, StepKind
from hutch.contract.table import OPERATIONS
from hutch.host.computers.computer import Computer
from hutch.host.core.handlers import Handler
from hutch.host.core.locks import Locks
from hutch.host.core.request import Request
from hutch.host.steps.recorder import Recorder
from hutch.host.steps.recording import OpenStep

_ASKED_FIELDS = {"patch": "patch", "restore": "snapshot"}
"""By kind of step, the field of the input that says what was asked, where that is not `path`."""
_Function = Callable[..., Awaitable[Any]]


class RequestSteps:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._keys = Locks()

    def wrap(self, handlers: dict[str, Handler]) -> None:
        for name, handler in handlers.items():
            if kind := OPERATIONS[name].as_step:
                handlers[name] = handler._replace(function=self._wrapped(handler, kind))
        write = handlers["processes.write"]

        async def write_later(request: Request, computer: Computer, asked: Any) -> Any:
            await self._recorder.let_capture_finish(computer)
            return await write.function(request, computer, asked)

        handlers["processes.write"] = write._replace(function=write_later)

    def _wrapped(self, handler: Handler, kind: StepKind) -> _Function:
        field = _ASKED_FIELDS.get(kind, "path")

        async def perform(request: Request, computer: Computer, asked: Any) -> Any:
            if not computer.plan.steps or getattr(asked, "path", "").startswith(BASES_FOLDER):
                return await handler.function(request, computer, asked)
            values = msgspec.to_builtins(asked)
            step = OpenStep(request.key or mint_request_id(), kind, values.pop(field), values, request.key)
            async with self._keys[step.key]:  # A retry waits for the first request.
                return await self._as_step(handler, request, computer, asked, step)

        return perform

    async def _as_step(self, handler: Handler, request: Request, computer: Computer, asked: Any, step: OpenStep) -> Any:
        """A handler that keeps its own receipt is also called for a replay, which is no step."""
        recorder, recording = self._recorder, self._recorder.of(computer)
        earlier: OpenStep | Step | None = None
        if request.key and handler.accepts_itself:
            with contextlib.suppress(HutchError, OSError):
                earlier = recording.open.get(step.key)
                recorded = await recording.use(lambda log: log.step_with(step.key))
                earlier = earlier or recorded
        if earlier and earlier.status == "succeeded":
            return await handler.function(request, computer, asked)
        with contextlib.suppress(HutchError) if step.kind == "restore" else contextlib.nullcontext():
            await computer.guest()  # A restore is also the way out for a Computer that does not start.
        accepted, on_accept = not handler.accepts_itself, request.on_accept

        def accept() -> Any:
            nonlocal accepted
            accepted = True
            return on_accept() if on_accept else None

        request.on_accept = accept
        await recorder.begin(computer, step)
        try:
            reply = await handler.function(request, computer, asked)
            failure = reply.stderr if isinstance(reply, PatchOutput) and reply.status == "failed" else None
            recorder.end(computer, step.key, "failed" if failure else "succeeded", error=failure)
            return reply
        except BaseException as error:
            is_refusal = isinstance(error, HutchError) and not isinstance(error, OutcomeUnknownError)
            recorder.end(computer, step.key, "failed" if is_refusal else "unknown", error=str(error) or None)
            raise
        finally:
            if earlier and not accepted:
                recording.drop(step.key)
