"""From a destination to a connection: look it up, check it, and dial what was checked, or the host's own proxy."""

import asyncio
import base64
import contextlib
import functools
import ipaddress
import socket
import ssl
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hutch.host.network.policy import Address, Destination, Policy, address_of

_DIAL_SECONDS = 10
_MAX_ADDRESSES = 4
_tls_context = functools.cache(ssl.create_default_context)
_resolvers = ThreadPoolExecutor(32, "hutch-resolver")
"""Not the loop's own few threads, which start and stop guests: a slow name server would hold up every Computer."""


class Declined(Exception):
    """The proxy answers by itself, with this status and this reason."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Refused(Declined):
    """The list does not allow it. With `entry` on the list it would get further."""

    def __init__(self, reason: str, to: Destination, host: str) -> None:
        super().__init__(403, reason)
        self.to = to
        # With no port, an address on the host's side would open every service that listens there.
        self.entry = str(Destination(host, to.port)) if host == "localhost" or address_of(host) else host


class Upstream(NamedTuple):
    """The proxy that the host itself has to use."""

    host: str
    port: int
    tls: bool
    headers: list[tuple[bytes, bytes]]


class Route(NamedTuple):
    to: Destination
    addresses: list[Address]
    """Those that passed. Empty if only the upstream proxy can look the name up."""
    upstream: Upstream | None

    def allowed_by(self, policy: Policy) -> bool:
        refusals = (policy.refuses_address(self.to, address) for address in self.addresses)
        return not policy.refuses_host(self.to) and not any(refusals)


def _is_in_a_range(to: Destination, no_proxy: str) -> bool:
    """urllib knows no ranges. As in curl, they hold for a destination that is an address, and no name is looked up."""
    if address := address_of(to.host):
        for entry in no_proxy.replace(",", " ").split():
            with contextlib.suppress(ValueError):
                if address in ipaddress.ip_network(entry, strict=False):
                    return True
    return False


def upstream_for(to: Destination, scheme: str) -> Upstream | None:
    """As the host's `https_proxy`, `http_proxy`, `all_proxy` and `no_proxy` say."""
    proxies = urllib.request.getproxies()
    if not (url := proxies.get(scheme) or proxies.get("all")) or urllib.request.proxy_bypass(str(to)):
        return None
    if _is_in_a_range(to, proxies.get("no", "")):
        return None
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname:
            secret = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            headers = [(b"Proxy-Authorization", b"Basic " + base64.b64encode(secret))] if parts.username else []
            tls = parts.scheme == "https"
            return Upstream(parts.hostname, parts.port or (443 if tls else 80), tls, headers)
    # The URL may hold a password, so it is not quoted.
    raise Declined(502, f"the host's own {scheme}_proxy is not an http:// or https:// URL")


async def resolve(name: str) -> list[Address]:
    with contextlib.suppress(OSError):  # A timeout is one too.
        async with asyncio.timeout(_DIAL_SECONDS):
            found = await asyncio.wrap_future(
                _resolvers.submit(socket.getaddrinfo, name, None, type=socket.SOCK_STREAM)
            )
        return list(dict.fromkeys(address for entry in found if (address := address_of(str(entry[4][0])))))
    return []


async def choose(policy: Policy, to: Destination, scheme: str) -> Route:
    if reason := policy.refuses_host(to):
        raise Refused(reason, to, to.host)
    found = [literal] if (literal := address_of(to.host)) else await resolve(to.host)
    passed = [address for address in found if not policy.refuses_address(to, address)]
    # To another proxy, a loopback address would mean another machine.
    upstream = None if any(address.is_loopback for address in passed) else upstream_for(to, scheme)
    if upstream or not passed:  # A proxy picks the address itself, so all of them must pass.
        for address in found:
            if reason := policy.refuses_address(to, address):
                raise Refused(reason, to, str(address))
    if not found and not upstream:
        raise Declined(502, f"the host cannot find the name {to.host}")
    return Route(to, passed, upstream)


async def dial(route: Route) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Connect by address, and never by the name again: a second look-up could give another answer."""
    if upstream := route.upstream:
        choices = [(upstream.host, upstream.port)]
    else:
        # One of each family comes first, since a machine often has no route for a whole family.
        firsts = {address.version: address for address in reversed(route.addresses)}.values()
        ordered = sorted(route.addresses, key=lambda address: address not in firsts)
        choices = [(str(address), route.to.port) for address in ordered[:_MAX_ADDRESSES]]
    tls = _tls_context() if upstream and upstream.tls else None
    cause = ""
    for host, port in choices:
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                return await asyncio.open_connection(host, port, ssl=tls, limit=256 * 1024)
        except OSError as error:
            cause = "refused" if isinstance(error, ConnectionRefusedError) else type(error).__name__
    raise Declined(502, f"cannot connect to {'the proxy that the host uses' if upstream else route.to} ({cause})")
