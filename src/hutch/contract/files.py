"""Files inside a Computer."""

from hutch.contract.operation import Operation
from hutch.contract.shape import Input, Path, Reply


class ReadFile(Input, frozen=True):
    path: Path


class FileContent(Reply, frozen=True):
    path: str
    content: str


class WriteFile(Input, frozen=True):
    path: Path
    content: str


class FileWritten(Reply, frozen=True):
    path: str
    bytes: int


OPERATIONS = (
    Operation("files.read", ReadFile, FileContent, "Read a whole UTF-8 file of up to 128 KiB.", tool="read"),
    Operation(
        "files.write", WriteFile, FileWritten, "Create or overwrite a file with up to 128 KiB. Makes missing folders.",
        effect="repeatable", tool="write", destructive=True,
    ),
)  # fmt: skip
