"""An outcome on its way from a worker. A result that cannot be pickled fails its own item, and no other."""

import dataclasses
import io
import pickle
import traceback
from typing import Any, NamedTuple

import cloudpickle

from hutch.contract import Snapshot
from hutch.fleet._rollouts import Outcome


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
    named: set[str]
    """The ids of the rollout's snapshots that the outcome holds, by their id or their name."""
    snapshots: list[Returned]


def pack(outcome: Outcome[Any, Any], made: list[Snapshot]) -> Packed:
    value, error = outcome.value, outcome.error
    what = f"a {type(value).__name__}" if error is None else "".join(traceback.format_exception_only(error))
    named = {outcome.snapshot.id} if outcome.snapshot else set()
    ids = {word: snapshot.id for snapshot in made for word in (snapshot.id, snapshot.name)}

    class Noticing(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, met: object) -> None:
            if isinstance(met, str) and met in ids:
                named.add(ids[met])

    try:
        (Noticing if made else cloudpickle.Pickler)(file := io.BytesIO()).dump((value, error))
        result = file.getvalue()
    except Exception as fault:
        result = pickle.dumps(_pickling_failure(what, fault))
    return Packed(dataclasses.replace(outcome, item=None, value=None, error=None), what, result, named, [])


def unpack(packed: Packed, item: Any) -> Outcome[Any, Any]:
    try:
        value, error = pickle.loads(packed.result)
    except Exception as fault:
        value, error = _pickling_failure(packed.what, fault)
    return dataclasses.replace(packed.rest, item=item, value=value, error=error)


def _pickling_failure(what: str, fault: Exception) -> tuple[None, BaseException]:
    return None, pickle.PickleError(f"The rollout's result cannot travel from its worker ({fault}). It was {what}")
