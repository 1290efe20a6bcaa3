"""Secrets: values that the proxy puts into a Computer's requests, and that the Computer never sees."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.shape import Empty, HeaderName, Input, Reply, SecretName

MAX_SECRET_LENGTH = 16_384
DEFAULT_SECRET_HEADERS = (
    "Authorization", "X-Api-Key", "Api-Key", "ApiKey", "X-Goog-Api-Key", "X-Auth-Token", "Private-Token",
)  # fmt: skip

HostEntry = Annotated[str, Meta(min_length=1, max_length=261)]
_Label = Annotated[str, Meta(max_length=256)]


def check_header_text(text: str, what: str) -> None:
    """The message never quotes the text."""
    if text != text.strip(" ") or any(char < " " or char == "\x7f" for char in text):
        raise ValueError(f"{what} has a line break, another control character or an outer space, so no header holds it")


def check_header_names(names: Iterable[str]) -> None:
    for name in names:
        if name.lower() in ("host", "content-length", "transfer-encoding", "connection", "upgrade"):
            raise ValueError(f"the header {name} steers the connection, and cannot be changed")


class SetSecret(Input, frozen=True):
    name: SecretName
    value: Annotated[str, Meta(min_length=1, max_length=MAX_SECRET_LENGTH)]
    hosts: Annotated[
        tuple[HostEntry, ...], Meta(max_length=64, description="With none, it goes only where a header rule names it.")
    ]
    headers: Annotated[tuple[HeaderName, ...], Meta(min_length=1, max_length=32)] = DEFAULT_SECRET_HEADERS
    labels: Annotated[dict[_Label, _Label], Meta(max_length=64)] = {}

    def __post_init__(self) -> None:
        check_header_text(self.value, "`value`")
        check_header_names(self.headers)

    def __repr__(self) -> str:
        return f"SetSecret({self.name!r}, ...)"


class SecretInfo(Reply, frozen=True):
    name: str
    hosts: tuple[str, ...]
    headers: tuple[str, ...]
    labels: dict[str, str]
    stand_in: Annotated[str, Meta(description="What a Computer's variable holds. It follows from the name alone.")]
    version: Annotated[int, Meta(description="Counts its values.")]
    created_at: int
    updated_at: int
    has_value: Annotated[bool, Meta(description="False after a restore, since a backup holds no value.")] = True


class SecretList(Reply, frozen=True):
    secrets: list[SecretInfo]


class DeleteSecret(Input, frozen=True):
    name: SecretName


class SecretDeleted(Reply, frozen=True):
    name: str
    deleted: bool


OPERATIONS = (
    Operation(
        "secrets.set", SetSecret, SecretInfo, "Store a secret, or replace it. That holds at once.",
        effect="repeatable", subject="host", access="owner",
    ),
    Operation("secrets.list", Empty, SecretList, "List secrets, without their values.", subject="host", access="owner"),
    Operation(
        "secrets.delete", DeleteSecret, SecretDeleted, "Delete a secret, and close the connections that used it.",
        effect="repeatable", subject="host", destructive=True, access="owner",
    ),
)  # fmt: skip
