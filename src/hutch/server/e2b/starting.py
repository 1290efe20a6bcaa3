"""A template's start and ready commands. E2B runs them once and keeps the memory, so here they run at each start."""

import asyncio
import re
import shlex
from typing import Any, Protocol

from hutch.contract.commands import CommandRequest
from hutch.contract.errors import InvalidRequestError
from hutch.contract.processes import ListProcesses, ReadLogs, StartProcess
from hutch.server.e2b.operations import made
from hutch.server.e2b.templates import Template

_READY_SECONDS = 300
_FOR_A_PORT = re.compile(r'\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]|ss -tuln \| grep :(\d{1,5})')
"""The SDKs' `wait_for_port`. E2B adds `ss` to every image."""
_LACKING = re.compile(r"\b(curl|pgrep|ss): (command )?not found")
_IN_BASH = 'exec "$(command -v bash || echo sh)" -c '


class _Sandbox(Protocol):
    async def call(self, operation: str, asked: Any) -> Any: ...
    async def cwd(self, asked: str | None, user: str) -> str: ...


def allowance(template: Template) -> int:
    """The seconds that a start may take, which do not count against a sandbox's timeout."""
    return _READY_SECONDS if template.ready_command else 0


async def start(sandbox: _Sandbox, template: Template) -> None:
    if command := template.start_command:
        cwd = await sandbox.cwd(None, template.user)
        await sandbox.call("processes.start", made(StartProcess, command, cwd, restart="wake", user=template.user))


async def until_ready(sandbox: _Sandbox, template: Template) -> None:
    if not (command := template.ready_command):
        return
    if port := _FOR_A_PORT.fullmatch(command):
        command = f"cat /proc/net/tcp* /proc/net/udp* | grep -qE ':{int(port[1] or port[2]):04X} 0+:0000 '"
    clock, pause = asyncio.get_running_loop().time, 0.02
    ends, cwd = clock() + _READY_SECONDS, await sandbox.cwd(None, template.user)
    asked = made(
        CommandRequest, _IN_BASH + shlex.quote(command), cwd, timeout_ms=_READY_SECONDS * 1000, user=template.user
    )
    while (result := await sandbox.call("exec", asked)).status != "succeeded":
        said = result.output.stderr[-1000:] if result.output else ""
        if lacking := _LACKING.search(said):
            raise InvalidRequestError(f"The template's ready command needs {lacking[1]}. Install it in the template.")
        if clock() > ends:
            raise InvalidRequestError(f"The template's ready command still fails after {_READY_SECONDS} s. {said}")
        await _check_started(sandbox, template)
        await asyncio.sleep(pause := min(pause * 1.5, 1))


async def _check_started(sandbox: _Sandbox, template: Template) -> None:
    for process in (await sandbox.call("processes.list", ListProcesses())).processes:
        if process.command == template.start_command and process.exit_code:
            said = (await sandbox.call("processes.logs", ReadLogs(process.id, limit=1000))).text
            raise InvalidRequestError(f"The template's start command ended with code {process.exit_code}. {said}")
