"""A Computer's steps as one file: a git bundle, or a trajectory. A sleeping Computer stays asleep."""

import asyncio
import contextlib
import os
import subprocess
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path

import msgspec

from hutch.backends.store import Store
from hutch.channel.steps import is_under
from hutch.contract.commands import CommandOutput
from hutch.contract.errors import BackendUnavailableError, InvalidRequestError
from hutch.contract.mounts import plain_path
from hutch.contract.steps import ExportSteps, Step
from hutch.host.computers.computer import Computer
from hutch.host.core.handlers import handles
from hutch.host.core.request import Request
from hutch.host.ledger import Ledger
from hutch.host.steps import git_history, trajectory
from hutch.host.steps.recorder import Recorder
from hutch.host.steps.recording import in_thread, next_piece
from hutch.host.steps.showing import from_thread
from hutch.host.storage.free_space import FreeSpace

_PIECE_BYTES = 1 << 20


@contextlib.asynccontextmanager
async def _git(folder: Path, *arguments: str) -> AsyncIterator["subprocess.Popen[bytes]"]:
    """On a repository in `folder`, with nobody's settings. After the block it is waited for, or on a failure killed."""
    env = {"PATH": os.getenv("PATH", os.defpath), "GIT_DIR": str(folder / "git"), "GIT_CONFIG_NOSYSTEM": "1"}
    with open(folder / "stderr", "w+", errors="replace") as stderr:
        try:
            git = subprocess.Popen(
                ["git", *arguments], bufsize=0, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr
            )
        except FileNotFoundError:
            raise BackendUnavailableError("A bundle is made by git. Install it on the host's machine.") from None
        with git:
            try:
                with contextlib.suppress(BrokenPipeError):  # It has failed, and says why.
                    yield git
                await asyncio.to_thread(git.wait)
            finally:
                git.kill()
        if git.returncode:
            stderr.seek(0)
            raise BackendUnavailableError(f"git could not make the bundle: {stderr.read(500).strip()}")


class StepExports:
    def __init__(self, ledger: Ledger, store: Store, free_space: FreeSpace, recorder: Recorder) -> None:
        self._ledger, self._store, self._free_space, self._recorder = ledger, store, free_space, recorder

    @handles("steps.export")
    async def export(self, request: Request, computer: Computer, asked: ExportSteps) -> AsyncIterator[bytes]:
        top = plain_path(asked.folder or "/workspace")
        async with contextlib.aclosing(
            self._bundle(computer, top) if asked.format == "git" else self._trajectory(computer)
        ) as pieces:
            async for piece in pieces:
                yield piece

    async def _bundle(self, computer: Computer, top: str) -> AsyncGenerator[bytes, None]:
        roots = self._recorder.of(computer).roots
        if not any(is_under(top.encode(), root.encode()) for root in roots):
            raise InvalidRequestError(f"Steps do not cover {top}. Name a folder in one of these: {', '.join(roots)}.")
        with self._store.scratch_folder() as folder:
            async with _git(folder, "init", "--bare", "--quiet", f"--initial-branch={git_history.BRANCH}"):
                pass
            async with self._recorder.reading(computer) as log, _git(folder, "fast-import", "--quiet", "--done") as git:
                assert git.stdin
                parts = git_history.commits(log, top.encode())
                while piece := memoryview(await next_piece(parts, _PIECE_BYTES)):
                    self._free_space.require()
                    while piece:
                        piece = piece[await in_thread(git.stdin.write, piece) :]
            async with _git(folder, "bundle", "create", "--quiet", "-", "HEAD", "--branches", "--tags") as git:
                assert git.stdout
                while data := await asyncio.to_thread(git.stdout.read, _PIECE_BYTES):
                    yield data

    async def _trajectory(self, computer: Computer) -> AsyncGenerator[bytes, None]:
        from importlib.metadata import version  # Slow to import.

        async with self._recorder.reading(computer) as log:
            oldest = await in_thread(log.oldest)
            head = trajectory.head(f"{computer.name}-{computer.created_at}", version("hutch"), oldest)
            yield msgspec.json.encode(head).removesuffix(b"}") + b',"steps":['
            async for step in from_thread(log.steps(-1), 200):
                entry = trajectory.entry(step.number - oldest + 1, step, self._ran(computer, step))
                yield (b"\n" if step.number == oldest else b",\n") + msgspec.json.encode(entry)
            yield b"\n]}\n"

    def _ran(self, computer: Computer, step: Step) -> trajectory.Ran | None:
        if not (step.kind in ("command", "cell") and step.request_id):
            return None
        sql = "SELECT command, output, shown FROM commands WHERE computer = ? AND request = ?"
        if not (row := self._ledger.one(sql, computer.id, uuid.UUID(step.request_id).bytes)):
            return None
        output = msgspec.json.decode(row["output"], type=CommandOutput) if row["output"] else None
        return trajectory.Ran(row["command"], output, msgspec.json.decode(row["shown"] or "{}", type=trajectory.Shown))
