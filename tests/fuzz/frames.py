"""Coverage-guided fuzzing of the frame codec. Any exception but Violation is a fault, as is an unchecked payload."""

import contextlib
import hashlib
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["hutch.channel"]):
    from hutch.channel.codecs import Codecs
    from hutch.channel.envelope import Violation
    from hutch.channel.frames import Channel

from hutch.host.computers import link

BINDING = {
    "environment/ref": "e",
    "source/generation-ref": "g",
    "plan/digest": "sha256:" + "a" * 64,
    "image/manifest-digest": "sha256:" + "b" * 64,
    "guest/cid": 3,
    "boot/nonce": "n" * 32,
}


def one(data):
    for channel in (Channel(None, Codecs()), Channel(BINDING, link._CODECS)):
        with contextlib.suppress(Violation):
            for half in (data[: len(data) // 2], data[len(data) // 2 :]):
                for message in channel.feed(half):
                    if message.payload and message.kind != "chunk" and b"\\" not in data:
                        assert hashlib.sha256(message.payload).hexdigest().encode() in data


for kind in ("request", "chunk", "result"):
    sender = Channel(BINDING)
    Path(sys.argv[1], kind).write_bytes(sender.handshake({}) + sender.message(kind, "1", "quiesce", b"body"))
atheris.Setup(sys.argv, one)
atheris.Fuzz()
