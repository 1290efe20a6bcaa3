"""The `hutch` sandbox provider for Inspect AI. Each sample gets a Computer of its own."""

import contextlib
import errno
import json
import os
import posixpath
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal, overload

import anyio
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel

import hutch
from hutch import contract
from hutch.integrations._commands import Tail, command_or_script

__all__ = ["HutchPlan", "HutchSandboxEnvironment"]

_Config = SandboxEnvironmentConfigType | None

_LABEL = "inspect-task"
_IDLE_SECONDS = 24 * 60 * 60
"""A sleep would empty /tmp, which a sample that waits long for its model does not expect."""
_DOCKER_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile")
"""Unless a provider asks for these, Inspect drops them, and runs the task without the environment that they name."""
_ROOT = (None, "root", "0")
_UNAVAILABLE = ("backend_unavailable", "host_unavailable", "outcome_unknown", "computer_not_found", "ledger_damaged")
_AS_USER = '/usr/bin/setpriv --reuid={0} --regid="$(/usr/bin/id -g -- {0})" --init-groups --'


class HutchPlan(BaseModel, frozen=True, extra="allow"):
    """The keys of a plan, as `client.computer` takes them."""

    def __hash__(self) -> int:  # Inspect groups samples by their config, and a plan holds lists.
        return hash(json.dumps(self.model_dump(), sort_keys=True))


def _plan(config: _Config) -> dict[str, Any]:
    """From a HutchPlan, a JSON file that holds a plan, or an image's name."""
    if isinstance(config, ComposeConfig) or is_dockerfile(config) or str(config).endswith((".yaml", ".yml")):
        raise ValueError(
            f"The environment of this task is {config if isinstance(config, str) else 'a ComposeConfig'}, and Hutch "
            "does not run compose files or Dockerfiles. A score from any other would be wrong. Use Docker, or import "
            "an image of that environment and name it in its place, with `--sandbox hutch:IMAGE` or in a hutch.json."
        )
    if isinstance(config, BaseModel):
        return config.model_dump()
    if config and config.endswith(".json"):
        try:
            return HutchPlan.model_validate_json(Path(config).read_text("utf-8-sig")).model_dump()
        except ValueError as error:
            raise ValueError(f"{config} must hold a plan, as a JSON object: {error}") from None
    return {"image": config} if config else {}


@contextlib.contextmanager
def _in_inspects_terms(path: str | None = None) -> Iterator[None]:
    try:
        yield
    except contract.HutchError as error:
        if error.code in _UNAVAILABLE:
            raise SandboxUnavailableError(error.message) from error
        if number := getattr(errno, error.details.get("errno", ""), None):
            number = {errno.EROFS: errno.EACCES, errno.ENOTDIR: errno.ENOENT}.get(number, number)
            raise OSError(number, "Is a directory" if number == errno.EISDIR else error.message, path) from error
        raise


@sandboxenv(name="hutch")
class HutchSandboxEnvironment(SandboxEnvironment):
    _undeleted: ClassVar[dict[str, _Config]] = {}
    """The Computers that this process has made and not yet deleted."""

    def __init__(self, client: hutch.AsyncClient, computer: hutch.AsyncComputer) -> None:
        super().__init__()
        self.computer = computer
        """For what Inspect has no word for, such as snapshots and previews."""
        self._client = client
        self._working_folder = ""

    @classmethod
    def config_files(cls) -> list[str]:
        return ["hutch.json", *_DOCKER_FILES]

    @classmethod
    async def task_init(cls, task_name: str, config: _Config) -> None:
        """Refuse before any sample runs. Inspect calls this for the config of each sample too."""
        _plan(config)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return HutchPlan(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: _Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        plan = _plan(config)
        plan["labels"] = {**plan.get("labels", {}), _LABEL: task_name[:256]}
        if "idleSeconds" not in plan:
            plan.setdefault("idle_seconds", _IDLE_SECONDS)
        async with contextlib.AsyncExitStack() as undo:
            client = await undo.enter_async_context(hutch.connect_async())
            with anyio.CancelScope(shield=True):
                computer = await client.computer(**plan)
                cls._undeleted[computer.name] = config
            await computer.wake()
            undo.pop_all()
        return {"default": cls(client, computer)}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: _Config, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                own = environment.as_type(cls)
                async with own._client:
                    await own.computer.delete()
                cls._undeleted.pop(own.computer.name, None)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: _Config, cleanup: bool) -> None:
        for name in [name for name, made_from in cls._undeleted.items() if made_from == config]:
            del cls._undeleted[name]
            if cleanup:
                await cls.cli_cleanup(name)
            else:
                async with hutch.connect_async() as client:
                    with contextlib.suppress(contract.ComputerNotFoundError):
                        await (await client.get(name)).keep()
                print(f"Kept {name}. Enter it with `hutch shell {name}`; `inspect sandbox cleanup hutch` deletes it.")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with hutch.connect_async() as client:
            for info in await client.computers(label=_LABEL):
                if id in (None, info.name):
                    await (await client.get(info.name)).delete()

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        name = self.computer.name
        return SandboxConnection(type="hutch", command=f"hutch shell {name}", container=name)

    async def exec(
        self, cmd: list[str], input: str | bytes | None = None, cwd: str | None = None,
        env: dict[str, str] | None = None, user: str | None = None, timeout: int | None = None,
        timeout_retry: bool = True, concurrency: bool = True,
    ) -> ExecResult[str]:  # fmt: skip
        """Nothing is run twice, whatever `timeout_retry` says. Past Inspect's limit, a stream keeps its end."""
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        timeout_ms = max(1, int(timeout * 1000)) if timeout else None
        cwd = await self._absolute(cwd) if cwd else None
        output, streams = await self._run(cmd, user, limit, stdin=input, cwd=cwd, env=env, timeout_ms=timeout_ms)
        stdout, stderr = [stream.text() for stream in streams]
        if output.status == "cancelled" and output.exit_code == 124:
            raise SandboxTimeoutError(f"{cmd[0]} did not end in time.", stdout + stderr, reason="command")
        if output.exit_code == 126 and re.search(rf"exec(ute)?\b.*{re.escape(cmd[0])}:.* Permission denied", stderr):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(output.exit_code == 0, output.exit_code, stdout, stderr)

    async def _absolute(self, path: str) -> str:
        """To Inspect a relative path starts where commands do, which an image may set. To Hutch, in /workspace."""
        if not path.startswith("/") and not self._working_folder:
            output, (stdout, _) = await self._run(["/bin/sh", "-c", "pwd"], None, 8192)
            if output.exit_code:
                raise SandboxUnavailableError(f"The Computer did not say where its commands start. {output.stderr}")
            self._working_folder = stdout.text().removesuffix("\n")
        return posixpath.join(self._working_folder, path)

    async def _run(
        self, cmd: list[str], user: str | None, limit: int, **options: Any
    ) -> tuple[contract.CommandOutput, list[Tail]]:
        command = f"exec {shlex.join(cmd)}"
        if user not in _ROOT:
            switch = _AS_USER.format(shlex.quote(str(user)))
            options["env"] = {"HOME": await self._home(str(user), switch), **(options.get("env") or {})}
            command = f"exec {switch} {shlex.join(cmd)}"
        text, script = command_or_script(command)
        streams, request_id, result = {"stdout": Tail(limit), "stderr": Tail(limit)}, contract.mint_request_id(), None
        with _in_inspects_terms(options.get("cwd")):
            try:
                if script:
                    await self.computer.files.write_bytes(script, command.encode(), mode=0o600)
                events = self.computer.commands.stream(
                    text, shell="sh", whole_budget=True, request_id=request_id, **options
                )
                async with contextlib.aclosing(events):
                    async for event in events:
                        if event.chunk:
                            streams[event.chunk.stream].add(event.chunk.data)
                        result = event.result
            finally:
                with anyio.move_on_after(15, shield=True), contextlib.suppress(contract.HutchError):
                    if result is None:  # The sample reached a limit, or was cancelled.
                        await self.computer.commands.cancel(request_id)
                    if script:
                        await self.computer.files.remove(script)
        if not (result and result.output):
            raise SandboxUnavailableError(f"The Computer was lost while {cmd[0]} ran, so its outcome is unknown.")
        if result.output.status == "cancelled" and result.output.exit_code != 124:
            raise SandboxUnavailableError(f"{cmd[0]} was ended from outside: by a sleep, or because the host stopped.")
        return result.output, list(streams.values())

    async def _home(self, user: str, switch: str) -> str:
        """A user's home folder, if commands can run as that user."""
        if (await self.computer.info()).users == "faked":  # They are denied nothing, so a score could be wrong.
            raise SandboxUserUnsupportedError(
                f"Cannot run as {user}: this Computer's users are faked. Use an imported image, with subordinate ids "
                "or on a VM."
            )
        with _in_inspects_terms():
            probe = f"{switch} /bin/true && /usr/bin/getent passwd -- {shlex.quote(user)}"
            output = (await self.computer.exec(probe, timeout_ms=60_000)).output
        if output is None or output.status == "cancelled":
            raise SandboxUnavailableError(f"The Computer did not say whether it has the user {user}.")
        if output.exit_code:
            raise SandboxUserUnsupportedError(
                f"Cannot run as {user}: that needs an imported image with this user and setpriv, and subordinate ids. "
                f"{output.stderr.strip()}"
            )
        return output.stdout.rsplit(":", 2)[-2]

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        data = contents.encode() if isinstance(contents, str) else contents
        if user in _ROOT:
            with _in_inspects_terms(file):
                await self._check_writable(path := await self._absolute(file))
                await self.computer.files.write_bytes(path, data)
        else:
            script = 'PATH=/usr/bin:/bin; mkdir -p -- "$(dirname -- "$0")" && cat > "$0"'
            await self._on_file(["/bin/sh", "-c", script, file], user, 1024, stdin=data)

    async def _check_writable(self, file: str) -> None:
        """Hutch replaces a file whatever its mode, as an editor does. Inspect expects what `>` does."""
        with contextlib.suppress(contract.ComputerFileNotFoundError):
            info = await self.computer.files.stat(file, follow_symlinks=True)
            if not info.mode & 0o200 and not (await self.exec(["/bin/sh", "-c", 'test -w "$0"', file])).success:
                raise PermissionError(errno.EACCES, "Permission denied", file)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        if user in _ROOT:
            with _in_inspects_terms(file):
                data = await self._read(await self._absolute(file), limit + 1)
        else:
            data = await self._on_file(["/usr/bin/head", "-c", str(limit + 1), "--", file], user, limit + 1)
        if len(data) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    async def _read(self, file: str, enough: int) -> bytes:
        data = bytearray()
        async with contextlib.aclosing(self.computer.files.stream(file)) as pieces:
            async for piece in pieces:
                data += piece
                if len(data) >= enough:
                    break
        return bytes(data)

    async def _on_file(self, cmd: list[str], user: str | None, limit: int, **options: Any) -> bytes:
        """Run a command whose last word is a file. Hutch's own file operations have root's permissions."""
        output, (stdout, _) = await self._run(cmd, user, limit, env={"LC_ALL": "C"}, **options)
        if output.exit_code:
            known = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.EROFS)
            number = next((it for it in known if output.stderr.rstrip().endswith(os.strerror(it))), errno.EIO)
            raise OSError(errno.EACCES if number == errno.EROFS else number, output.stderr.strip(), cmd[-1])
        return stdout.data()
