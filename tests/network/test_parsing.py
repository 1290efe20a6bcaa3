"""The guard before h11's parser. No socket is opened here."""

import h11
import pytest

from hutch.host.network.parsing import guarded_connection
from hutch.host.network.session import _ABSOLUTE

CHUNKED = b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"


def events(data):
    connection = guarded_connection(h11.SERVER)
    connection.receive_data(data)
    return list(iter(connection.next_event, h11.NEED_DATA))


@pytest.mark.parametrize("character", [b"\0", b"\r", b"\v", b"\f"])
@pytest.mark.parametrize("before", [b"GET / HTTP/1.1\r\nA:", CHUNKED + b"0\r\nA:", CHUNKED + b"1;"])
def test_heads_trailers_and_chunk_sizes_are_checked_before_h11_parses_them(before, character):
    with pytest.raises(h11.RemoteProtocolError, match="a control character"):
        events(before + b"   " + character + b"x\r\n\r\n")


def test_bodies_are_not_checked():
    assert events(CHUNKED + b"3\r\n\0\r\v\r\n0\r\n\r\n")[1].data == b"\0\r\v"


def test_a_long_url_with_a_fragment_is_refused_in_one_pass():
    """Trying each place at which its host might end would take hours."""
    assert not _ABSOLUTE.fullmatch(b"http://" + b"a" * 2**21 + b"#")
    for rest in (b"", b"/a?b", b"?b/c"):
        assert _ABSOLUTE.fullmatch(b"http://example.com" + rest).groups() == (b"example.com", rest)
