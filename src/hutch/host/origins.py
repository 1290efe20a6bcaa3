"""What a Computer's files start from."""

from pathlib import Path
from typing import TYPE_CHECKING

from hutch.backends.backend import Spec
from hutch.contract.computers import Plan
from hutch.contract.errors import NotFoundError
from hutch.host.request import Request

if TYPE_CHECKING:
    from hutch.host.core import Core


def resolve(request: Request, plan: Plan) -> tuple[str | None, str | None]:
    """The image digest and the snapshot id that a new Computer is pinned to."""
    if plan.image != "host" or plan.snapshot:
        raise NotFoundError(f"There is no image or snapshot {plan.snapshot or plan.image!r}.")
    return None, None


def spec(
    core: "Core", name: str, plan: Plan, backend_id: str, folder: Path, image: str | None, base: str | None
) -> Spec:
    return Spec(name, plan, folder)
