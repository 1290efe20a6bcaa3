"""The `hutch` sandbox provider for Inspect AI. Each sample gets a Computer, or a compose project, of its own."""

import contextlib
import errno
import json
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

import hutch
from hutch import contract
from hutch.integrations import _inspect_compose, _users
from hutch.integrations._commands import IDLE_SECONDS, CommandLost, Program
from hutch.integrations._projects import ProjectOptions, advising_variables

__all__ = ["HutchPlan", "HutchSandboxEnvironment"]

_Config = SandboxEnvironmentConfigType | None

_LABEL = "inspect-task"
_CLEAN_UP = "`inspect sandbox cleanup hutch`"
_DOCKER_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile")
"""Unless a provider asks for these, Inspect drops them, and runs the task without the environment that they name."""
_UNAVAILABLE = ("backend_unavailable", "host_unavailable", "outcome_unknown", "computer_not_found", "ledger_damaged")


class HutchPlan(BaseModel, frozen=True, extra="allow"):
    """The keys of a plan, as `client.computer` takes them."""

    def __hash__(self) -> int:  # Inspect groups samples by their config, and a plan holds lists.
        return hash(json.dumps(self.model_dump(), sort_keys=True))


def _plan(config: _Config) -> dict[str, Any]:
    """From a HutchPlan, a JSON file that holds a plan, or an image's name."""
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
    except CommandLost as error:
        raise SandboxUnavailableError(str(error)) from error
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
    """The Computers and projects that this process has made and not yet deleted."""

    def __init__(self, client: hutch.AsyncClient, computer: hutch.AsyncComputer) -> None:
        super().__init__()
        self.computer = computer
        """For what Inspect has no word for, such as snapshots and previews."""
        self._client = client
        self._project: Any = None
        self._working_folder = ""
        self._default_user: str | None = None
        self._known_users: set[str] = set()

    @classmethod
    def config_files(cls) -> list[str]:
        return ["hutch.json", *_DOCKER_FILES]

    @classmethod
    async def task_init(cls, task_name: str, config: _Config) -> None:
        """Refuse before any sample runs. Inspect calls this for the config of each sample too."""
        if not _inspect_compose.is_for_docker(config):
            _plan(config)
            return
        source, paths = _inspect_compose.source(config)
        if not _inspect_compose.uses_metadata(source):
            async with hutch.connect_async() as client:
                with advising_variables():
                    loaded = await client.compose.load(source, **ProjectOptions().for_loading(paths))
            _inspect_compose.default_service(loaded.services)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return HutchPlan(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: _Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if _inspect_compose.is_for_docker(config):
            return await cls._start_project(task_name, config, metadata)
        plan = _plan(config)
        plan["labels"] = {**plan.get("labels", {}), _LABEL: task_name[:256]}
        if "idleSeconds" not in plan:
            plan.setdefault("idle_seconds", IDLE_SECONDS)
        async with contextlib.AsyncExitStack() as undo:
            client = await undo.enter_async_context(hutch.connect_async())
            with anyio.CancelScope(shield=True):
                computer = await client.computer(**plan)
                cls._undeleted[computer.name] = config
            await computer.wake()
            undo.pop_all()
        return {"default": cls(client, computer)}

    @classmethod
    async def _start_project(
        cls, task_name: str, config: _Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        options, (source, paths) = ProjectOptions(), _inspect_compose.source(config)
        async with contextlib.AsyncExitStack() as undo:
            client = await undo.enter_async_context(hutch.connect_async())
            with advising_variables():
                project = await client.compose.up(
                    source, variables=_inspect_compose.variables(metadata), labels={_LABEL: task_name[:256]},
                    **options.for_starting(paths),
                )  # fmt: skip
            cls._undeleted[project.name] = config
            undo.push_async_callback(project.down)
            default = _inspect_compose.default_service(project.details)
            running = [service.name for service in await project.ps() if service.state != "exited"]
            if default not in running:
                raise SandboxUnavailableError(
                    f"The service {default} has exited. {(await project.logs(default))[-2000:]}"
                )
            try:
                await options.check_users(project, default)
            except _users.FakedUsersError as error:
                raise SandboxUserUnsupportedError(str(error)) from None
            undo.pop_all()
        environments: dict[str, SandboxEnvironment] = {}
        for name in sorted(running, key=lambda name: name != default):
            environments[name] = environment = cls(client, project.services[name])
            environment._project = project
        return environments

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: _Config, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in list(environments.values())[:1]:  # They share their client and their project.
                own = environment.as_type(cls)
                async with own._client:
                    await (own._project.down() if own._project else own.computer.delete())
                cls._undeleted.pop((own._project or own.computer).name, None)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: _Config, cleanup: bool) -> None:
        for name in [name for name, made_from in cls._undeleted.items() if made_from == config]:
            del cls._undeleted[name]
            if cleanup:
                await cls.cli_cleanup(name)
                continue
            async with hutch.connect_async() as client:
                with contextlib.suppress(contract.ComputerNotFoundError, contract.NotFoundError):
                    if _inspect_compose.is_for_docker(config):
                        await (project := await client.compose.get(name)).keep()
                        kept = [computer.name for computer in project.services.values()]
                    else:
                        await (await client.get(name)).keep()
                        kept = [name]
                    for each in kept:
                        print(f"Kept {each}. Enter it with `hutch shell {each}`; {_CLEAN_UP} deletes it.")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        """`id` names a Computer or a project. A service's Computer takes its whole project with it."""
        async with hutch.connect_async() as client:
            for info in await client.computers(label=_LABEL):
                project = info.plan.service.project if info.plan.service else None
                if id in (None, info.name, project):
                    with contextlib.suppress(contract.ComputerNotFoundError, contract.NotFoundError):
                        if project:
                            await client.compose.down(project, volumes=True)
                        else:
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
        cwd = await self._absolute(cwd) if cwd else None
        done = await self._run(cmd, user, limit, stdin=input, cwd=cwd, env=env, timeout=timeout)
        stdout, stderr = done.stdout.text(), done.stderr.text()
        if done.timed_out:
            raise SandboxTimeoutError(f"{cmd[0]} did not end in time.", stdout + stderr, reason="command")
        if done.exit_code == 126 and re.search(rf"exec(ute)?\b.*{re.escape(cmd[0])}:.* Permission denied", stderr):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(done.exit_code == 0, done.exit_code, stdout, stderr)

    async def _absolute(self, path: str) -> str:
        """To Inspect a relative path starts where commands do, which an image may set. To Hutch, in /workspace."""
        if not path.startswith("/") and not self._working_folder:
            done = await self._run(["/bin/sh", "-c", "pwd"], None, 8192)
            if done.exit_code:
                raise SandboxUnavailableError(
                    f"The Computer did not say where its commands start. {done.stderr.text()}"
                )
            self._working_folder = done.stdout.text().removesuffix("\n")
        return posixpath.join(self._working_folder, path)

    async def _run(self, cmd: list[str], user: str | None, limit: int, **options: Any) -> Program:
        with _in_inspects_terms(options.get("cwd")):
            if not _users.is_root(user) and user not in self._known_users:
                await self._check_user(str(user))
            return await Program(cmd, limit=limit, user=user or None, **options).run(self.computer)

    async def _check_user(self, user: str) -> None:
        try:
            if not _users.faking_is_allowed() and (await self.computer.info()).users == "faked":
                _users.refuse(user)
            done = await Program(["/bin/sh", "-c", ":"], user=user, timeout=60).run(self.computer)
        except (_users.FakedUsersError, contract.InvalidRequestError) as error:
            raise SandboxUserUnsupportedError(str(error)) from None
        if done.exit_code:
            raise SandboxUserUnsupportedError(f"Cannot run as {user}. {done.stderr.text().strip()}")
        self._known_users.add(user)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        data = contents.encode() if isinstance(contents, str) else contents
        if await self._is_root(user):
            with _in_inspects_terms(file):
                await self._check_writable(path := await self._absolute(file))
                await self.computer.files.as_user("root").write_bytes(path, data)
        else:
            script = 'PATH=/usr/bin:/bin; mkdir -p -- "$(dirname -- "$0")" && cat > "$0"'
            await self._on_file(["/bin/sh", "-c", script, file], user, 1024, stdin=data)

    async def _is_root(self, user: str | None) -> bool:
        if not user and self._default_user is None:
            with _in_inspects_terms():
                self._default_user = (await self.computer.info()).plan.user or "root"
        return _users.is_root(user or self._default_user)

    async def _check_writable(self, file: str) -> None:
        """Hutch replaces a file whatever its mode, as an editor does. Inspect expects what `>` does."""
        with contextlib.suppress(contract.ComputerFileNotFoundError):
            info = await self.computer.files.as_user("root").stat(file, follow_symlinks=True)
            probe = ["/bin/sh", "-c", 'test -w "$0"', file]
            if not info.mode & 0o200 and not (await self.exec(probe, user="root")).success:
                raise PermissionError(errno.EACCES, "Permission denied", file)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        if await self._is_root(user):
            with _in_inspects_terms(file):
                data = await self._read(await self._absolute(file), limit + 1)
        else:
            data = await self._on_file(
                ["/bin/sh", "-c", f'PATH=/usr/bin:/bin; head -c {limit + 1} -- "$0"', file], user, limit + 1
            )
        if len(data) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data

    async def _read(self, file: str, enough: int) -> bytes:
        data = bytearray()
        async with contextlib.aclosing(self.computer.files.as_user("root").stream(file)) as pieces:
            async for piece in pieces:
                data += piece
                if len(data) >= enough:
                    break
        return bytes(data)

    async def _on_file(self, cmd: list[str], user: str | None, limit: int, **options: Any) -> bytes:
        """Run a command whose last word is a file. Hutch's own write would need leave to write its folder too."""
        done = await self._run(cmd, user, limit, env={"LC_ALL": "C"}, **options)
        if done.exit_code:
            known, cause = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.EROFS), done.stderr.text().strip()
            number = next((it for it in known if cause.endswith(os.strerror(it))), errno.EIO)
            raise OSError(errno.EACCES if number == errno.EROFS else number, cause, cmd[-1])
        return done.stdout.data()
