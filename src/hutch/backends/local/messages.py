"""What a host and an attached machine say to each other in text messages. Neither trusts the other."""

import base64
import hashlib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

VERSION = 1
ALIVE_SECONDS = 5
SILENCE_SECONDS = 30
"""After this long with no message, an end treats the connection as lost."""
FAREWELL = "Detached."
"""The reason in the `Dismissed` that answers `Leaving`, when nothing went wrong."""
BEHIND = "Some changes may be only in the folder. To fetch them, attach it again and run a command there."

_Token = Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,64}\Z")]
_Text = Annotated[str, Meta(max_length=4096)]
_Number = Annotated[int, Meta(ge=0, lt=2**32)]


class Message(msgspec.Struct, tag_field="say", tag=str.lower, rename="camel", frozen=True):
    def text(self) -> str:
        return msgspec.json.encode(self).decode()


class Hello(Message, frozen=True):
    """The machine's first message."""

    version: int
    key: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    epoch: _Token
    """Changes when the folder starts afresh, so that its emptiness is not taken for deletions."""
    machine: _Text
    folder: _Text
    confined: bool
    again: bool
    """It is dialling after a cut, and not because its user asked."""


class Welcome(Message, frozen=True):
    """The host has recorded the backend."""


class Order(Message, frozen=True):
    """From the host. After `start` or `connect`, binary messages that begin with `number` are the guest's stream."""

    number: _Number
    do: Literal["start", "connect", "stop"]
    boot: _Token = ""
    """Empty, with `stop`, means whichever guest there is."""


class Answer(Message, frozen=True):
    number: _Number
    outcome: Literal["done", "gone", "failed"]
    said: _Text = ""
    boot: _Token = ""
    image: _Token = ""
    env: Annotated[dict[_Text, Annotated[str, Meta(max_length=16_384)]], Meta(max_length=16)] = {}


class Closed(Message, frozen=True):
    """The stream with this number has ended."""

    number: _Number


class Alive(Message, frozen=True):
    """Sent when there is nothing else to say."""


class Leaving(Message, frozen=True):
    """The machine's user is withdrawing it: the host should stop its guest in good order."""


class Dismissed(Message, frozen=True):
    """The host's last message. The machine must not dial again."""

    reason: _Text


FROM_MACHINE: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Hello | Answer | Closed | Alive | Leaving)
FROM_HOST: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Welcome | Order | Closed | Alive | Dismissed)


def backend_id(key: str) -> str:
    """The id follows from a secret, so knowing an id is not enough to attach as it."""
    return "local-" + base64.b32encode(hashlib.sha256(key.encode()).digest()[:10]).decode().lower()
