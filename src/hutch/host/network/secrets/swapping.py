"""Putting values into a request's headers, and finding the stand-ins that stay. It does no I/O."""

import base64
import binascii
import re
from collections.abc import Iterable, Mapping

from hutch.host.network.route import Declined
from hutch.host.network.secrets.grants import STAND_IN_PREFIX, Grant

_STAND_IN = re.compile(STAND_IN_PREFIX + rb"[0-9a-f]{24}")
_BASIC = re.compile(rb"(?i)basic +([A-Za-z0-9+/]+=*)")
_MOST_SWAPS = 16
"""In one request. A value can be hundreds of times as long as its stand-in."""
_HEAD_BYTES = 4096


def _decoded(credentials: bytes) -> bytes:
    try:
        return base64.b64decode(credentials + b"==")
    except binascii.Error:
        return b""


class Swapped:
    """A request's `headers`, with a grant's values in them."""

    def __init__(self, headers: Iterable[tuple[bytes, bytes]], grant: Grant) -> None:
        self._grant = grant
        self.used = list(grant.in_headers)
        """The names of the secrets."""
        self.encoded: list[bytes] = []
        """Basic credentials that hold one."""
        self._swaps = 0
        kept = [(name, text) for name, text in headers if name.lower() not in grant.headers]
        self.headers = [(name, self._in_header(name.lower(), text)) for name, text in kept]
        self.headers += grant.headers.values()
        if self.used:  # An echo that is compressed could not be blanked.
            self.headers = [header for header in self.headers if header[0].lower() != b"accept-encoding"]
            self.headers.append((b"Accept-Encoding", b"identity"))

    def _in_header(self, header: bytes, text: bytes) -> bytes:
        if basic := _BASIC.fullmatch(text):
            plain = _decoded(basic[1])
            if (swapped := self._in_text(header, plain)) != plain:
                self.encoded.append(credentials := base64.b64encode(swapped))
                return text[: basic.start(1)] + credentials
        return self._in_text(header, text)

    def _in_text(self, header: bytes, text: bytes) -> bytes:
        def swap(match: re.Match[bytes]) -> bytes:
            secret = self._grant.swaps.get(match[0])
            if not secret or header not in secret.headers:
                return match[0]
            self._swaps += 1
            if self._swaps > _MOST_SWAPS:
                raise Declined(400, f"a request may hold {_MOST_SWAPS} stand-ins")
            self.used.append(secret.name)
            return secret.value

        return _STAND_IN.sub(swap, text) if STAND_IN_PREFIX in text else text


def stand_ins_in(data: bytes, names: Mapping[bytes, str]) -> list[str]:
    """Which of these secrets' stand-ins are in bytes on their way out: as they are, or as Basic near the start."""
    texts = [data]
    if data.find(b"Basic ", 0, _HEAD_BYTES) >= 0:
        texts += map(_decoded, _BASIC.findall(data, 0, _HEAD_BYTES))
    return [name for text in texts if STAND_IN_PREFIX in text for stand_in, name in names.items() if stand_in in text]
