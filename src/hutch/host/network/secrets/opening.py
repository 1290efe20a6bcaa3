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
    elif hello.name and hello.name.lower().removesuffix(b".") != host.encode():
        connection.note = "it was not opened, because its TLS name is another host's"
    elif hello.protocols and _HTTP_1.isdisjoint(hello.protocols):
        connection.note = "it was not opened, because its client does not offer HTTP/1.1"
    else:
        await _open(gate, holdings, connection, client, server, is_http=bool(hello.protocols))
        return
    await join(client, server)


async def _meet_server(beneath: Peer, to: Destination) -> Peer | str:
    """Or why it cannot be met."""
    try:
        async with asyncio.timeout(PATIENCE):
            return await Tls(beneath, _to_servers(), to.host).shake_hands(h11.CLIENT)
    except ssl.SSLCertVerificationError as error:
        return f"the host does not trust the certificate of {to} ({error.verify_message.rstrip('.')})"
    except OSError as error:
        return f"the TLS handshake with {to} failed ({getattr(error, 'reason', None) or type(error).__name__})"


async def _open(
    gate: Gate, holdings: Holdings, connection: Connection, outer_client: Peer, outer_server: Peer, is_http: bool
) -> None:
    to = connection.to
    inside = Tls(outer_client, holdings.authority.context(to.host))
    meeting = asyncio.create_task(_meet_server(outer_server, to))
    try:
        await asyncio.sleep(0)  # The server gets its hello first, and works on it meanwhile.
        async with asyncio.timeout(PATIENCE):
            client = await inside.shake_hands(h11.SERVER)
        server = await meeting
    except OSError:
        said = f"a client broke off its TLS handshake for {to}. It may not trust the proxy's authority, $SSL_CERT_FILE"
        gate.fail(connection, said)
        raise
    finally:
        meeting.cancel()
    if isinstance(server, str):
        gate.fail(connection, server)
        async with asyncio.timeout(PATIENCE):
            await client.next()
        await client.decline(Declined(502, server))
    else:
        server.write = holdings.watching(connection, server.write)
        if is_http or (await client_speaks_first(client, server) and _REQUEST_LINE.match(await client.peek(1))):
            await Relay(gate, holdings, connection, client, server).run()
        else:
            await join(client, server)
    await inside.say_goodbye()
