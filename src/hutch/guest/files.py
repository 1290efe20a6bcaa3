"""Reading and writing files."""

from __future__ import annotations

import os
import stat

from hutch.guest.calls import Refused, threaded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hutch.guest.calls import Call, Handler, Header


def read(call: Call) -> tuple[Header, bytes]:
    path = call.header["path"]
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise Refused("invalid_request", f"{path} is not a regular file.")
        with open(path, "rb") as file:
            return {"size": os.fstat(file.fileno()).st_size}, file.read(call.header["limit"])
    except (FileNotFoundError, NotADirectoryError):
        raise Refused("file_not_found", f"{path} does not exist. List its folder to see what does.") from None


def write(call: Call) -> Header:
    path = os.path.realpath(call.header["path"])
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    staged = f"{folder}/.hutch-{os.urandom(8).hex()}"
    with open(staged, "xb") as file:
        file.write(call.body)
        file.flush()
        if os.path.exists(path):
            os.fchmod(file.fileno(), stat.S_IMODE(os.stat(path).st_mode))
        os.fsync(file.fileno())
    os.rename(staged, path)
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
    return {}


HANDLERS: dict[str, Handler] = {"read": threaded(read), "write": threaded(write)}
