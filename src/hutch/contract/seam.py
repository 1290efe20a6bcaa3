"""What trusted code may hand to an invocation, and a request body never may."""

from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta

from hutch.contract.errors import InvalidRequestError
from hutch.contract.limits import DEFAULT_TIMEOUT_MS, MAX_STDIN_BYTES, ORDINARY_BUDGET_MS, OWNER_BUDGET_MS
from hutch.contract.shape import Input, Reply, check_env

T = TypeVar("T")

CloseReason = Literal["refused_start", "native_exit", "unknown", "reconstructed"]
Liveness = Literal["running", "exited", "uncertain"]


class Budget(Input, frozen=True):
    """The longest that a principal's command may run."""

    maximum_time_ms: Annotated[int, Meta(ge=1, le=OWNER_BUDGET_MS)] = ORDINARY_BUDGET_MS

    def timeout(self, asked_ms: int | None) -> int:
        """The time that a command gets when it asks for `asked_ms`."""
        if asked_ms is None:
            return min(DEFAULT_TIMEOUT_MS, self.maximum_time_ms)
        if asked_ms > self.maximum_time_ms:
            raise InvalidRequestError(
                f"`timeoutMs` is {asked_ms} and the budget is {self.maximum_time_ms}. "
                "Ask for less, or start long work as a process."
            )
        return asked_ms


ORDINARY_BUDGET = Budget(ORDINARY_BUDGET_MS)
OWNER_BUDGET = Budget(OWNER_BUDGET_MS)


class Carriage(Input, frozen=True):
    """Variables and stdin for one invocation. They are held in memory only."""

    env: dict[str, str] = {}
    stdin: Annotated[bytes, Meta(max_length=MAX_STDIN_BYTES)] | None = None
    open_stdin: Annotated[bool, Meta(description="Leave stdin open for `commands.input`.")] = False

    def __post_init__(self) -> None:
        check_env(self.env)

    def __repr__(self) -> str:
        return "Carriage(...)"


class Carried(Input, Generic[T], frozen=True):
    """The body of a carriage route."""

    input: T
    carriage: Carriage


class Invocation(Reply, frozen=True):
    """A command or a process, as the hooks see it."""

    id: str
    kind: Literal["exec", "process"]
