"""The client's side of TLS. Only a client of an https:// URL imports this, since `ssl` is slow to load."""

import contextlib
import ssl
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hutch.contract.errors import InvalidRequestError

if TYPE_CHECKING:
    from hutch.client.wire import Wire

_RECORD_BYTES = 16_384


def trusting(ca_cert: str | None) -> ssl.SSLContext:
    """The authorities in that file and no others, or else the machine's."""
    try:
        return ssl.create_default_context(cafile=ca_cert)
    except OSError as error:
        cause = "it holds no certificate in PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise InvalidRequestError(f"The authority in {ca_cert} cannot be trusted: {cause}.") from None


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Around a handshake."""
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        raise ConnectionError(
            f"its certificate is not trusted ({error.verify_message.rstrip('.')}). For `hutch serve --tls`, set "
            "HUTCH_CA_CERT or `ca_cert` to a copy of its home's host-ca.pem, and give it the URL's name as --tls-name"
        ) from None
    except ssl.SSLError as error:
        if error.reason not in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            raise
        raise ConnectionError("it does not speak TLS, so its URL may start with http://") from None


class TlsWire:
    """TLS over a blocking wire. One thread may send while another receives, which an `SSLSocket` does not allow."""

    def __init__(self, wire: "Wire", context: ssl.SSLContext, name: str) -> None:
        self._wire = wire
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=name)
        self._state, self._sending = threading.Lock(), threading.Lock()

    async def shake_hands(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                return await self._wire.send(self._outgoing.read())
            except ssl.SSLWantReadError:
                await self._wire.send(self._outgoing.read())
            if not (data := await self._wire.receive()):
                raise ConnectionResetError("the connection was closed")
            self._incoming.write(data)

    async def send(self, data: bytes) -> None:
        with self._sending:
            with self._state:
                rest = memoryview(data)
                while rest:
                    rest = rest[self._tls.write(rest) :]
                records = self._outgoing.read()
            await self._wire.send(records)

    async def receive(self, wanted: int = 0) -> bytes:
        while True:
            pieces = []
            with self._state, contextlib.suppress(ssl.SSLWantReadError):
                while piece := self._tls.read(_RECORD_BYTES):
                    pieces.append(piece)
                return b"".join(pieces)
            if pieces or not (data := await self._wire.receive()):
                return b"".join(pieces)
            with self._state:
                self._incoming.write(data)

    def close(self) -> None:
        self._wire.close()
