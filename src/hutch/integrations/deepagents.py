"""A Computer as a sandbox backend for deepagents."""

import contextlib

from deepagents.backends.composite import CompositeBackend
from deepagents.backends.protocol import (
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
    SandboxBackendProtocol,
)
from deepagents.backends.sandbox import BaseSandbox

from hutch import Computer, contract
from hutch.contract import ORDINARY_BUDGET, Budget, HutchError
from hutch.integrations._commands import Tail, command_or_script

__all__ = ["HutchSandbox"]

_OUTPUT_BYTES = 4 * 1024 * 1024
"""deepagents reads up to 500 KiB of a file as the JSON that a command prints, which can be six times as long."""
_FILE_FAULTS = (
    contract.InvalidRequestError, contract.ComputerFileNotFoundError, contract.ComputerFileConflict,
    contract.ComputerFileTooLargeError, contract.DiskFullError,
)  # fmt: skip
_BY_ERRNO = {
    "ENOENT": "file_not_found", "ENOTDIR": "file_not_found", "EISDIR": "is_directory",
    "EACCES": "permission_denied", "EPERM": "permission_denied", "EROFS": "permission_denied",
}  # fmt: skip


class HutchSandbox(CompositeBackend, SandboxBackendProtocol):
    """Give it to `create_deep_agent(backend=...)`. Its image needs `python3`, which deepagents' file tools run.

    A command runs for as long as the model asks, within `budget`, and for all of that if it does not say.
    """

    def __init__(self, computer: Computer, *, budget: Budget = ORDINARY_BUDGET) -> None:
        # deepagents moves long results and old messages out of the model's context into files. They go under /, which
        # the `host` image cannot write, unless the backend is a composite: only that can name another place.
        super().__init__(_Sandbox(computer, budget), {}, artifacts_root="/root/.deepagents")
        self.computer = computer

    @property
    def id(self) -> str:
        return self.computer.name


class _Sandbox(BaseSandbox):
    def __init__(self, computer: Computer, budget: Budget) -> None:
        self.computer, self._budget = computer, budget

    @property
    def id(self) -> str:
        return self.computer.name

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        text, script = command_or_script(command)
        output, result = Tail(_OUTPUT_BYTES), None
        try:
            timeout_ms = self._budget.timeout(int(timeout * 1000)) if timeout else self._budget.maximum_time_ms
            if script:
                self.computer.files.write_bytes(script, command.encode())
            for event in self.computer.commands.stream(text, shell="auto", timeout_ms=timeout_ms):
                if event.chunk:
                    output.add(event.chunk.data)
                result = event.result
        except contract.InvalidRequestError as error:
            return ExecuteResponse(f"Error: {error.message}", 1)
        if script:
            with contextlib.suppress(HutchError):  # The command may have emptied /tmp.
                self.computer.files.remove(script)
        if not (result and result.output):
            lost = "\n[hutch: the Computer was lost while the command ran, so its outcome is unknown]"
            return ExecuteResponse(output.text() + lost, None, output.cut)
        return ExecuteResponse(output.text(), result.output.exit_code, output.cut)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, "invalid_path")
        try:
            self.computer.files.write_bytes(path, content)
        except _FILE_FAULTS as error:
            return FileUploadResponse(path, _error_name(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, self.computer.files.read_all(path))
        except _FILE_FAULTS as error:
            return FileDownloadResponse(path, error=_error_name(error))


def _error_name(error: HutchError) -> str:
    """deepagents' name for a fault, or else its message."""
    return _BY_ERRNO.get(error.details.get("errno", ""), error.message)
