"""Whether a container's users are real or faked."""

import contextlib

from hutch.backends.backend import Spec
from hutch.backends.isolation import bubblewrap
from hutch.backends.store import Store
from hutch.contract.computers import Users
from hutch.contract.errors import BackendUnavailableError


def are_wanted(spec: Spec) -> bool:
    """Otherwise it gets one id and no capability, which is the quickest to start and the tightest."""
    return bool(spec.image or spec.plan.real_users or spec.plan.user)


def kind(store: Store, spec: Spec) -> Users:
    """What a new guest would have."""
    with contextlib.suppress(BackendUnavailableError):  # No sandbox starts here, which a start will explain.
        if are_wanted(spec) and bubblewrap.has_real_users(store):
            return "real"
    return "faked"


def require(store: Store, spec: Spec) -> None:
    if spec.plan.real_users and not bubblewrap.has_real_users(store):
        raise BackendUnavailableError(
            f"The plan of {spec.name} has `realUsers`, and a container here can only fake its users. Give the host "
            'subordinate ids (`hutch doctor` says how), or use a VM: `backends=["vm-dev"]`.'
        )
