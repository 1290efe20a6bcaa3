"""What a sandbox may reach: E2B's rules as an allow list, within what the host's owner allows."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from hutch.contract.errors import InvalidRequestError
from hutch.contract.network import MAX_ALLOW_ENTRIES
from hutch.host.network.policy import Policy
from hutch.server.e2b.wire import Message

_EVERYTHING = ("0.0.0.0/0", "*")
_Entries = Annotated[list[str], Meta(max_length=MAX_ALLOW_ENTRIES)]


class _Transform(Message):
    headers: dict[str, str] = {}


class Rule(Message):
    transform: _Transform = msgspec.field(default_factory=_Transform)


class NetworkRules(Message, omit_defaults=True):
    allow_out: _Entries | None = None
    deny_out: _Entries | None = None
    allow_internet_access: bool | None = msgspec.field(default=None, name="allow_internet_access")
    allow_public_traffic: bool | None = None
    mask_request_host: Annotated[str, Meta(pattern=r"\A[!-~]{1,255}\Z")] | None = None
    rules: dict[str, list[Rule]] | None = None
    egress_proxy: Any = None
    dns_servers: Any = None
    https_ports: Any = None
    expose_localhost_ports: bool | None = None

    def take_rules(self) -> dict[str, list[Rule]]:
        """A header's value may be a secret, so only its name is left to be recorded and shown."""
        taken = self.rules or {}
        self.rules = {
            host: [Rule(transform=_Transform(headers=dict.fromkeys(it.transform.headers, "(hidden)"))) for it in rules]
            for host, rules in taken.items()
        } or None
        return taken

    def check(self) -> None:
        """Refuse what Hutch cannot give."""
        for key, given, advice in (
            ("egressProxy", self.egress_proxy, "Give the host itself an https_proxy"),
            ("dnsServers", self.dns_servers, "The host looks names up as its machine does"),
            ("httpsPorts", self.https_ports, "Serve plain HTTP in the sandbox, and the host adds TLS"),
            ("exposeLocalhostPorts: false", self.expose_localhost_ports is False, "Set `allowPublicTraffic` to false"),
        ):
            if given:
                raise InvalidRequestError(f"Hutch has no `network.{key}`. {advice}.")


def allow_list(rules: NetworkRules, ceiling: Sequence[str]) -> tuple[str, ...]:
    """As on E2B, all is open that is not denied, and `allowOut` wins over `denyOut`."""
    allowed = ["*" if entry in _EVERYTHING else entry for entry in rules.allow_out or ()]
    denied = rules.deny_out or []
    closed = rules.allow_internet_access is False or any(entry in _EVERYTHING for entry in denied)
    if "*" in allowed or not closed:  # Otherwise it is refused, since no entry stands for IPv6's public hosts alone.
        allowed = [entry for entry in allowed if entry != "::/0"]
    if not closed and "*" not in allowed:
        allowed += ["*", *(f"!{entry}" for entry in denied)]
    return tuple(Policy(allowed).within(Policy(ceiling)).allow)
