"""A tunnel to a host that has a secret or a rule: whether its TLS is opened, and the two handshakes."""

import asyncio
import functools
import re
import ssl

import h11

from hutch.host.network.connections import Connection
from hutch.host.network.peer import PATIENCE, Gate, Peer, client_speaks_first, join
from hutch.host.network.policy import Destination
from hutch.host.network.route import Declined
from hutch.host.network.secrets.grants import ONLY_ON_TLS
from hutch.host.network.secrets.holdings import Holdings
from hutch.host.network.secrets.relay import Relay
from hutch.host.network.secrets.tls import Tls, peek_at_hello

_HTTP_1 = {b"http/1.1", b"http/1.0"}
_REQUEST_LINE = re.compile(rb"[A-Z-]{3,20} (?:/|\* |https?://)")


@functools.cache
def _to_servers() -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    return context


async def carry(gate: Gate, holdings: Holdings, connection: Connection, client: Peer, server: Peer) -> None:
    """Whatever is not HTTP/1 in TLS for this very name, such as ssh or gRPC, is passed on unread."""
    host = connection.to.host
    hello = await peek_at_hello(client) if await client_speaks_first(client, server) else None
    if not hello:
        connection.has_grant = None
        if holdings.rules.at(connection.to):
            connection.note = ONLY_ON_TLS
    elif hello.name and hello.name.lower().removesuffix(b".") != host.encode():
        connection.note = "it was not opened, because its TLS name is another host's"
    elif hello.protocols and _HTTP_1.isdisjoint(hello.protocols):
        connection.note = "it was not opened, because its client does not offer HTTP/1.1"
    else:
        await _open(gate, holdings, connection, client, server, is_http=bool(hello.protocols))
        return
    await join(client, server)


async def _meet_server(outside: Tls, to: Destination) -> Peer | str:
    """Or why it cannot be met."""
    try:
        async with asyncio.timeout(PATIENCE):
            return await outside.shake_hands(h11.CLIENT)
    except ssl.SSLCertVerificationError as error:
        return f"the host does not trust the certificate of {to} ({error.verify_message.rstrip('.')})"
    except OSError as error:
        return f"the TLS handshake with {to} failed ({getattr(error, 'reason', None) or type(error).__name__})"


async def _open(
    gate: Gate, holdings: Holdings, connection: Connection, outer_client: Peer, outer_server: Peer, is_http: bool
) -> None:
    to = connection.to
    inside, outside = Tls(outer_client, holdings.authority.context(to.host)), Tls(outer_server, _to_servers(), to.host)
    meeting = asyncio.create_task(_meet_server(outside, to))
    try:
        await asyncio.sleep(0)  # The server gets its hello first, and works on it meanwhile.
        async with asyncio.timeout(PATIENCE):
            client = await inside.shake_hands(h11.SERVER)
        server = await meeting
    except OSError:
        gate.fail(
            connection,
            f"a client broke off its TLS handshake for {to}. It may not trust the proxy's authority, $SSL_CERT_FILE, "
            "or have begun before the Computer's first rule",
        )
        raise
    finally:
        meeting.cancel()
    if isinstance(server, str):
        gate.fail(connection, server)
        async with asyncio.timeout(PATIENCE):
            await client.next()
        await client.decline(Declined(502, server))
        await inside.say_goodbye()
        return
    server.write = holdings.watching(connection, server.write)
    rest: Peer | None = server
    if is_http or (await client_speaks_first(client, server) and _REQUEST_LINE.match(await client.peek(1))):
        rest = await Relay(gate, holdings, connection, client, server).run()
    if rest:
        await join(_passing_goodbye(client, inside, outside), _passing_goodbye(rest, outside, inside))
    elif not outside.was_cut:
        await inside.say_goodbye()


def _passing_goodbye(peer: Peer, own: Tls, other: Tls) -> Peer:
    """`peer`, whose end reaches the other side as an end, and whose cut as a cut."""

    async def read() -> bytes:
        if not (data := await peer.read()) and not own.was_cut:
            await other.say_goodbye()
        return data

    return Peer(h11.CLIENT, read, peer.write, peer.end)
