"""The keys of a service that Hutch does not act on: those that change no result, and those that it must refuse."""

import os
from collections.abc import Callable
from typing import Any

from hutch.client.compose.values import capabilities, integer, mapping, switch, text, texts
from hutch.contract.services import CAPABILITIES

HARMLESS = frozenset(
    "annotations attach blkio_config cpu_shares develop expose init label_file labels logging mem_reservation "  # noqa: SIM905
    "mem_swappiness memswap_limit oom_score_adj profiles".split()
)
"""They describe, tune or schedule. Every service has an init."""

_OPEN_ALREADY = {"net.ipv4.ip_unprivileged_port_start", "net.ipv4.ping_group_range"}
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def is_foreign(platform: object) -> bool:
    machine = os.uname().machine
    system, _, rest = (text(platform) or "linux").lower().partition("/")
    return system != "linux" or rest.partition("/")[0] not in ("", machine, _ARCHITECTURES.get(machine))


def _is_not(*usual: str) -> Callable[[Any], object]:
    return lambda value: text(value) not in ("", *usual)


_NO_DEVICE = "a Computer has no GPU or other device"
_OWN_NAMESPACES = "a Computer shares no namespace with another, or with the machine"
_BY_HOST = "names are looked up by the host, with its machine's settings"
_NO_CGROUP = "Hutch sets only `cpus`, `mem_limit` and `pids_limit`"

_REFUSED: dict[str, tuple[Callable[[Any], object], str]] = {
    "privileged": (switch, "a Computer has no privilege on the machine"),
    "use_api_socket": (switch, "there is no Docker to talk to"),
    "cap_add": (lambda value: capabilities(value) - CAPABILITIES.keys(), "a Computer gets no further capability"),
    "security_opt": (
        lambda value: [option for option in texts(value) if not option.startswith(("no-new-privileges", "label"))],
        "a Computer's confinement is fixed",
    ),
    "sysctls": (lambda value: mapping(value).keys() - _OPEN_ALREADY, "a Computer's kernel settings are fixed"),
    "group_add": (bool, "a user has the groups that the image's /etc/group gives it"),
    "runtime": (_is_not("runc", "crun"), "a service is a Computer, under no other runtime"),
    "isolation": (_is_not("default"), "a service is a Computer, under no other runtime"),
    "platform": (is_foreign, "a Computer has this machine's architecture"),
    "scale": (lambda value: integer(value) > 1, "a service is one Computer"),
    "ipc": (_is_not("private", "shareable"), _OWN_NAMESPACES),
    "cgroup": (_is_not("private"), _OWN_NAMESPACES),
    "oom_kill_disable": (switch, _NO_CGROUP),
    "mac_address": (bool, "a service's hardware address follows from its IP address"),
    "volumes_from": (bool, "name the volumes under `volumes`"),
    "external_links": (bool, "a service reaches only its own project"),
    **dict.fromkeys(("gpus", "devices", "device_cgroup_rules"), (bool, _NO_DEVICE)),
    **dict.fromkeys(("pid", "uts", "userns_mode"), (bool, _OWN_NAMESPACES)),
    **dict.fromkeys(("dns", "dns_opt", "dns_search", "domainname"), (bool, _BY_HOST)),
    **dict.fromkeys(("post_start", "pre_stop"), (bool, "Hutch runs no hooks")),
    **dict.fromkeys(("provider", "models", "credential_spec"), (bool, "it needs Docker's own services")),
    **dict.fromkeys(
        ("cpuset", "cpu_quota", "cpu_period", "cpu_count", "cpu_percent", "cpu_rt_runtime", "cpu_rt_period",
         "cgroup_parent", "storage_opt"),
        (bool, _NO_CGROUP),
    ),
}  # fmt: skip


def check(key: str, value: object) -> None:
    """For a key that nothing else has taken. Raises ValueError, with the reason, unless it can be passed over."""
    if key in HARMLESS:
        return
    if key not in _REFUSED:
        raise ValueError("Compose has no such key")
    matters, reason = _REFUSED[key]
    if matters(value):
        raise ValueError(reason)
