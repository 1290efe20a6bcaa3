"""`computer.processes`."""

import base64
import contextlib
import os
from collections.abc import AsyncGenerator, Mapping

from hutch.client.commands import carriage_of
from hutch.client.face import Blocking, Face, blocking, blocking_iterator, resolve, user_text
from hutch.contract import processes
from hutch.contract.ids import mint_request_id
from hutch.contract.limits import DEFAULT_TIMEOUT_MS
from hutch.contract.processes import (
    FollowLogs,
    InputWritten,
    ListProcesses,
    Process,
    ProcessKilled,
    ProcessList,
    ProcessLogs,
    ProcessReference,
    ProcessWaited,
    ReadLogs,
    Restart,
    StartProcess,
    WaitForProcess,
    WriteInput,
)
from hutch.contract.shape import RequestId, convert


class AsyncProcesses(Face):
    _operations = processes.OPERATIONS

    async def start(
        self, command: str, *, cwd: str | os.PathLike[str] | None = None, port: int | None = None,
        backend: str | None = None, request_id: str | None = None, request_scope: str = "default",
        env: Mapping[str, str] | None = None, stdin: bytes | str | None = None, restart: Restart | None = None,
        open_stdin: bool = False, terminal: bool = False, user: str | int | None = None,
    ) -> Process:  # fmt: skip
        """Start a command that runs for as long as it likes. The same `request_id` and scope name the same process.

        With `restart="wake"` it is started again at each wake, in forks too; with `"always"`, also whenever it fails.
        With `open_stdin` or `terminal` it takes input from `write`.
        """
        folder = None if cwd is None else resolve(cwd)
        asked = StartProcess(
            command,
            folder,
            port,
            backend,
            request_id or mint_request_id(),
            request_scope,
            restart,
            open_stdin,
            terminal,
            user=user_text(user),
        )
        return await self._call("processes.start", asked, Process, carriage=carriage_of(env, stdin))

    async def list(self, *, request_scope: str = "default") -> ProcessList:
        return await self._call("processes.list", ListProcesses(request_scope), ProcessList)

    async def get(self, id: str) -> Process:
        """A process's state now. None of its output is consumed."""
        return await self._call("processes.get", ProcessReference(id), Process)

    async def kill(self, id: str) -> ProcessKilled:
        """End a process and all of its descendants: TERM, then KILL after three seconds."""
        return await self._call("processes.kill", ProcessReference(id), ProcessKilled)

    async def write(
        self, id: str, data: bytes | str = "", *, end: bool = False, request_id: str | None = None
    ) -> InputWritten:
        """Give up to 128 KiB to a process that has open input. With the same `request_id`, a UUIDv7, it gets them once.

        No newline is added. `end` then closes its stdin, or on a terminal types Ctrl+D.
        """
        if isinstance(data, str):
            asked = WriteInput(id, data, end)
        else:
            asked = WriteInput(id, base64.b64encode(data).decode(), end, "base64")
        key = convert(request_id, RequestId).lower() if request_id else None
        return await self._call("processes.write", asked, InputWritten, key=key)

    async def logs(self, id: str, *, offset: int | None = None, limit: int = 16_384) -> ProcessLogs:
        """Up to `limit` bytes of its output from `offset`, or its last ones."""
        return await self._call("processes.logs", ReadLogs(id, offset, limit), ProcessLogs)

    async def follow(self, id: str, *, offset: int = 0) -> AsyncGenerator[ProcessLogs, None]:
        """Yield its output as it is printed, until there can be no more."""
        operation = self._operation("processes.follow")
        logs = self._transport.stream(
            operation, self._name, FollowLogs(id, offset), resume=lambda: FollowLogs(id, offset)
        )
        async with contextlib.aclosing(logs):
            async for window in logs:
                offset = window.next_offset
                yield window

    async def wait(
        self, id: str, *, port: int | None = None, log: str | None = None, timeout_ms: int = DEFAULT_TIMEOUT_MS,
        offset: int = 0,
    ) -> ProcessWaited:  # fmt: skip
        """Wait until it exits, something listens on `port`, its output from `offset` holds `log`, or the time is up."""
        return await self._call("processes.wait", WaitForProcess(id, port, log, timeout_ms, offset), ProcessWaited)


class Processes(Blocking[AsyncProcesses]):
    start = blocking(AsyncProcesses.start)
    list = blocking(AsyncProcesses.list)
    get = blocking(AsyncProcesses.get)
    kill = blocking(AsyncProcesses.kill)
    write = blocking(AsyncProcesses.write)
    logs = blocking(AsyncProcesses.logs)
    follow = blocking_iterator(AsyncProcesses.follow)
    wait = blocking(AsyncProcesses.wait)
