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

from hutch.backends import shortages
from hutch.host.core import descriptors
from hutch.host.network.policy import Address, Destination, Policy, address_of

HOST_NAME = "host.hutch.internal"
"""A Computer's name for the loopback of the host's machine. `localhost` is its own."""
_DIAL_SECONDS = 10
_TURN_SECONDS = 30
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
        needs_port = host == "localhost" or address_of(host)
        self.entry = (str(Destination(host, to.port)) + ("" if to.port else ":PORT")) if needs_port else host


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


async def _addresses(host: str) -> list[Address]:
    return [literal] if (literal := address_of(host)) else await resolve(host)


def _listed(policy: Policy, to: Destination) -> Destination:
    """The first gate, which comes before any look-up."""
    if to.host == HOST_NAME:
        to = Destination("127.0.0.1" if policy.lists("127.0.0.1", to.port) else "localhost", to.port)
    if reason := policy.refuses_host(to):
        raise Refused(reason, to, to.host)
    return to


async def exists(policy: Policy, name: str) -> bool:
    """The answer to a Computer's look-up. Its addresses are judged with each connection, which has a port."""
    to = _listed(policy, Destination(name, 0))
    return bool(name == HOST_NAME or upstream_for(to, "https") or await resolve(name))


async def choose(policy: Policy, to: Destination, scheme: str) -> Route:
    to = _listed(policy, to)
    found = await _addresses(to.host)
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


async def _new_socket(address: Address) -> socket.socket:
    """Wait for a descriptor well clear of the host's reserve, so that its callers too have room left."""
    for _ in range(_TURN_SECONDS * 4):
        try:
            stream = socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
        except OSError as error:
            if not shortages.lacking(error):
                raise
        else:
            if not descriptors.in_reserve(stream.fileno(), times=2):
                return stream
            stream.close()
        await asyncio.sleep(0.25)
    limit = descriptors.limit()
    raise Declined(503, f"the host has too many connections for its limit of {limit} file descriptors (`ulimit -n`)")


async def _connect(
    address: Address, port: int, upstream: Upstream | None
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    tls, name = (_tls_context(), upstream.host) if upstream and upstream.tls else (None, None)
    stream = await _new_socket(address)
    try:
        stream.setblocking(False)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(_DIAL_SECONDS):
            await asyncio.get_running_loop().sock_connect(stream, (str(address), port))
            return await asyncio.open_connection(sock=stream, ssl=tls, server_hostname=name, limit=256 * 1024)
    except BaseException:
        stream.close()
        raise


async def dial(route: Route) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Connect by address, and never by the name again: a second look-up could give another answer."""
    addresses, port = route.addresses, route.to.port
    if upstream := route.upstream:
        addresses, port = await _addresses(upstream.host), upstream.port
    # One of each family comes first, since a machine often has no route for a whole family.
    firsts = {address.version: address for address in reversed(addresses)}.values()
    cause = "no such name"
    for address in sorted(addresses, key=lambda address: address not in firsts)[:_MAX_ADDRESSES]:
        try:
            return await _connect(address, port, upstream)
        except OSError as error:
            cause = "refused" if isinstance(error, ConnectionRefusedError) else type(error).__name__
    raise Declined(502, f"cannot connect to {'the proxy that the host uses' if upstream else route.to} ({cause})")
