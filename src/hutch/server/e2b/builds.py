"""Building a template on Hutch's builder. The SDK asks for a build, uploads its files, starts it, and polls its log.

A build is kept in memory until it is ready. Then it is a template's record, and its image has the template's name.
"""

import asyncio
import contextlib
import hashlib
import tarfile
import uuid
import zlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta

from hutch.contract.builds import BuildEvent, BuildImage, CommitImage, UploadContext
from hutch.contract.errors import (
    BuildFailedError,
    ConflictError,
    HutchError,
    InvalidRequestError,
    NotFoundError,
    UnauthorizedError,
)
from hutch.contract.images import Image, ImageReference
from hutch.host.core.errors import logged_fault
from hutch.server.e2b import wire
from hutch.server.e2b.network import NetworkRules
from hutch.server.e2b.operations import Operations, made, same
from hutch.server.e2b.recipes import Recipe, Step, does_nothing
from hutch.server.e2b.sandboxes import DEFAULT_TIMEOUT_SECONDS, Record, Sandboxes
from hutch.server.e2b.templates import DEFAULT_TAG, Template, Templates, checked_name, split
from hutch.server.e2b.wire import Message, reply, time_text

_E2BS_BASE = "e2bdev/base"
_KEPT_BUILDS = 100
_LOG_CHARACTERS = 2_000_000
"""For each build. A line counts as at least 100."""
_LINE_CHARACTERS = 4000
_PAGE = 100
_WAIT_SECONDS = 3600
"""For a build to be started. Then its uploads go."""
_NO_CREDENTIALS = "Hutch does not use the template's credentials for a registry. Run `skopeo login` as the host's user."


class _Ask(Message):
    name: str | None = None
    alias: str | None = None
    tags: Annotated[list[str], Meta(max_length=64)] | None = None
    cpu_count: Annotated[int, Meta(ge=1)] | None = None
    memory_mb: Annotated[int, Meta(ge=1)] | None = msgspec.field(default=None, name="memoryMB")


class _Start(Message):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: Any = None
    force: bool | None = None
    steps: Annotated[list[Step], Meta(max_length=1000)] = []
    start_cmd: str | None = None
    ready_cmd: str | None = None


class _Poll(Message):
    logs_offset: Annotated[int, Meta(ge=0)] = 0


@dataclass
class Build:
    template: Template
    tags: list[str]
    status: str = "waiting"
    lines: list[dict[str, str]] = field(default_factory=list)
    room: int = _LOG_CHARACTERS
    step: str = "base"
    failure: str | None = None

    @property
    def draft(self) -> str:
        """Its image's name until it has passed, so that one that fails replaces nothing."""
        return f"e2b-build:{self.template.build_id}"


class _Uploads(contextlib.ExitStack):
    """The archives for one template, by their hashes. They last while any build of it is unfinished."""

    def __init__(self, operations: Operations) -> None:
        super().__init__()
        self._operations, self._folder = operations, self.enter_context(operations.host.home.store.scratch_folder())

    def signature(self, files_hash: str) -> str:
        """The folder's name is random, so it does not hold for the template's later builds."""
        return self._operations.token("upload", f"{self._folder.name}/{files_hash}")

    def path(self, files_hash: str) -> Path:
        return self._folder / hashlib.sha256(files_hash.encode(errors="replace")).hexdigest()


class Builds:
    def __init__(self, operations: Operations, sandboxes: Sandboxes, templates: Templates) -> None:
        self._operations, self._sandboxes, self._templates = operations, sandboxes, templates
        self._host = operations.host
        self._builds: dict[str, Build] = {}
        self._uploads: dict[str, _Uploads] = {}
        self.routes: wire.Routes = {
            "POST /v3/templates": self._ask,
            "GET /templates/*/files/*": self._offer_upload,
            "POST /v2/templates/*/builds/*": self._start,
            "GET /templates/*/builds/*/status": self._status,
        }
        self.signed_routes: wire.Routes = {"PUT /templates/*/files/*": self._upload}
        """They check the signature in their URL."""

    def of(self, name: str) -> list[Build]:
        """Those since the host started."""
        return [build for build in self._builds.values() if build.template.name == name]

    async def _ask(self, http: web.BaseRequest) -> web.Response:
        asked = await wire.read(http, _Ask)
        given = asked.name or asked.alias or ""
        name, tag = split(given)
        tags = list(dict.fromkeys([*([tag] if given != name else []), *(asked.tags or ())])) or [DEFAULT_TAG]
        template = Template(
            checked_name(name, tags), cpus=asked.cpu_count, memory_mib=asked.memory_mb, build_id=str(uuid.uuid4()),
            created_at=self._host.clock.now_ms(),
        )  # fmt: skip
        if name not in self._uploads:
            self._uploads[name] = _Uploads(self._operations)
        build = self._builds[template.build_id] = Build(template, tags)

        def give_up() -> None:
            if build.status == "waiting":
                self._end(build, "The build was not started within an hour.")

        self._host.clock.call_later(_WAIT_SECONDS, give_up)
        ids = {"templateID": name, "buildID": template.build_id}
        return reply(ids | {"public": False, "names": [name], "aliases": [name], "tags": tags}, 202)

    def _end(self, build: Build, failure: str | None) -> None:
        build.status, build.failure = "error" if failure else "ready", failure
        if all(other.status in ("ready", "error") for other in self.of(build.template.name)):
            self._uploads.pop(build.template.name).close()
        ended = [key for key, other in self._builds.items() if other.status in ("ready", "error")]
        for key in ended[:-_KEPT_BUILDS]:
            del self._builds[key]

    def _archive(self, name: str, files_hash: str) -> Path:
        if name not in self._uploads:
            raise NotFoundError(f"No build of {name[:200]!r} is waiting for files. Build it again.")
        return self._uploads[name].path(files_hash)

    async def _offer_upload(self, http: web.BaseRequest, name: str, files_hash: str) -> web.Response:
        present = self._archive(name, files_hash).exists()
        url = http.url.with_query(signature=self._uploads[name].signature(files_hash))
        return reply({"present": present, "url": str(url)}, 201)

    def _check_signature(self, http: web.BaseRequest, name: str, files_hash: str) -> None:
        if name not in self._uploads or not same(
            http.query.get("signature"), self._uploads[name].signature(files_hash)
        ):
            raise UnauthorizedError("Send the archive to the URL that was given for it, before its build has ended.")

    async def _upload(self, http: web.BaseRequest, name: str, files_hash: str) -> web.Response:
        self._check_signature(http, name, files_hash)
        with self._host.home.store.scratch_folder() as folder, open(folder / "archive", "wb") as file:
            async for piece in wire.content(http):
                self._host.free_space.require()
                await asyncio.to_thread(file.write, piece)
            file.flush()
            self._check_signature(http, name, files_hash)  # Its build may have ended meanwhile.
            (folder / "archive").rename(self._archive(name, files_hash))
        return reply({})

    async def _start(self, http: web.BaseRequest, name: str, build_id: str) -> web.Response:
        asked = await wire.read(http, _Start)
        if not (build := self._builds.get(build_id)) or build.template.name != name:
            raise NotFoundError(f"There is no build {build_id[:64]} of {name[:200]!r}. Build it again.")
        if build.status == "error":
            raise ConflictError(f"That build has failed: {build.failure}")
        if build.status == "waiting":
            build.status = "building"
            self._host.tasks.spawn(self._run(build, asked))
        return reply({}, 202)

    async def _status(self, http: web.BaseRequest, name: str, build_id: str) -> web.Response:
        offset = wire.query(http, _Poll).logs_offset
        if not (build := self._builds.get(build_id)):
            ready = self._templates.recorded(f"{name}:{build_id}")
            lost = "This host does not know that build. If it was under way when a host stopped, build again."
            build = Build(Template(name), [], "ready") if ready else Build(Template(name), [], "error", failure=lost)
        lines = build.lines[offset : offset + _PAGE]
        reason = {"reason": {"message": build.failure, "step": build.step}} if build.failure else {}
        return reply({
            "templateID": name, "buildID": build_id, "status": build.status, "logEntries": lines,
            "logs": [line["message"] for line in lines], **reason,
        })  # fmt: skip

    def _tell(self, build: Build, text: str, level: str = "info") -> None:
        for line in filter(None, text.splitlines()):
            if build.room >= 0:
                build.room -= min(max(len(line), 100), _LINE_CHARACTERS)
                shown = line if build.room >= 0 else "[hutch: the rest of the log is left out]"
                timestamp = time_text(self._host.clock.now_ms())
                build.lines.append({"timestamp": timestamp, "level": level, "message": shown[:_LINE_CHARACTERS]})

    async def _run(self, build: Build, asked: _Start) -> None:
        failure = None
        try:
            with self._host.status.in_use():
                await self._build(build, asked)
        except HutchError as error:
            unused = asked.from_image_registry and build.step == "base"
            failure = f"{error.message}\n{_NO_CREDENTIALS}" if unused else error.message
        except Exception:
            failure = logged_fault("the build of a template", self._host.home.path).message
        with contextlib.suppress(HutchError):
            await self._operations.call("images.delete", "", ImageReference(build.draft))
        self._end(build, failure)

    async def _base(self, build: Build, asked: _Start) -> Template:
        """The `host` image is no base for a build. The template `base` stands in for E2B's image, if there is one."""
        if asked.from_image_registry:
            self._tell(build, _NO_CREDENTIALS, "warn")
        if not (reference := asked.from_template) and (asked.from_image or _E2BS_BASE) != _E2BS_BASE:
            return Template("", str(asked.from_image))
        base = await self._templates.find(reference or "base")
        if base.snapshot:
            image = await self._operations.call("images.commit", "", CommitImage(None, base.snapshot, build.draft))
            return msgspec.structs.replace(base, image=image.digest, snapshot=None)
        if base.image == "host" and base.name != "base":
            raise InvalidRequestError(f"{base.name} is the `host` image, which is no base. Run `hutch e2b setup`.")
        return Template("", _E2BS_BASE) if base.image == "host" else base

    async def _build(self, build: Build, asked: _Start) -> None:
        base = await self._base(build, asked)
        recipe = Recipe(base.image, base.user, base.workdir, build.template.build_id)
        with contextlib.ExitStack() as archives:
            for number, step in enumerate(asked.steps, 1):
                build.step, archive = str(number), self._archive(build.template.name, step.files_hash or "")
                await asyncio.to_thread(_apply, recipe, number, step, archive, archives)
            build.step = "base"
            image = await self._make_image(build, recipe, bool(asked.force))
        build.step = "finalize"
        template = msgspec.structs.replace(
            build.template, image=image.digest, env=base.env, user=recipe.user, workdir=recipe.workdir
        )
        start = asked.start_cmd or base.start_command
        ready = asked.ready_cmd or (None if asked.start_cmd else base.ready_command)
        if not does_nothing(start, ready):
            template = msgspec.structs.replace(template, start_command=start, ready_command=ready)
            self._tell(build, "Trying the start and ready commands, which will run at each start")
            record = Record(template, {}, NetworkRules(), 2 * DEFAULT_TIMEOUT_SECONDS)
            trial = await self._sandboxes.create(self._sandboxes.new_id(), record, (), False)
            await trial.call("computers.delete")
        await self._templates.tag(template, build.tags)

    async def _make_image(self, build: Build, recipe: Recipe, no_cache: bool) -> Image:
        asked = made(
            BuildImage, recipe.finish(), build.draft, list(recipe.files.values()), recipe.build_args,
            no_cache=no_cache, allow=tuple(self._sandboxes.ceiling), sudo=True,
        )  # fmt: skip
        try:
            async with self._operations.stream("images.build", "", asked) as events:
                async for event in events:
                    await self._follow(build, recipe, event)
        except HutchError as error:
            if line := error.details.get("line"):  # The user has never seen this Dockerfile.
                build.step, title = recipe.steps[line - 1]
                said = error.message.partition("\n")[0] if isinstance(error, BuildFailedError) else error.message
                reason = f"{said.partition(': ')[2]}\n{error.details.get('output', '')}".strip()
                raise InvalidRequestError(f"{title or 'Adding a user'} failed: {reason}") from None
            raise
        image: Image = event.image
        return image

    async def _follow(self, build: Build, recipe: Recipe, event: BuildEvent) -> None:
        if event.kind == "step":
            build.step, title = recipe.steps[event.line - 1]
            self._tell(build, title and f"[{build.step}] {title}{' (cached)' * event.cached}")
        elif event.kind == "output":
            self._tell(build, event.text)
        elif event.kind == "warning":
            self._tell(build, event.text.replace(f"Line {event.line}", "The template"), "warn")
        elif event.kind == "wanted":
            body = _in_a_thread(recipe.pieces(event.paths))
            await self._operations.call("images.build.upload", "", UploadContext(event.upload), body=body)


def _apply(recipe: Recipe, number: int, step: Step, path: Path, archives: contextlib.ExitStack) -> None:
    try:
        archive = archives.enter_context(tarfile.open(path)) if step.type == "COPY" and path.exists() else None  # noqa: SIM115
        recipe.apply(number, step, archive)
    except (tarfile.TarError, EOFError, KeyError, UnicodeError, zlib.error) as error:
        raise InvalidRequestError(f"The files of step {number} are no sound tar archive: {str(error)[:200]}") from None


async def _in_a_thread(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    while piece := await asyncio.to_thread(next, pieces, b""):
        yield piece
