"""The REST routes that find, list, tag and delete templates."""

from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta

from hutch.contract.errors import NotFoundError
from hutch.server.e2b import wire
from hutch.server.e2b.builds import Build, Builds
from hutch.server.e2b.templates import DEFAULT_TAG, Templates, checked_name, split
from hutch.server.e2b.views import ENVD_VERSION
from hutch.server.e2b.wire import Message, reply, time_text


class _Tags(Message):
    tags: Annotated[list[str], Meta(min_length=1, max_length=64)]
    target: str = ""
    name: str = ""


class _List(Message):
    limit: Annotated[int, Meta(ge=1)] = 100
    next_token: str = ""
    statuses: str = "waiting,building,ready,error"
    tags: str = ""


def _described(build: Build) -> dict[str, Any]:
    """A size of 0 is no limit."""
    template, time = build.template, time_text(build.template.created_at)
    return {
        "buildID": template.build_id, "status": build.status, "createdAt": time, "updatedAt": time, "tags": build.tags,
        "cpuCount": template.cpus or 0, "memoryMB": template.memory_mib or 0, "diskSizeMB": 0,
        "envdVersion": ENVD_VERSION,
    }  # fmt: skip


class Catalog:
    def __init__(self, templates: Templates, builds: Builds) -> None:
        self._templates, self._builds = templates, builds
        self.routes: wire.Routes = {
            "GET /templates/aliases/*": self._exists,
            "POST /templates/tags": self._tag,
            "DELETE /templates/tags": self._untag,
            "GET /templates/*/tags": self._list_tags,
            "GET /templates/*/builds": self._list_builds,
            "GET /templates": self._list,
            "GET /v2/templates": self._list,
            "GET /v2/templates/*": self._get,
            "DELETE /templates/*": self._delete,
        }

    def _builds_of(self, name: str) -> list[Build]:
        """Newest first: those that have a tag, and the others of this host."""
        found = {
            build.template.build_id: Build(build.template, [] if build.status == "ready" else build.tags, build.status)
            for build in self._builds.of(name)
        }
        tagged = [(tag, template) for _, tag, template in self._templates.tagged(name) if template.build_id]
        for tag, template in tagged:
            found.setdefault(template.build_id, Build(template, [], "ready")).tags.append(tag)
        if not tagged and all(build.status == "ready" for build in found.values()):
            raise NotFoundError(f"No template {name[:200]!r} has been built.")
        return sorted(found.values(), key=lambda build: -build.template.created_at)

    def _summary(self, name: str) -> dict[str, Any]:
        builds = self._builds_of(name)
        default = next((it for it in builds if it.status == "ready" and DEFAULT_TAG in it.tags), None)
        return _described(default or builds[0]) | {
            "templateID": name, "names": [name], "aliases": [name], "public": False, "isDefault": False,
            "createdAt": time_text(builds[-1].template.created_at), "createdBy": None, "lastSpawnedAt": None,
            "spawnCount": 0, "buildCount": len(builds), "buildStatus": (default or builds[0]).status,
            **({"defaultBuild": _described(default)} if default else {}),
        }  # fmt: skip

    async def _exists(self, http: web.BaseRequest, reference: str) -> web.Response:
        tags = [f"{name}:{tag}" for name, tag, _ in self._templates.tagged(reference)]
        return reply({"templateID": (await self._templates.find([*tags, reference][0])).name, "public": False})

    async def _tag(self, http: web.BaseRequest) -> web.Response:
        asked = await wire.read(http, _Tags)
        if not (template := self._templates.recorded(asked.target)) or not template.build_id:
            raise NotFoundError(f"No template {asked.target[:200]!r} has been built.")
        checked_name(template.name, asked.tags)
        await self._templates.tag(template, asked.tags)
        return reply({"buildID": template.build_id, "tags": asked.tags}, 201)

    async def _untag(self, http: web.BaseRequest) -> web.Response:
        asked = await wire.read(http, _Tags)
        self._builds_of(asked.name)
        await self._templates.remove([each for each in self._templates.tagged(asked.name) if each[1] in asked.tags])
        return reply()

    async def _list_tags(self, http: web.BaseRequest, name: str) -> web.Response:
        ready = [_described(build) for build in self._builds_of(split(name)[0]) if build.status == "ready"]
        return reply([
            {"tag": tag, "buildID": build["buildID"], "createdAt": build["createdAt"]}
            for build in ready for tag in build["tags"]
        ])  # fmt: skip

    async def _list_builds(self, http: web.BaseRequest, name: str) -> web.Response:
        asked, builds = wire.query(http, _List), self._builds_of(name)
        ids = [build.template.build_id for build in builds]
        wanted = [
            build
            for build in builds[ids.index(asked.next_token) + 1 if asked.next_token in ids else 0 :]
            if build.status in asked.statuses.split(",")
            and (not asked.tags or {*asked.tags.split(",")} & {*build.tags})
        ]
        return wire.page(wanted, asked.limit, lambda build: build.template.build_id, _described)

    async def _list(self, http: web.BaseRequest) -> web.Response:
        asked = wire.query(http, _List)
        names = {name for name, _, template in self._templates.tagged() if template.build_id}
        return wire.page(sorted(name for name in names if name > asked.next_token), asked.limit, str, self._summary)

    async def _get(self, http: web.BaseRequest, name: str) -> web.Response:
        return reply(self._summary(name))

    async def _delete(self, http: web.BaseRequest, reference: str) -> web.Response:
        await self._templates.delete(reference)
        return reply()
