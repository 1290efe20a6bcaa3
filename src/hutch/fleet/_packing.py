"""An outcome on its way from a worker. A result that cannot be pickled fails its own item, and no other."""

import dataclasses
import pickle
import re
import traceback
from typing import Any, NamedTuple

import cloudpickle

from hutch.fleet._rollouts import Outcome

_SNAPSHOT_ID = re.compile(rb"snapshot_[0-9a-f]{32}")


class Returned(NamedTuple):
    """A snapshot that waits in the scheduler's store."""

    id: str
    name: str | None
    digest: str


class Packed(NamedTuple):
    rest: Outcome[None, None]
    """All but the item, the value and the error."""
    what: str
    """The result, in words."""
    result: bytes
    snapshots: list[Returned]

    def snapshot_ids(self) -> set[str]:
        """Those anywhere in the outcome, also inside a longer text."""
        kept = {self.rest.snapshot.id} if self.rest.snapshot else set()
        return kept | {found.decode() for found in _SNAPSHOT_ID.findall(self.result)}


def pack(outcome: Outcome[Any, Any]) -> Packed:
    value, error = outcome.value, outcome.error
    what = f"a {type(value).__name__}" if error is None else "".join(traceback.format_exception_only(error))
    try:
        result = cloudpickle.dumps((value, error))
    except Exception as fault:
        result = pickle.dumps(_pickling_failure(what, fault))
    return Packed(dataclasses.replace(outcome, item=None, value=None, error=None), what, result, [])


def unpack(packed: Packed, item: Any) -> Outcome[Any, Any]:
    try:
        value, error = pickle.loads(packed.result)
    except Exception as fault:
        value, error = _pickling_failure(packed.what, fault)
    return dataclasses.replace(packed.rest, item=item, value=value, error=error)


def _pickling_failure(what: str, fault: Exception) -> tuple[None, BaseException]:
    return None, pickle.PickleError(f"The rollout's result cannot travel from its worker ({fault}). It was {what}")
