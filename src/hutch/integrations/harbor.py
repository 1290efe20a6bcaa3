"""An environment for Harbor: `harbor run --env hutch.integrations.harbor:HutchEnvironment`."""

import asyncio
import codecs
import contextlib
import os
import posixpath
from pathlib import Path
from typing import Any

from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.docker import COMPOSE_BUILD_PATH, COMPOSE_PREBUILT_PATH
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode

import hutch
from hutch import contract
from hutch.integrations import _users
from hutch.integrations._commands import CommandLost, Program
from hutch.integrations._projects import ProjectOptions, advising_variables, literal

__all__ = ["HutchEnvironment"]

_MAIN = "main"


class _Options(EnvironmentOptions, ProjectOptions):
    pass


class HutchEnvironment(BaseEnvironment):
    """Each trial is a compose project, put together as Harbor's Docker environment does it."""

    options_model = _Options
    options: _Options
    project: Any = None
    """For what Harbor has no word for, such as snapshots: its `services` are Computers."""
    _is_about_to_be_scored = False

    @staticmethod
    def type() -> str:
        return "hutch"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            docker_compose=True, disable_internet=True, dynamic_network_policy=True, network_allowlist=True,
            network_allowlist_hostnames=True, network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True, network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_addresses=True, network_allowlist_ipv6_cidrs=True,
        )  # fmt: skip

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        definition.require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )  # fmt: skip

    @property
    def _compose_files(self) -> list[Path]:
        own = self.environment_dir.resolve() / definition.COMPOSE_FILE_NAME
        return [*[own] * own.exists(), *self.extra_docker_compose_paths]

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    def _sources(self, prebuilt: bool) -> list[Any]:
        cpus = self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT)
        memory = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        limits = ({"cpus": cpus} if cpus else {}) | ({"mem_limit": f"{memory}m"} if memory else {})
        trial = literal({"environment": self._startup_env(), "volumes": [dict(it) for it in self._host_mounts]})
        base = COMPOSE_PREBUILT_PATH if prebuilt else COMPOSE_BUILD_PATH
        return [{"services": {_MAIN: limits}}, base, *self._compose_files, {"services": {_MAIN: trial}}]

    def _variables(self, prebuilt: bool) -> dict[str, str]:
        memory = self._effective_memory_mb
        harbors = ComposeInfraEnvVars(
            main_image_name=f"hb__{self.environment_id}", context_dir=str(self.environment_dir.resolve()),
            prebuilt_image_name=self.task_env_config.docker_image if prebuilt else None,
            cpus=self._effective_cpus, memory=f"{memory}M" if memory else None,
        )  # fmt: skip
        mounts = legacy_log_mount_env_vars(self._host_mounts, host_value="source")
        return {**os.environ, **self._startup_env(), **harbors.to_env_dict(), **mounts}

    def _allow_list(self, policy: NetworkPolicy) -> list[str]:
        if policy.network_mode == NetworkMode.PUBLIC:
            return self.options.allow
        return self.options.narrowed_to(policy.allowed_hosts)

    async def start(self, force_build: bool) -> None:
        prebuilt = definition.should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=self.task_env_config.docker_image, force_build=force_build
        )
        paths = [mount["source"] for mount in self._host_mounts if mount["type"] == "bind"]
        # Trials that run at once would fight over a published port, and Harbor uses none.
        keys = self.options.for_starting(paths, ignore=["ports"])
        keys["allow"] = self._allow_list(self.network_policy)
        async with contextlib.AsyncExitStack() as undo:
            self._client = await undo.enter_async_context(hutch.connect_async())
            starting = self._client.compose.up(
                self._sources(prebuilt), folder=self.environment_dir.resolve(),
                variables=await asyncio.to_thread(self._variables, prebuilt),
                labels={"harbor-session": self.session_id[:256]}, on_progress=self.logger.debug, **keys,
            )  # fmt: skip
            with advising_variables():
                project = await undo.enter_async_context(starting)
            await self._check(project)
            self.project, self._undo = project, undo.pop_all()
        if workdir := self.task_env_config.workdir:
            await self._files().mkdir(workdir)
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def stop(self, delete: bool) -> None:
        if self.project is None:
            return
        project, self.project = self.project, None
        if delete:
            await self._undo.aclose()
            return
        async with self._client:
            await project.keep()
            for service in project.services:
                await project.stop(service)
        self.logger.info(f"Kept the project {project.name}. `hutch compose down -p {project.name}` deletes it.")

    async def stop_service(self, service: str) -> None:
        await self.project.stop(service)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        for service, computer in self.project.services.items():
            if self.project.details[service].has_way_out:
                await computer.network.set(self._allow_list(network_policy))

    def _computer(self, service: str | None = None) -> hutch.AsyncComputer:
        if self.project is None:
            raise RuntimeError("The environment is not running.")
        if (service := service or _MAIN) not in self.project.services:
            raise RuntimeError(f"There is no service {service!r}. Use one of: {', '.join(self.project.services)}.")
        computer: hutch.AsyncComputer = self.project.services[service]
        return computer

    async def exec(
        self, command: str, cwd: str | None = None, env: dict[str, str] | None = None, timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:  # fmt: skip
        if self._is_about_to_be_scored:
            self._is_about_to_be_scored = False
            await self._check(self.project)
        cwd, env, user = cwd or self.task_env_config.workdir, self._merge_env(env), self._resolve_user(user)
        return await self._run(_MAIN, ["bash", "-c", command], timeout_sec, cwd=cwd, env=env, user=user)

    async def _check(self, project: Any) -> None:
        """Raise unless this is the environment that the task named. It is asked at the start, and before the tests."""
        await self.options.check_users(project, _MAIN)
        for service, computer in project.services.items():
            if (await computer.call("losses.count")).guests:
                raise CommandLost(f"The service {service} lost its processes during the trial, so it is not scored.")
        for state in await project.ps():
            # That ends a Docker container. A signal does not: its first process ignores those from inside.
            if state.name == _MAIN and state.exit_code is not None and state.exit_code < 128:
                log = (await project.logs(_MAIN))[-2000:]
                raise RuntimeError(f"The service {_MAIN} exited with {state.exit_code}, so it is not scored. {log}")

    async def service_exec(
        self, command: str, *, service: str | None = None, cwd: str | None = None, env: dict[str, str] | None = None,
        timeout_sec: int | None = None, user: str | int | None = None,
    ) -> ExecResult:  # fmt: skip
        if service is None or service == _MAIN:
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._run(service, ["sh", "-c", command], timeout_sec, cwd=cwd, env=env, user=user)

    async def _run(self, service: str, argv: list[str], timeout: int | None, **options: Any) -> ExecResult:
        computer, callback = self._computer(service), self._output_callback()
        if self.options.refuses_users(self.project, service):
            _users.refuse(options["user"])
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        on_output = (lambda data: callback(decoder.decode(data), "stdout")) if callback else None
        done = await Program(argv, merge=True, timeout=timeout, **options).run(computer, on_output)
        if done.timed_out:
            raise RuntimeError(f"Command timed out after {timeout} seconds")
        return ExecResult(stdout=done.stdout.text() or None, stderr=None, return_code=done.exit_code)

    def _files(self, service: str | None = None) -> Any:
        """As `docker cp` has them: with root's permissions."""
        return self._computer(service).files.as_user("root")

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        into = target_path.endswith("/")
        with contextlib.suppress(contract.ComputerFileNotFoundError):
            into = into or (await self._files().stat(_from_root(target_path), follow_symlinks=True)).type == "directory"
        target = posixpath.join(target_path, Path(source_path).name) if into else target_path
        await self._files().upload(source_path, _from_root(target))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        # Harbor would hide the message of an error that was raised here.
        self._is_about_to_be_scored |= target_dir == "/tests"
        await self._files().upload(source_dir, _from_root(target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        target = Path(target_path, posixpath.basename(source_path)) if os.path.isdir(target_path) else target_path
        await self.service_download_dir(source_path, target, service=service)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        Path(target_dir).parent.mkdir(parents=True, exist_ok=True)
        await self._files(service).download(_from_root(source_dir), target_dir)


def _from_root(path: str) -> str:
    return posixpath.join("/", path)
