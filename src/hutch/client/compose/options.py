"""What the caller of `up` decides."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from hutch.client.compose.loading import LoadOptions, listed
from hutch.contract.errors import HutchError, InvalidRequestError


class UpOptions(LoadOptions, total=False):
    allow: Sequence[str] | Mapping[str, Sequence[str]]
    """The allow list of each service that has a way out, or one for each by name. By default, every public host."""
    build_allow: Sequence[str] | None
    """By default, a build has the `allow` of its service."""
    no_cache: bool
    real_users: bool
    backends: Sequence[str]
    labels: Mapping[str, str]
    wait: bool
    """Until every health check has passed. It is true by default."""
    timeout_ms: int | None
    """For waiting on services. Pulls and builds do not count."""
    on_progress: Callable[[str], object] | None


def allowed_to(service: str, options: UpOptions) -> tuple[str, ...]:
    allow = options.get("allow", ("*",))
    return tuple(listed(allow.get(service, ()) if isinstance(allow, Mapping) else allow))


@contextlib.contextmanager
def about(service: str) -> Iterator[None]:
    """Name the service in an error of the block."""
    try:
        yield
    except ValueError as error:
        raise InvalidRequestError(f"The service {service}: {error}.") from None
    except HutchError as error:
        error.message = f"The service {service}: {error.message}"
        error.args = (error.message,)
        raise
