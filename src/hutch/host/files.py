"""Reading and writing whole text files."""

from hutch.contract.errors import ComputerFileTooLargeError, NotTextError
from hutch.contract.files import FileContent, FileWritten, ReadFile, WriteFile
from hutch.contract.limits import MAX_FILE_BYTES
from hutch.contract.text import bounded_text
from hutch.host.link import Done
from hutch.host.registry import handles
from hutch.host.request import Request


@handles("files.read")
async def read(request: Request, asked: ReadFile) -> FileContent:
    link = await request.computer.link()
    _, data = await link.call("file-read", "files.read", {"path": asked.path, "limit": MAX_FILE_BYTES + 1}, Done)
    if len(data) > MAX_FILE_BYTES:
        raise ComputerFileTooLargeError(f"{asked.path} is larger than {MAX_FILE_BYTES} bytes.")
    try:
        return FileContent(asked.path, data.decode())
    except UnicodeDecodeError as error:
        raise NotTextError(f"{asked.path} is not UTF-8 at byte {error.start}.") from None


@handles("files.write")
async def write(request: Request, asked: WriteFile) -> FileWritten:
    data = bounded_text(asked.content)
    link = await request.computer.link()
    await link.call("patch-stage", "files.write", {"path": asked.path}, Done, data)
    return FileWritten(asked.path, len(data))
