"""Base64 that ends a line skips the JSON parser. That must never change what the line means."""

import json

import pytest
from channel.binding import BINDING

from hutch.channel.codecs import Codecs
from hutch.channel.envelope import Violation
from hutch.channel.frames import DEADLINE_SECONDS, Channel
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


def _outcome(receiver, line):
    try:
        return [[getattr(message, name) for name in message.__slots__] for message in receiver.feed(line)]
    except Violation as violation:
        return str(violation)


@pytest.mark.parametrize("codecs", [Codecs(), link._CODECS], ids=["guest", "host"])
@pytest.mark.parametrize("kind", ["request", "result", "error"])
@pytest.mark.parametrize("payload", [PAYLOAD, b""])
def test_a_line_in_our_own_spelling_is_judged_as_the_parser_would_judge_it(codecs, kind, payload):
    """A receiver knows that spelling once it has sent its handshake. Each byte is changed, dropped or doubled."""
    sender = Channel(BINDING)
    greeting, line = sender.handshake({}), sender.message(kind, "12", "quiesce", payload)

    def receiver(greets, clock=lambda: 0.0):
        channel = Channel(None, codecs, clock)
        list(channel.feed(greeting))
        if greets:
            channel.handshake({})
        return channel

    assert receiver(True)._recognize(line[:-1]).payload == payload
    lines = [line + line, line.replace(b'"12"', b'"%b"' % (b"1" * 257)), line[line.index(b',"frame/kind"') :]]
    for at in range(len(line) - 1):
        for instead in (b"", line[at : at + 1] * 2, b"0", b"9", b'"', b"\\", b" ", b"\0", b"\xff"):
            lines.append(line[:at] + instead + line[at + 1 :])
    for changed in lines:
        assert _outcome(receiver(True), changed) == _outcome(receiver(False), changed), changed
    now = 0
    late = receiver(True, lambda: now)
    now = DEADLINE_SECONDS + 60
    assert [message.fault for message in late.feed(line)] == ["late" if kind == "request" else None]
