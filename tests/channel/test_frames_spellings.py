"""Base64 that ends a line skips the JSON parser. That must never change what the line means."""

import json

import pytest
from channel.binding import BINDING

from hutch.channel.codecs import Codecs
from hutch.channel.envelope import Violation
from hutch.channel.frames import Channel
from hutch.host.computers import link

PAYLOAD, KEY = b"\xff\xff\xff", b',"payload/base64":'


@pytest.fixture(params=[Codecs(), link._CODECS], ids=["guest", "host"])
def read(request):
    def respelled(change):
        sender, receiver = Channel(BINDING), Channel(BINDING, request.param)
        list(receiver.feed(sender.handshake({})))
        line = sender.message("result", "1", "quiesce", PAYLOAD).removesuffix(b"\n")
        return [(message.payload, message.fault) for message in receiver.feed(change(line) + b"\n")]

    return respelled


def test_any_spelling_of_a_frame_is_the_same_frame(read):
    for change in (
        lambda line: line,
        lambda line: line + b"\r",
        lambda line: line.replace(b"////", rb"\/\/\u002f/"),
        lambda line: line.replace(KEY, KEY + b'"AAAA"' + KEY),
        lambda line: json.dumps(json.loads(line), sort_keys=True, separators=",:").encode(),
    ):
        assert read(change) == [(PAYLOAD, None)]


@pytest.mark.parametrize(
    "end", [b'"}', b'"////', b'"////"}"}', b'"// //"}', b'"///"}', b'"////\\"}', b'"////","x":""}']
)
def test_a_line_with_a_broken_end_closes_the_channel(read, end):
    with pytest.raises(Violation):
        read(lambda line: line.partition(KEY)[0] + KEY + end)
