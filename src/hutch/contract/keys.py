"""Request ids for callers that keep none of their own, but know each request by another key."""

from typing import Annotated

from msgspec import Meta

from hutch.contract.operation import Operation
from hutch.contract.shape import Input, Reply


class IdentifyRequest(Input, frozen=True):
    key: Annotated[str, Meta(min_length=1, max_length=8192, description="Such as the id of a model's tool call.")]


class RequestIdentity(Reply, frozen=True):
    request_id: str
    expired: Annotated[bool, Meta(description="The key was first seen before the admission window. Do not send it.")]


OPERATIONS = (
    Operation(
        "requests.identify", IdentifyRequest, RequestIdentity,
        "The request id for a key: minted when the key is first seen, and the same for as long as the Computer exists.",
        effect="repeatable",
    ),
)  # fmt: skip
