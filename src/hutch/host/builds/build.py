"""One build: its stages in order, and for each instruction the cache or the work."""

import contextlib
import textwrap
from dataclasses import dataclass
from typing import Any, NamedTuple

from e2b_dockerfile_utils import DockerfileInstruction as Instruction

from hutch.backends.images import oci
from hutch.backends.images.settings import Settings
from hutch.backends.isolation import tool_sandbox
from hutch.backends.store import Store
from hutch.contract.builds import BuildEvent, BuildImage
from hutch.contract.errors import BackendUnavailableError, BuildFailedError, HutchError, NotFoundError
from hutch.contract.images import PullImage, short_name
from hutch.host.builds import context, dockerfile, running
from hutch.host.builds.cache import StepCache
from hutch.host.builds.dockerfile import Stage
from hutch.host.builds.instructions import Interpreter
from hutch.host.builds.layers import Held, Layers
from hutch.host.builds.progress import Progress
from hutch.host.builds.running import StepRunner
from hutch.host.builds.steps import Copy, Run, fingerprint, is_root
from hutch.host.core.request import OWNER, Request
from hutch.host.storage.images import Images
from hutch.host.storage.sources import Sources

_TAIL_CHARACTERS = 8000
_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
"""Build arguments that RUN gets with no ARG."""
_FAKED = (
    "Line {} involves other users than root, and this host can only fake them. Owners are kept, but no user is shut "
    "out of anything, and setfacl fails. For real ones, give the host subordinate ids: `hutch doctor` says how."
)


@dataclass(frozen=True)
class Parts:
    """Of the host, as a build needs them."""

    store: Store
    sources: Sources
    images: Images
    cache: StepCache
    layers: Layers
    runner: StepRunner


class _Built(NamedTuple):
    digest: str
    """Of an image with the right files."""
    settings: Settings
    variables: dict[str, str]


def _title(instruction: Instruction) -> str:
    return " ".join(instruction.original.split())


class Build:
    def __init__(self, parts: Parts, asked: BuildImage, progress: Progress, held: Held, hook_context: Any) -> None:
        self._parts, self._asked, self._progress, self._held = parts, asked, progress, held
        self._file = dockerfile.read(asked.dockerfile, asked.build_args, asked.target, oci.architecture())
        proxies = {name: value for name, value in asked.build_args.items() if name.lower() in _PROXIES}
        self._given = running.Given(
            asked.allow, asked.limits, asked.secrets, proxies, hook_context, self._print, asked.sudo
        )
        self._listing = context.Listing(asked.files)
        self._stages: dict[Stage, _Built] = {}
        self._keys: list[str] = []
        self._tail = ""
        self._has_warned = False

    async def run(self) -> str:
        """The image's digest."""
        for stage in self._file.stages:
            built = self._stages[stage] = await self._build_stage(stage)
        built.settings.labels |= self._asked.labels
        digest = await self._parts.layers.with_settings(self._held, built.digest, built.settings)
        await self._parts.cache.settle(self._keys)
        return digest

    def _announce(self, instruction: Instruction, cached: bool = False) -> None:
        self._tail = ""
        self._progress.tell(BuildEvent("step", _title(instruction), instruction.start_line, cached))

    def _print(self, text: str) -> None:
        self._tail = (self._tail + text)[-_TAIL_CHARACTERS:]
        self._progress.tell(BuildEvent("output", text))

    async def _build_stage(self, stage: Stage) -> _Built:
        self._announce(stage.start)
        digest, settings, variables = await self._find(stage.base, stage.start)
        if settings.on_build:
            raise dockerfile.refusal(stage.start.start_line, "its image has ONBUILD triggers, which are not supported")
        interpreter = Interpreter(self._file, self._asked.build_args, settings, variables)
        steps = []
        for instruction in stage.instructions:  # All are read first, so that a slip is not found after a long step.
            with dockerfile.at(instruction):
                steps.append(step := interpreter.apply(instruction))
            leaves_root = instruction.name == "USER" and not is_root(interpreter.settings.user)
            if leaves_root or (step and step.involves_users()):
                await self._check_users(instruction)
        for instruction, step in zip(stage.instructions, steps, strict=True):
            with dockerfile.at(instruction):
                if step:
                    digest = await self._do(stage, instruction, step, digest)
                else:
                    self._announce(instruction)
        return _Built(digest, interpreter.settings, interpreter.variables)

    async def _check_users(self, instruction: Instruction) -> None:
        if not self._has_warned and await self._parts.layers.fakes_users():
            line, self._has_warned = instruction.start_line, True
            if self._asked.real_users:
                raise BackendUnavailableError(_FAKED.format(line), line=line)
            self._progress.tell(BuildEvent("warning", _FAKED.format(line), line))

    async def _find(self, source: Stage | str, instruction: Instruction) -> _Built:
        if isinstance(source, Stage):
            return self._stages[source]
        try:
            digest = await self._parts.layers.empty(self._held) if source == "scratch" else await self._image(source)
        except HutchError as error:
            line = instruction.start_line
            raise type(error)(f"Line {line} of the Dockerfile: {error.message}", **error.details, line=line) from None
        return _Built(digest, oci.settings_of(self._parts.store.image_folder(digest)), {})

    async def _image(self, reference: str) -> str:
        sources, reference = self._parts.sources, self._asked.bases.get(reference, reference)
        async with self._parts.cache.keys[short_name(reference)]:  # So that it is pulled once.
            try:
                digest = sources.find_image(reference)
            except NotFoundError:
                self._print(f"Pulling {reference}\n")
                async with contextlib.aclosing(self._parts.images.pull(Request(OWNER), PullImage(reference))) as pull:
                    async for _ in pull:
                        pass
                digest = sources.find_image(reference)
        self._held.enter_context(sources.holding(digest))
        return digest

    async def _do(self, stage: Stage, instruction: Instruction, step: Run | Copy, parent: str) -> str:
        """The digest of the image after this step."""
        cache, origin, files = self._parts.cache, None, []
        if source := stage.sources.get(instruction.start_line):
            origin = (await self._find(source, instruction)).digest
        elif isinstance(step, Copy):
            files = self._listing.select(step.sources)
        self._keys.append(key := fingerprint(parent, step, origin, context.identity(files)))
        async with cache.keys[key]:
            if not self._asked.no_cache and (digest := cache.find(key)):
                self._held.enter_context(self._parts.sources.holding(digest))
                self._announce(instruction, cached=True)
                return digest
            self._announce(instruction)
            title, layers = _title(instruction), self._parts.layers
            try:
                if isinstance(step, Run):
                    digest = await self._parts.runner.run(self._held, parent, step, title, self._given)
                elif origin:
                    name = dockerfile.flags(instruction, "from")[-1]
                    digest = await layers.copy(self._held, parent, step, await layers.files_of(origin), name, title)
                else:
                    async with self._progress.fetched(files) as folder:
                        name = "the context, or .dockerignore leaves it out"
                        digest = await layers.copy(self._held, parent, step, [folder], name, title)
            except (running.Failed, tool_sandbox.Failed) as error:
                raise self._failure(instruction, error) from None
            cache.add(key, digest)
            return digest

    def _failure(self, instruction: Instruction, error: Exception) -> BuildFailedError:
        line, title = instruction.start_line, textwrap.shorten(_title(instruction), 300)
        message = f"Line {line} of the Dockerfile failed: {error}.\n    {title}\n{self._tail}".rstrip()
        code = error.exit_code if isinstance(error, running.Failed) else None
        return BuildFailedError(message, line=line, exitCode=code, output=self._tail)
