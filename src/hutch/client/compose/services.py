"""Reading one service of a merged document, in which each key is in its long form."""

import ipaddress
import math
import os
import posixpath
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

import msgspec

from hutch.client.compose import refusals, values
from hutch.client.compose.merging import Document
from hutch.client.compose.model import (
    Build,
    Condition,
    Dependency,
    FileMount,
    InlineConfig,
    Membership,
    ServiceDefinition,
    VolumeMount,
)
from hutch.client.compose.values import integer, mapping, shaped, switch, text, texts, within
from hutch.client.compose.variables import Variables, read_bytes
from hutch.contract.mounts import SHARED_MEMORY
from hutch.contract.services import CAPABILITIES, HOST_GATEWAY, ExtraHost, HostName, ServicePort, ServiceTmpfs, Ulimit
from hutch.contract.shape import User

_MAX_PORTS = 256
_HEALTH_DURATIONS = ("interval", "timeout", "start_period", "start_interval")
_HARMLESS_IN_BUILD = {"cache_from", "cache_to", "shm_size", "ulimits", "provenance", "sbom"}


@dataclass
class Surroundings:
    """What all services of a project are read with."""

    document: Document
    variables: Variables
    reach: Callable[[str | Path], Path]
    ignored: Collection[str]
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def declared(self, section: str, name: object) -> Document:
        if text(name) not in (entries := mapping(self.document.get(section))):
            raise ValueError(f"{text(name)[:100]!r} is not among the top-level `{section}`")
        return mapping(entries[text(name)])


def host_name(value: object) -> str:
    try:
        return shaped(value, HostName)
    except ValueError:
        raise ValueError(
            f"{str(value)[:100]!r} is not a name of letters, digits, dots, dashes and underscores"
        ) from None


def _with_deploy_lifted(keys: Document) -> Document:
    """`deploy` says some things in other words. The rest of it is for a swarm's scheduler."""
    deploy = mapping(keys.get("deploy"))
    resources, policy = mapping(deploy.get("resources")), mapping(deploy.get("restart_policy"))
    limits, reserved = mapping(resources.get("limits")), mapping(resources.get("reservations"))
    restart = {"none": "no", "on-failure": f"on-failure:{text(policy.get('max_attempts'))}"}
    lifted = {
        "cpus": limits.get("cpus"), "mem_limit": limits.get("memory"), "pids_limit": limits.get("pids"),
        "gpus": reserved.get("devices") or reserved.get("generic_resources"), "scale": deploy.get("replicas"),
        "restart": policy and restart.get(text(policy.get("condition")), "always"),
    }  # fmt: skip
    return {key: value for key, value in keys.items() if key != "deploy"} | {k: v for k, v in lifted.items() if v}


class ServiceReader:
    """Each key that Hutch acts on has a method here, named `_read_` and the key."""

    def __init__(self, name: str, around: Surroundings) -> None:
        self._around, self._service = around, ServiceDefinition(name)
        self._keys: Document = {}

    def read(self, given: object) -> ServiceDefinition | None:
        """None if it is scaled to nothing. What is wrong with each of its keys is added to the `faults`."""
        service = self._service
        with within(f"services.{service.name}"):
            host_name(service.name)
            self._keys = keys = _with_deploy_lifted(mapping(given))
        if keys.get("scale") == "0":
            return None
        for key in [key for key in keys if key in self._around.ignored]:
            self._note(f"`{key}` is ignored, as asked")
            del keys[key]
        if not (keys.get("networks") or keys.get("network_mode")):
            keys["networks"] = {"default": {}}
        service.extensions = {key: value for key, value in keys.items() if key.startswith("x-")}
        for key, value in sorted(keys.items(), key=lambda item: item[0] != "env_file"):  # It is beneath `environment`.
            try:
                if read := getattr(self, f"_read_{key}", None):
                    read(value)
                elif key not in service.extensions:
                    refusals.check(key, value)
            except ValueError as error:
                self._around.faults.append(f"services.{service.name}.{key}: {error}")
        if not (keys.get("image") or keys.get("build")):
            self._around.faults.append(f"services.{service.name}: it has neither `image` nor `build`")
        if service.extensions.get("x-local") is True:
            service.pull = "never"
        return service

    def _note(self, note: str) -> None:
        self._around.notes.append(f"{self._service.name}: {note}")

    def _set_values(self, given: object) -> dict[str, str]:
        """A name with no value takes the caller's, if there is one."""
        found: Mapping[str, str | None] = shaped(given or {}, dict[str, str | None])
        known = {
            name: self._around.variables.values.get(name) if value is None else value for name, value in found.items()
        }
        return {name: value for name, value in known.items() if value is not None}

    # What it runs.

    def _read_image(self, value: object) -> None:
        self._service.image = text(value) or None

    def _read_pull_policy(self, value: object) -> None:
        self._service.pull = "always" if value == "always" else "never" if value == "never" else "missing"

    def _read_build(self, value: object) -> None:
        if not (build := mapping(value)):
            return
        take, reach = build.pop, self._around.reach
        folder = text(take("folder"))
        if not (context := text(take("context", folder))).startswith("/"):
            raise ValueError("its context must be a folder, and not a URL")
        inline, named = text(take("dockerfile_inline", None)), text(take("dockerfile", None))
        secrets: dict[str, bytes] = {}
        for entry in values.entries(take("secrets", None)):
            grant = {"source": entry} if isinstance(entry, str) else entry
            secrets[text(grant.get("target") or grant.get("source"))] = self._content("secrets", grant.get("source"))
        dockerfile = None if inline else reach(Path(context, named or "Dockerfile"))
        for ignored in [f"{context}/.dockerignore", *([f"{dockerfile}.dockerignore"] if dockerfile else [])]:
            if os.path.islink(ignored):
                reach(ignored)
        if (network := text(take("network", None))) not in ("", "none", "default"):
            self._note(f"its build reaches the hosts that are allowed, and not the network {network}")
        bases: dict[str, str] = shaped(take("additional_contexts", None) or {}, dict[str, str])
        if not all(base.startswith(("service:", "docker-image://")) for base in bases.values()):
            raise ValueError("each of its `additional_contexts` must be a `service:` or a `docker-image://`")
        if switch(take("pull", None)):
            self._note("a base that the home has is not pulled again. For that, use `hutch image pull`")
        self._service.build = Build(
            reach(context), dockerfile, inline or None,
            self._set_values(take("args", None)), text(take("target", None)) or None,
            switch(take("no_cache", None)), secrets, self._set_values(take("labels", None)),
            network == "none", bases, texts(take("tags", None)),
        )  # fmt: skip
        if all(map(refusals.is_foreign, texts(take("platforms", None)) or [""])):
            raise ValueError("none of its `platforms` is this machine's")
        if left := [key for key, given in build.items() if given and key not in _HARMLESS_IN_BUILD and key[:2] != "x-"]:
            raise ValueError(f"Hutch builds without `{left[0]}`")

    def _read_entrypoint(self, value: object) -> None:
        self._service.entrypoint = values.words(value)

    def _read_command(self, value: object) -> None:
        self._service.command = values.words(value)

    def _read_user(self, value: object) -> None:
        try:
            self._service.user = shaped(value or None, User | None)
        except ValueError:
            raise ValueError(f"{str(value)[:100]!r} is not USER or USER:GROUP") from None

    def _read_working_dir(self, value: object) -> None:
        if (folder := text(value)) and not folder.startswith("/"):
            raise ValueError("it must be an absolute path")
        self._service.working_dir = folder or None

    def _read_environment(self, value: object) -> None:
        self._service.environment |= self._set_values(value)

    def _read_env_file(self, entries: list[Document]) -> None:
        for entry in entries:
            if switch(entry.get("required", "true")) or Path(entry["path"]).exists():
                path, is_raw = self._around.reach(entry["path"]), entry.get("format") == "raw"
                self._service.environment |= self._around.variables.read_file(path, is_raw)

    def _read_tty(self, value: object) -> None:
        self._service.has_terminal = switch(value)

    def _read_stdin_open(self, value: object) -> None:
        self._service.has_open_stdin = switch(value)

    # When it starts and stops.

    def _read_depends_on(self, given: Document) -> None:
        for name, options in ((name, mapping(options)) for name, options in given.items()):
            condition: Condition = shaped(options.get("condition") or "service_started", Condition)
            self._service.depends_on[name] = Dependency(condition, switch(options.get("required", "true")))

    def _read_healthcheck(self, value: object) -> None:
        check = mapping(value)
        if unknown := [
            k for k in check if k not in (*_HEALTH_DURATIONS, "test", "retries", "disable") and k[:2] != "x-"
        ]:
            raise ValueError(f"Compose has no key `{unknown[0]}` here")
        test = ["CMD-SHELL", check["test"]] if isinstance(check.get("test"), str) else texts(check.get("test"))
        if test and not (test[0] == "NONE" or (test[0] in ("CMD", "CMD-SHELL") and test[1:])):
            raise ValueError("its `test` must be NONE, or CMD or CMD-SHELL and a command")
        self._service.health_test = ["NONE"] if switch(check.get("disable")) else test or None
        timing = {f"{key}_ms": values.milliseconds(check.get(key)) for key in _HEALTH_DURATIONS}
        timing["retries"] = integer(check.get("retries"))
        self._service.health_timing = {key: amount for key, amount in timing.items() if amount > 0}

    def _read_restart(self, value: object) -> None:
        policy, _, most = text(value).partition(":")
        if policy in ("always", "unless-stopped"):
            self._service.restart = "always"
        elif policy == "on-failure":
            self._service.restart, self._service.most_restarts = "on-failure", integer(most)
        elif policy not in ("", "no", "false"):
            raise ValueError("it must be no, always, unless-stopped or on-failure")

    def _read_stop_grace_period(self, value: object) -> None:
        self._service.stop_grace_seconds = min(values.milliseconds(value) / 1000, 600)

    def _read_stop_signal(self, value: object) -> None:
        self._service.stop_signal = text(value) or None

    # Its networks.

    def _read_hostname(self, value: object) -> None:
        self._service.hostname = host_name(value) if value else None

    def _read_container_name(self, value: object) -> None:
        self._service.aliases += [host_name(value)] if value else []

    def _read_links(self, value: object) -> None:
        for name, _, alias in (entry.partition(":") for entry in texts(value)):
            self._service.depends_on.setdefault(name, Dependency())
            self._service.links |= {host_name(alias): name} if alias else {}

    def _read_network_mode(self, value: object) -> None:
        if text(value) not in ("", "none", "bridge", "default"):
            raise ValueError(
                "a Computer shares its network stack with no other, nor with the machine. Without this key, services "
                "reach each other by name, and not as localhost"
            )
        if value and self._keys.get("networks"):
            raise ValueError("it cannot be given with `networks`")
        self._service.has_way_out |= value in ("bridge", "default")

    def _read_networks(self, given: Document) -> None:
        for name, options in ((name, mapping(options)) for name, options in given.items()):
            is_implied = name == "default" and name not in mapping(self._around.document.get("networks"))
            network = {} if is_implied else self._around.declared("networks", name)
            self._service.has_way_out |= not switch(network.get("internal"))
            if fixed := options.keys() & {"ipv6_address", "mac_address", "link_local_ips", "interface_name"}:
                raise ValueError(f"a service cannot choose its `{min(fixed)}`")
            address = str(ipaddress.IPv4Address(text(options["ipv4_address"]))) if options.get("ipv4_address") else None
            aliases = list(map(host_name, texts(options.get("aliases"))))
            self._service.networks[host_name(name)] = Membership(aliases, address)

    def _read_extra_hosts(self, given: dict[str, list[str]]) -> None:
        for name, addresses in given.items():
            for address in addresses:
                plain = address if address == HOST_GATEWAY else str(ipaddress.ip_address(address.strip("[]")))
                self._service.extra_hosts.append(ExtraHost(host_name(name), plain))

    def _read_ports(self, value: object) -> None:
        for entry in values.entries(value):
            if isinstance(port := entry, str):
                places, _, protocol = entry.partition("/")
                keys = ("target", "published", "host_ip")
                port = dict(zip(keys, reversed(places.rsplit(":", 2)), strict=False), protocol=protocol)
            if text(port.get("protocol")).lower() not in ("", "tcp"):
                raise ValueError("only TCP can be published")
            targets, published = values.port_range(port.get("target")), values.port_range(port.get("published") or "0")
            if 0 in targets or (0 not in published and len(targets) not in (1, len(published))):
                raise ValueError(f"{str(entry)[:100]!r} does not give each port one to be published on")
            if len(self._service.ports) + len(targets) > _MAX_PORTS:
                raise ValueError(f"a service publishes at most {_MAX_PORTS} ports")
            if text(port.get("host_ip")) not in ("", "127.0.0.1"):
                self._note(f"port {targets[0]} is published on 127.0.0.1, and not on {port['host_ip']}")
            for at, target in enumerate(targets):
                if (each := ServicePort(target, None if 0 in published else published[at])) not in self._service.ports:
                    self._service.ports.append(each)

    # Its files.

    def _read_volumes(self, given: dict[str, Document]) -> None:
        for target, mount in given.items():
            kind, source, read_only = mount.get("type"), text(mount.get("source")), switch(mount.get("read_only"))
            options = mapping(mount.get(text(kind)))
            if kind == "bind":
                if source.endswith("/docker.sock"):
                    raise ValueError("there is no Docker whose socket could be mounted")
                is_made = switch(options.get("create_host_path"))
                self._service.mounts.append(FileMount(target, self._around.reach(source), read_only, is_made))
            elif kind == "volume" and not options.get("subpath"):
                if source:
                    self._around.declared("volumes", source)
                self._service.mounts.append(
                    VolumeMount(target, source or None, read_only, not switch(options.get("nocopy")))
                )
            elif kind == "tmpfs":
                self._add_tmpfs(target, options.get("size"), values.mode(options.get("mode") or "01777"))
            else:
                raise ValueError(f"{target} must be a folder, a file, a whole volume or a tmpfs")

    def _add_tmpfs(self, target: str, size: object, mode: int = 0o1777) -> None:
        others = [each for each in self._service.tmpfs if each.target != target]
        self._service.tmpfs = [*others, ServiceTmpfs(target, values.size(size), mode)]

    def _read_tmpfs(self, entries: list[str]) -> None:
        for target, _, rest in (entry.partition(":") for entry in entries):
            options = {name: given for name, _, given in (option.partition("=") for option in rest.split(","))}
            if any(options.get(owner, "0") != "0" for owner in ("uid", "gid")) or "ro" in options:
                raise ValueError("a tmpfs is root's, and can be written")
            self._add_tmpfs(target, options.get("size"), int(options.get("mode", "1777"), 8))

    def _read_shm_size(self, value: object) -> None:
        if values.size(value):
            self._add_tmpfs(SHARED_MEMORY, value)

    def _content(self, section: str, name: object) -> bytes:
        declared = self._around.declared(section, name)
        if declared.get("file"):
            return read_bytes(self._around.reach(declared["file"]))
        if (variable := text(declared.get("environment"))) and variable not in self._around.variables.values:
            raise ValueError(f"{name} is taken from the variable {variable}, which is not set")
        if not (variable or "content" in declared):
            raise ValueError(f"{name} has no `file`, `content` or `environment`")
        return os.fsencode(self._around.variables.values[variable] if variable else text(declared["content"]))

    def _grant(self, section: str, folder: str, given: dict[str, Document]) -> None:
        for place, grant in given.items():
            target, declared = posixpath.join(folder, place), self._around.declared(section, grant.get("source"))
            if declared.get("file"):
                self._service.mounts.append(FileMount(target, self._around.reach(declared["file"]), True, False))
            elif section == "configs":
                if switch(self._keys.get("read_only")):
                    raise ValueError(f"with `read_only`, {grant.get('source')} must come from a `file`")
                uid, gid = integer(grant.get("uid")), integer(grant.get("gid"))
                self._service.files[target] = InlineConfig(
                    self._content(section, grant.get("source")),
                    values.mode(grant["mode"]) if grant.get("mode") else None, f"{uid}:{gid}" if uid or gid else None,
                )  # fmt: skip
            else:
                raise ValueError(f"{grant.get('source')} must come from a `file`, since no secret is stored")

    def _read_configs(self, given: dict[str, Document]) -> None:
        self._grant("configs", "/", given)

    def _read_secrets(self, given: dict[str, Document]) -> None:
        self._grant("secrets", "/run/secrets", given)

    def _read_read_only(self, value: object) -> None:
        self._service.is_read_only = switch(value)

    def _read_cap_drop(self, value: object) -> None:
        dropped, added = values.capabilities(value), values.capabilities(self._keys.get("cap_add"))
        self._service.dropped_capabilities = [
            name for name in CAPABILITIES if dropped & {name, "ALL"} and name not in added
        ]

    # Its limits. As under Docker, 0 and nothing mean that none is given.

    def _limit(self, **amounts: float | None) -> None:
        self._service.limits = msgspec.structs.replace(self._service.limits, **amounts)

    def _read_mem_limit(self, value: object) -> None:
        if amount := math.ceil(values.size(value) / 2**20):
            if amount < 32:
                self._note("it gets 32 MiB of memory, which is the least")
            self._limit(memory_mib=max(amount, 32))

    def _read_cpus(self, value: object) -> None:
        self._limit(cpus=shaped(value or 0, float) or None)

    def _read_pids_limit(self, value: object) -> None:
        self._limit(processes=max(integer(value), 0) or None)

    def _read_ulimits(self, value: object) -> None:
        for name, given in mapping(value).items():
            bounds = given if isinstance(given, dict) else {"soft": given, "hard": given}
            soft, hard = integer(bounds.get("soft")), integer(bounds.get("hard"))
            if hard != -1 and not 0 <= soft <= hard:
                raise ValueError(f"the soft limit of {name} is above the hard one")
            if name == "nproc":
                self._limit(processes=self._service.limits.processes or max(soft, 0) or None)
            elif name in get_args(Ulimit):
                self._service.ulimits[shaped(name, Ulimit)] = soft, hard
            else:
                raise ValueError(f"`{name}` cannot be set in a Computer")
