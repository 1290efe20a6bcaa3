"""Making one document of many: overrides, `include` and `extends`.

Each file is first put in its long forms, with absolute paths. Then one rule merges any two: mappings key by key,
lists by adding, and all else by replacing.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hutch.client.compose import values
from hutch.client.compose.reading import Override, Reader
from hutch.client.compose.values import mapping, text, texts, within
from hutch.client.compose.variables import Variables

Document = dict[str, Any]
_REPLACED = ("command", "entrypoint", "test")
_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_SECTIONS = ("services", "networks", "volumes", "configs", "secrets")
_ASSIGNED_IN_BUILD = ("args", "labels", "additional_contexts")
_MAX_CHAIN = 16


def files_in(folder: Path) -> list[Path]:
    """Its compose file, and the override that goes with it."""
    for path in (folder / name for name in _NAMES):
        if path.exists():
            overrides = [path.with_suffix(f".override{suffix}") for suffix in (".yaml", ".yml")]
            return [path, *[override for override in overrides if override.exists()][:1]]
    raise ValueError(f"{folder} has no {_NAMES[0]} or {_NAMES[3]}")


def merge(earlier: Any, later: Any, key: str = "") -> Any:
    """The result holds no `Override`."""
    if isinstance(later, Override):
        return merge(None, later.value)
    if isinstance(later, dict):
        merged = dict(earlier) if isinstance(earlier, dict) else {}
        for name, value in later.items():
            if value == Override(None):
                merged.pop(name, None)
            else:
                merged[name] = merge(merged.get(name), value, name)
        return merged
    if isinstance(later, list):
        kept = earlier if isinstance(earlier, list) and key not in _REPLACED else []
        return [*kept, *(merge(None, item) for item in later)]
    return earlier if later is None and isinstance(earlier, dict) else later


def _assignments(value: object) -> dict[str, Any]:
    """From a list of `NAME=value` and `NAME`."""
    if not isinstance(value, list):
        return mapping(value)
    return {name: given if equals else None for name, equals, given in (each.partition("=") for each in texts(value))}


def _named(value: object) -> dict[str, Any]:
    return {name: {} for name in texts(value)} if isinstance(value, list) else mapping(value)


def _extra_hosts(value: object) -> dict[str, Any]:
    if not isinstance(value, list):
        return {name: each if isinstance(each, Override) else texts(each) for name, each in mapping(value).items()}
    found: dict[str, list[str]] = {}
    for entry in texts(value):
        name, _, address = entry.partition("=" if "=" in entry else ":")
        found.setdefault(name, []).append(address)
    return found


class _LongForms:
    """Of the services of one file, whose relative paths start at `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_key: dict[str, Callable[[Any], Any]] = {
            "environment": _assignments, "labels": _assignments, "sysctls": _assignments, "depends_on": _named,
            "networks": _named, "extra_hosts": _extra_hosts, "tmpfs": texts, "build": self._build,
            "volumes": self._volumes, "env_file": self._env_files, "secrets": self._grants, "configs": self._grants,
        }  # fmt: skip

    def path(self, value: object) -> str:
        return os.path.join(self._folder, os.path.expanduser(text(value)))

    def service(self, service: Any) -> Any:
        if isinstance(service, Override):
            return service._replace(value=service.value and self.service(service.value))
        found = mapping(service)
        for key in found.keys() & self._by_key.keys():
            with within(key):
                if not isinstance(value := found[key], Override):
                    found[key] = self._by_key[key](value)
                elif value.value is not None:
                    found[key] = Override(self._by_key[key](value.value))
        return found

    def _build(self, value: object) -> Document:
        build: Document = {"context": value} if isinstance(value, str) else mapping(value)
        if isinstance(context := build.get("context"), str) and not re.match(r"\w+://|git@", context):
            build["context"] = self.path(context)
        build |= {key: _assignments(build[key]) for key in _ASSIGNED_IN_BUILD if isinstance(build.get(key), list)}
        return {**build, "folder": str(self._folder)} if value is not None else {}

    def _volumes(self, value: object) -> Document:
        found = {}
        for entry in values.entries(value):
            mount = self._short_volume(entry) if isinstance(entry, str) else entry
            if mount.get("type") == "bind":
                mount["source"] = self.path(mount.get("source"))
            if not (target := text(mount.get("target"))):
                raise ValueError(f"{str(entry)[:100]!r} has no target. Is one of its variables unset?")
            found[os.path.normpath(f"/{target.lstrip('/')}")] = Override(mount)
        return found

    def _short_volume(self, entry: str) -> Document:
        if len(parts := entry.split(":")) == 1:
            return {"type": "volume", "target": entry}
        if len(parts) > 3 or not parts[0]:
            raise ValueError(f"{entry[:100]!r} is not SOURCE:TARGET[:ro]. Is one of its variables unset?")
        options = "".join(parts[2:]).split(",")
        return {
            "type": "bind" if parts[0][0] in "./~" else "volume", "source": parts[0], "target": parts[1],
            "read_only": str("ro" in options), "bind": {"create_host_path": "true"},
            "volume": {"nocopy": str("nocopy" in options)},
        }  # fmt: skip

    def _env_files(self, value: object) -> list[Document]:
        entries = [{"path": entry} if isinstance(entry, str) else entry for entry in values.entries(value)]
        return [{**entry, "path": self.path(entry.get("path"))} for entry in entries]

    def _grants(self, value: object) -> Document:
        entries = [{"source": entry} if isinstance(entry, str) else entry for entry in values.entries(value)]
        return {text(entry.get("target") or entry.get("source")): Override(entry) for entry in entries}


class Gatherer:
    def __init__(self, reach: Callable[[str | Path], Path]) -> None:
        """`reach` gives the real path of a file that a compose file names, or raises if it may not be read."""
        self._reach, self._reader = reach, Reader()

    def variables_in(self, folder: Path, given: Variables) -> Variables:
        return given.over_files([self._reach(folder / ".env")] if (folder / ".env").is_file() else [])

    def gather(
        self, sources: Sequence[Path | Mapping[str, Any]], folder: Path, variables: Variables, chain: int = 0
    ) -> Document:
        """`chain` counts the files that have included or extended one another to get here."""
        merged: Document = {}
        for source in sources:
            document = self._read(source, folder, variables, chain)
            with within("include"):
                for entry in values.entries(document.pop("include", None)):
                    merged = merge(merged, self._included(entry, folder, variables, chain + 1))
            for name in (services := document.get("services", {})):
                with within(f"services.{name}"):
                    extended = self._extended(services, name, folder, variables, chain)
                merged = merge(merged, {"services": {name: extended}})
            merged = merge(merged, {key: value for key, value in document.items() if key != "services"})
        return merged

    def _read(self, source: Path | Mapping[str, Any], folder: Path, variables: Variables, chain: int) -> Document:
        if chain > _MAX_CHAIN:
            raise ValueError(f"{source} includes or extends itself, or is more than {_MAX_CHAIN} files away")
        document, forms = self._reader.read(source, variables), _LongForms(folder)
        for section in document.keys() & set(_SECTIONS):
            if section != "services" and isinstance(document[section], Override):
                continue
            with within(section):
                document[section] = entries = mapping(document[section])
            for name, entry in entries.items():
                with within(f"{section}.{name}"):
                    if section == "services":
                        entries[name] = forms.service(entry)
                    elif isinstance(entry, dict) and "file" in entry:
                        entry["file"] = forms.path(entry["file"])
        return document

    def _included(self, entry: str | Document, folder: Path, variables: Variables, chain: int) -> Document:
        """Its paths start at its own folder, and it has its own `.env`."""
        options, path_of = {"path": entry} if isinstance(entry, str) else entry, _LongForms(folder).path
        if not (files := [self._reach(path_of(path)) for path in texts(options.get("path"))]):
            raise ValueError("an entry has no `path`")
        own = Path(path_of(options["project_directory"])) if options.get("project_directory") else files[0].parent
        if env_files := [self._reach(path_of(path)) for path in texts(options.get("env_file"))]:
            variables = variables.over_files(env_files)
        else:
            variables = self.variables_in(own, variables)
        return {key: value for key, value in self.gather(files, own, variables, chain).items() if key in _SECTIONS}

    def _extended(self, services: Document, name: str, folder: Path, variables: Variables, chain: int) -> Any:
        if name not in services:
            raise ValueError(f"`extends` names {name[:100]!r}, which is no service")
        if not isinstance(service := services[name], dict) or not (extends := service.get("extends")):
            return service
        if chain > _MAX_CHAIN:
            raise ValueError(f"it extends itself, or more than {_MAX_CHAIN} services")
        base = {"service": extends} if isinstance(extends, str) else mapping(extends)
        if base.get("file"):
            path = self._reach(_LongForms(folder).path(base["file"]))
            folder = path.parent
            services = self._read(path, folder, variables, chain).get("services", {})
        inherited = merge(None, self._extended(services, text(base.get("service")), folder, variables, chain + 1))
        return merge(inherited, {key: value for key, value in service.items() if key != "extends"})
