"""Errors: one class for each code, with the HTTP status that carries it."""

from typing import Any, ClassVar


class HutchError(Exception):
    """Base of every error. `details` holds the keys that a reply has besides `code` and `message`."""

    code: str = "internal"
    status: ClassVar[int] = 500

    def __init__(self, message: str, /, **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.details = details

    def to_json(self) -> dict[str, Any]:
        return {"code": self.code, "message": self.message, **self.details}

    @staticmethod
    def from_json(error: dict[str, Any]) -> "HutchError":
        """The inverse of `to_json`. A code from a newer host comes back as a plain HutchError with that code."""
        details = dict(error)
        code, message = str(details.pop("code", "internal")), str(details.pop("message", ""))
        kind = next((kind for kind in HutchError.__subclasses__() if kind.code == code), HutchError)
        made = kind(message, **details)
        made.code = code
        return made


class InvalidRequestError(HutchError):
    """The input is malformed; the message names the field."""

    code, status = "invalid_request", 400


class UnauthorizedError(HutchError):
    """The token is missing, wrong or revoked."""

    code, status = "unauthorized", 401


class ForbiddenError(HutchError):
    """The caller may not do this."""

    code, status = "forbidden", 403


class ComputerPortReservedError(HutchError):
    """The host keeps this port from previews."""

    code, status = "port_reserved", 403


class NotFoundError(HutchError):
    """There is no such route, snapshot, image, terminal, token or admitted port."""

    code, status = "not_found", 404


class ComputerNotFoundError(HutchError):
    """No Computer has this name."""

    code, status = "computer_not_found", 404


class ComputerFileNotFoundError(HutchError):
    """Nothing is at this path."""

    code, status = "file_not_found", 404


class ComputerProcessNotFoundError(HutchError):
    """No process has this id, or its record is no longer kept."""

    code, status = "process_not_found", 404


class ConflictError(HutchError):
    """The present state does not allow this; the message says what is in the way."""

    code, status = "conflict", 409


class RequestConflictError(HutchError):
    """The request id was used before with another input."""

    code, status = "request_conflict", 409


class PlanConflictError(HutchError):
    """The Computer exists with another plan."""

    code, status = "plan_conflict", 409


class ComputerFileConflict(HutchError):
    """The file is not what the caller expected."""

    code, status = "file_conflict", 409


class ComputerPortConflictError(HutchError):
    """Another running process has claimed the port."""

    code, status = "port_conflict", 409


class ComputerFileTooLargeError(HutchError):
    """The content is past the limit of this operation."""

    code, status = "file_too_large", 413


class ComputerFileRangeError(HutchError):
    """The offset is past the end of the file."""

    code, status = "file_range", 416

    @property
    def size(self) -> int:
        return int(self.details["size"])


class NotTextError(HutchError):
    """The file is not UTF-8 text."""

    code, status = "not_text", 422


class EditNoMatchError(HutchError):
    """The old text does not occur in the file."""

    code, status = "edit_no_match", 422


class EditAmbiguousError(HutchError):
    """The old text occurs more than once."""

    code, status = "edit_ambiguous", 422


class BuildFailedError(HutchError):
    """A step of a Dockerfile did not succeed."""

    code, status = "build_failed", 422

    @property
    def line(self) -> int:
        return int(self.details["line"])

    @property
    def exit_code(self) -> int | None:
        """None unless a command of the step came to an end."""
        code: int | None = self.details.get("exitCode")
        return code

    @property
    def output(self) -> str:
        """The end of what the step printed."""
        return str(self.details.get("output", ""))


class ComputerPortLimitError(HutchError):
    """The Computer has as many preview ports as it may."""

    code, status = "port_limit", 429


class ComputerProcessLimitError(HutchError):
    """As many processes, commands or terminals run as may."""

    code, status = "process_limit", 429


class OutcomeUnknownError(HutchError):
    """The operation may or may not have taken effect. Look before you repeat it."""

    code, status = "outcome_unknown", 502


class BackendUnavailableError(HutchError):
    """The backend cannot be started or reached. Nothing was run. With `badPlan`, trying again will not help."""

    code, status = "backend_unavailable", 503


class HostUnavailableError(HutchError):
    """The host cannot be started or reached, or it is stopping."""

    code, status = "host_unavailable", 503


class DiskFullError(HutchError):
    """There is no room for the write. Nothing was changed."""

    code, status = "disk_full", 507


class LedgerDamagedError(HutchError):
    """The home's ledger cannot be read or written."""

    code, status = "ledger_damaged", 500
