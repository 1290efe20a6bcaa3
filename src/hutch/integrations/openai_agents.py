"""A sandbox client for the OpenAI Agents SDK. Each session is a named Computer, so it can be resumed."""

import contextlib
import io
import shlex
import shutil
import tarfile
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, Unpack, cast
from urllib.parse import urlsplit

from agents.sandbox import ExecResult, ExposedPortEndpoint, Manifest, SnapshotSpec, User, errors, resolve_snapshot
from agents.sandbox.session import BaseSandboxSession, SandboxSession, SandboxSessionState, pty_types
from agents.sandbox.session.sandbox_client import BaseSandboxClient
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.snapshot import SnapshotBase
from agents.sandbox.util import tar_utils

import hutch
from hutch import contract
from hutch.integrations import _users
from hutch.integrations._commands import IDLE_SECONDS, CommandLost, Program, command_or_script

__all__ = ["HutchSandboxClient"]

_User = str | User | None
_SCOPE = "openai-agents"


class _State(SandboxSessionState):
    """It may come back from anywhere, so it holds no plan, and can name no Computer but a session's."""

    type: Literal["hutch"] = "hutch"

    @property
    def computer_name(self) -> str:
        return f"agent-{self.session_id.hex}"


@dataclass
class _Running:
    """A process that the model knows by a number, and how much of its log the model has seen."""

    id: str
    terminal: bool
    offset: int = 0


class _Session(BaseSandboxSession):
    state: _State

    def __init__(self, state: _State, computer: hutch.AsyncComputer, refuses_users: bool, env: dict[str, str]) -> None:
        self.state, self.computer, self._refuses_users, self._env = state, computer, refuses_users, env
        self._running: dict[int, _Running] = {}

    def _name_of(self, user: _User) -> str | None:
        name = user.name if isinstance(user, User) else user
        if self._refuses_users:
            _users.refuse(name)
        return name

    async def _ensure_backend_started(self) -> None:
        await self.computer.wake()

    async def _prepare_backend_workspace(self) -> None:
        await self.computer.files.mkdir(self.state.manifest.root)

    async def running(self) -> bool:
        try:
            return (await self.computer.info()).state != "asleep"
        except contract.ComputerNotFoundError:
            return False

    async def _shutdown_backend(self) -> None:
        with contextlib.suppress(contract.ComputerNotFoundError):
            await self.computer.sleep()

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        await self.computer.ports.expose(port)
        url = urlsplit((await self.computer.ports.preview(port)).preview_url)
        tls = url.scheme == "https"
        return ExposedPortEndpoint(str(url.hostname), url.port or (443 if tls else 80), tls)

    async def exec(
        self, *command: str | Path, timeout: float | None = None, shell: bool | list[str] = True, user: _User = None
    ) -> ExecResult:
        """The base class would change user with `sudo`, which an image may lack."""
        return await self._run(self._prepare_exec_command(*command, shell=shell, user=None), timeout, user)

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        return await self._run([str(part) for part in command], timeout)

    async def _run(
        self, argv: list[str], timeout: float | None = None, user: _User = None, *, stdin: io.IOBase | None = None,
        stdout: Any = None,
    ) -> ExecResult:  # fmt: skip
        async def spool(data: bytes) -> None:
            stdout.write(data)

        where: dict[str, Any] = {"cwd": self.state.manifest.root, "env": self._env, "user": self._name_of(user)}
        with _as_transport_error(argv):
            done = await Program(argv, timeout=timeout, stdin=stdin, **where).run(
                self.computer, spool if stdout else None
            )
        if done.timed_out:
            raise errors.ExecTimeoutError(command=argv, timeout_s=timeout)
        return ExecResult(stdout=done.stdout.data(), stderr=done.stderr.data(), exit_code=done.exit_code)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self, *command: str | Path, timeout: float | None = None, shell: bool | list[str] = True, user: _User = None,
        tty: bool = False, yield_time_s: float | None = None, max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:  # fmt: skip
        argv, name = self._prepare_exec_command(*command, shell=shell, user=None), self._name_of(user)
        whole = f"exec {shlex.join(argv)}"
        text, script = command_or_script(whole)
        with _as_transport_error(argv):
            if script:
                await self.computer.files.as_user(name).write_bytes(
                    script, f"rm {script}; {whole}".encode(), mode=0o600
                )
            process = await self.computer.processes.start(
                text, cwd=self.state.manifest.root, env=self._env, user=name, terminal=tty, request_scope=_SCOPE
            )
            number = pty_types.allocate_pty_process_id(set(self._running))
            self._running[number] = _Running(process.id, tty)
            wait_ms = pty_types.clamp_pty_yield_time_ms(10_000 if yield_time_s is None else int(yield_time_s * 1000))
            return await self._update(number, wait_ms, max_output_tokens)

    async def pty_write_stdin(
        self, *, session_id: int, chars: str, yield_time_s: float | None = None, max_output_tokens: int | None = None
    ) -> pty_types.PtyExecUpdate:
        running = self._resolve_pty_session_entry(pty_processes=self._running, session_id=session_id)
        if chars and not running.terminal:
            raise RuntimeError("stdin is not available for this process")  # The SDK's tool looks for these words.
        asked_ms = int((yield_time_s or 0) * 1000)
        wait_ms = pty_types.resolve_pty_write_yield_time_ms(yield_time_ms=asked_ms, input_empty=not chars)
        with _as_transport_error(["write_stdin"]):
            data = chars.encode()
            for start in range(0, len(data), contract.MAX_FILE_BYTES):
                await self.computer.processes.write(running.id, data[start : start + contract.MAX_FILE_BYTES])
            return await self._update(session_id, wait_ms, max_output_tokens)

    async def _update(self, number: int, wait_ms: int, max_tokens: int | None) -> pty_types.PtyExecUpdate:
        running, pieces = self._running[number], []
        waited = await self.computer.processes.wait(running.id, timeout_ms=wait_ms)
        end = None
        while end is None or running.offset < end:
            log = await self.computer.processes.logs(running.id, offset=running.offset, limit=contract.MAX_OUTPUT_BYTES)
            if log.offset > running.offset:
                pieces.append(f"[{log.offset - running.offset} bytes are no longer kept]\n")
            pieces.append(log.text)
            running.offset, end = log.next_offset, log.total_bytes if end is None else end
            if not log.text:  # The rest is part of a character.
                break
        text, tokens = pty_types.truncate_text_by_tokens("".join(pieces), max_tokens)
        if waited.reason != "exit":
            return pty_types.PtyExecUpdate(number, text.encode(), None, tokens)
        self._running.pop(number, None)
        if waited.process.exit_code is None:
            raise CommandLost("The Computer was lost while the command ran, so its outcome is unknown.")
        return pty_types.PtyExecUpdate(None, text.encode(), waited.process.exit_code, tokens)

    async def pty_terminate_all(self) -> None:
        while self._running:
            with contextlib.suppress(contract.HutchError):
                await self.computer.processes.kill(self._running.popitem()[1].id)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: _User = None) -> io.IOBase:
        files, inside = self.computer.files.as_user(self._name_of(user)), await self._validate_path_access(path)
        try:
            return io.BytesIO(await files.read_all(inside))
        except contract.HutchError as error:
            if error.details.get("errno") in ("ENOENT", "ENOTDIR"):
                raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
            raise errors.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: _User = None) -> None:
        files, inside = (
            self.computer.files.as_user(self._name_of(user)),
            await self._validate_path_access(path, for_write=True),
        )
        try:
            await files.write_bytes(inside, coerce_write_payload(path=path, data=data).stream.read())
        except contract.HutchError as error:
            raise errors.WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        root = self._workspace_root_path()
        skipped = [f"--exclude=./{root.name}/{path}" for path in sorted(self._persist_workspace_skip_relpaths())]
        with tempfile.TemporaryFile() as archive:
            argv = ["tar", "-C", str(root.parent), "-cf", "-", *skipped, f"./{root.name}"]
            result = await self._run(argv, user="root", stdout=archive)
            if not result.ok():
                raise errors.WorkspaceArchiveReadError(
                    path=root, context={"stderr": result.stderr.decode(errors="replace")}
                )
            archive.seek(0)
            return tar_utils.strip_tar_member_prefix(
                cast(io.IOBase, archive), prefix=root.name, relativize_symlinks_under=root
            )

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = self._workspace_root_path()
        with tempfile.TemporaryFile() as archive:
            shutil.copyfileobj(cast(BinaryIO, data), archive)
            archive.seek(0)
            try:
                with tarfile.open(fileobj=archive) as members:
                    tar_utils.validate_tarfile(members)
                prepared = tar_utils.prepare_tar_for_hydration(cast(io.IOBase, archive))
            except (tar_utils.UnsafeTarMemberError, tarfile.TarError) as error:
                raise errors.WorkspaceArchiveWriteError(path=root, cause=error) from error
            with prepared:
                result = await self._run(["tar", "-xf", "-"], user="root", stdin=prepared)
        if not result.ok():
            raise errors.WorkspaceArchiveWriteError(
                path=root, context={"stderr": result.stderr.decode(errors="replace")}
            )


@contextlib.contextmanager
def _as_transport_error(argv: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except (contract.HutchError, CommandLost) as error:
        raise errors.ExecTransportError(command=argv, cause=error, message=str(error)) from error


class HutchSandboxClient(BaseSandboxClient[None]):
    """Give it to `SandboxRunConfig(client=...)`, with no options. Each session's Computer is made from `plan`."""

    backend_id = "hutch"
    supports_default_options = True

    def __init__(
        self, client: hutch.AsyncClient, *, exposed_ports: Sequence[int] = (), fake_users: bool | None = None,
        **plan: Unpack[hutch.PlanKeys],
    ) -> None:  # fmt: skip
        self._client, self._ports, self._plan = client, tuple(exposed_ports), plan
        self._fake_users = _users.faking_is_allowed() if fake_users is None else fake_users

    async def create(
        self, *, snapshot: SnapshotSpec | SnapshotBase | None = None, manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:  # fmt: skip
        if options is not None:
            raise TypeError("HutchSandboxClient takes no options. Give the plan's keys, such as `image`, to it.")
        session_id = uuid.uuid4()
        state = _State(
            session_id=session_id, snapshot=resolve_snapshot(snapshot, str(session_id)), exposed_ports=self._ports,
            manifest=self._validate_manifest_for_create(manifest or Manifest()),
        )  # fmt: skip
        return await self._open(state, exists=False)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """The same Computer, with all its files. If it was deleted, a new one with the session's snapshot."""
        if not isinstance(state, _State):
            raise TypeError(f"HutchSandboxClient cannot resume a session of {state.type!r}.")
        state.assert_path_grants_rebound()
        try:
            await self._client.get(state.computer_name)
        except contract.ComputerNotFoundError:
            state.workspace_root_ready = False
            return await self._open(state, exists=False)
        return await self._open(state, exists=True)

    async def _open(self, state: _State, *, exists: bool) -> SandboxSession:
        manifest = state.manifest
        if mounts := manifest.mount_targets():
            raise errors.MountConfigError(
                message=f"Hutch cannot mount cloud storage at {mounts[0][1]}. Mount it on this machine, and grant that."
            )
        env, plan = await manifest.environment.resolve(), await self._plan_for(manifest)
        computer = await self._client.computer(state.computer_name, **plan)
        try:
            refuses_users = not self._fake_users and (await computer.info()).users == "faked"
            if refuses_users:
                _users.refuse(plan.get("user"))
        except BaseException:
            if not exists:
                await computer.delete()
            raise
        session = _Session(state, computer, refuses_users, env)
        session._set_start_state_preserved(exists)
        return self._wrap_session(session)

    async def _plan_for(self, manifest: Manifest) -> hutch.PlanKeys:
        plan: hutch.PlanKeys = {"idle_seconds": IDLE_SECONDS, **self._plan}
        if manifest.users and not self._fake_users:
            plan.setdefault("real_users", True)
        granted = [grant for grant in manifest.extra_path_grants if grant.host_path]
        mounts = [contract.Mount(grant.path, grant.host_path, read_only=grant.read_only) for grant in granted]
        plan["mounts"] = [*plan.get("mounts", ()), *mounts]
        if (name := plan.get("image", "host")) != "host":
            try:
                image = await self._client.images.get(name)
            except contract.NotFoundError:
                image = await self._client.images.pull(name)
            if not _users.is_root(image.user):
                plan.setdefault("user", image.user)
        return plan

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await cast(_Session, session._inner).computer.delete()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, _State)
