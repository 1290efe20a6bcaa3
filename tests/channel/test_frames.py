import base64
import json

import pytest
from channel.binding import BINDING
from hypothesis import given
from hypothesis import strategies as st

from hutch.channel import codecs, envelope
from hutch.channel.envelope import Violation
from hutch.channel.frames import DEADLINE_SECONDS, Channel
from hutch.host.computers import link

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda v: st.lists(v) | st.dictionaries(st.text(), v),
    max_leaves=8,
)


def pair(clock=lambda: 0.0):
    """A host's end and a guest's, after the host's handshake."""
    host, guest = Channel(BINDING, link._CODECS), Channel(None, clock=clock)
    assert [message.kind for message in guest.feed(host.handshake({}))] == ["handshake"]
    return host, guest


def changed(line, **keys):
    return json.dumps(json.loads(line) | keys).encode() + b"\n"


def request(host, payload=b"body"):
    return host.message("request", "1", "quiesce", payload)


@given(
    st.lists(st.tuples(st.sampled_from(["request", "chunk"]), st.binary(max_size=40), st.sampled_from([1, 1, 5000]))),
    st.integers(1, 200_000),
    st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1, max_size=256),
)
def test_messages_arrive_whole_however_the_bytes_are_cut(messages, size, operation):
    host, guest = pair()
    sent = [(kind, data * times) for kind, data, times in messages[:4]]
    wire = b"".join(host.message(kind, operation, "file-read", payload) for kind, payload in sent)
    size = max(size, len(wire) // 500)
    got = [message for start in range(0, len(wire), size) for message in guest.feed(wire[start : start + size])]
    assert [(m.kind, m.payload, m.operation, m.fault) for m in got] == [(*one, operation, None) for one in sent]


@given(st.sampled_from(sorted(json.loads(request(pair()[0])))), JSON)
def test_no_value_of_any_key_delivers_another_payload_or_crashes(key, value):
    host, guest = pair()
    try:
        messages = list(guest.feed(changed(request(host), **{key: value})))
    except Violation:
        return
    assert [(message.payload, bool(message.fault)) for message in messages] in ([(b"body", False)], [(b"", True)])


@given(JSON)
def test_the_guests_json_agrees_with_the_standard_librarys(value):
    assert json.loads(codecs.dumps(value)) == value == codecs.loads(json.dumps(value).encode())


@pytest.mark.parametrize("key", BINDING)
def test_a_stale_nonce_or_any_other_wrong_binding_closes_the_channel(key):
    host, guest = pair()
    wrong = BINDING[key] + 1 if key == "guest/cid" else BINDING[key][:-1] + "c"
    with pytest.raises(Violation, match="binding"):
        list(guest.feed(changed(request(host), **{key: wrong})))


def test_a_replayed_or_skipped_sequence_closes_the_channel():
    host, guest = pair()
    line = request(host)
    with pytest.raises(Violation, match="sequence"):
        list(guest.feed(line + line))
    host, guest = pair()
    request(host)
    with pytest.raises(Violation, match="sequence"):
        list(guest.feed(request(host)))


def test_a_wrong_digest_spoils_one_request():
    host, guest = pair()
    forged = changed(request(host), **{"payload/base64": base64.b64encode(b"evil").decode()})
    got = [(message.fault, message.payload) for message in guest.feed(forged + request(host))]
    assert got == [("corrupt", b""), (None, b"body")]


def test_a_late_request_is_refused_by_the_senders_clock():
    now = [0.0]
    host, guest = pair(lambda: now[0])
    now[0] = DEADLINE_SECONDS + 60
    assert [(message.fault, message.payload) for message in guest.feed(request(host))] == [("late", b"")]


@pytest.mark.parametrize("skew", [-86_400, 86_400])
def test_clocks_may_differ(skew):
    host, guest = Channel(BINDING), Channel(None)
    host._own_epoch += skew
    assert [message.fault for message in guest.feed(host.handshake({}) + request(host))] == [None, None]


def test_a_partial_transfer_delivers_nothing():
    host, guest = pair()
    first, _, last = host.message("chunk", "1", "patch-stage", bytes(150_000)).splitlines(keepends=True)
    got = list(guest.feed(first + changed(last, sequence=2)))
    assert {(message.fault, message.payload) for message in got} == {("partial", b"")}


@pytest.mark.parametrize(
    "line",
    [b"\n", b"[]\n", b"{\n", b"\xff\n", b"[" * 100_000 + b"\n", b" " * (envelope.MAX_LINE_BYTES + 1)],
    ids=range(6),
)
def test_a_malformed_or_endless_line_closes_the_channel(line):
    for end in (Channel(BINDING), Channel(BINDING, link._CODECS)):
        with pytest.raises(Violation):
            list(end.feed(line))


def test_the_largest_payload_fits_and_no_larger():
    host, guest = pair()
    assert len(next(guest.feed(request(host, bytes(2**20)))).payload) == 2**20
    with pytest.raises(ValueError, match="do not fit"):
        request(host, bytes(2**20 + 1))
