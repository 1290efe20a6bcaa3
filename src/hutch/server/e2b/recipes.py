"""A template's steps as a Dockerfile, and its uploaded archives as that file's context."""

import hashlib
import itertools
import json
import posixpath
import re
import tarfile
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta

from hutch.contract.builds import MAX_CONTEXT_FILES, ContextFile
from hutch.contract.errors import InvalidRequestError
from hutch.contract.shape import User, convert
from hutch.server.e2b.wire import Message

_PIECE_BYTES = 1024 * 1024
_NEWLINE = "E2B_NEWLINE"
"""A build argument, since a Dockerfile cannot spell one."""
_IN_LOGIN_SHELL = '{}exec "$(command -v bash || echo sh)" -l -c "$0$1" sh "$PATH"'
_KEEP_PATH = 'case $PATH in *"$1"*) ;; *) PATH=${PATH%%/usr/local/[sb]*}$1:$PATH ;; esac; shift; '
_IDLE = re.compile(r"(/usr)?(/bin/)?((ba)?sh|python3?|node|sleep \w+|tail -f /dev/null)")
_FURNISH_HOME = "cp -Rn /etc/skel/. ~ 2>/dev/null; :"
_HAND_OVER = (
    "mkdir -p /code /usr/local; find /code /usr/local -type d ! -perm 777 -exec chmod 777 {} +; "
    "find /home/user ! -user user -exec chown -h user: {} +"
)
"""As on E2B, `user` may install into /usr/local, and owns all of its home."""


class Step(Message):
    type: Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
    args: Annotated[list[Annotated[str, Meta(pattern=r"\A[^\x00]*\Z")]], Meta(min_length=1)]
    files_hash: str | None = None
    force: bool | None = None


def does_nothing(start: str | None, ready: str | None) -> bool:
    """An SDK makes a Dockerfile's CMD the start command, with a sleep of 20 s. Many only keep a container alive."""
    return bool(_IDLE.fullmatch((start or "sh").strip()) and re.fullmatch(r"(sleep [\d.]+)?", ready or ""))


def _list(*words: str) -> str:
    return json.dumps(words).replace("<", "\\u003c")


def _literal(text: str) -> str:
    return re.sub(r"""[\\$"']""", r"\\\g<0>", text)


def _fixed_part(pattern: str) -> str:
    """The client has chosen the files. As on E2B, they keep their paths from the last folder with no wildcard."""
    return "/".join(itertools.takewhile(set("*?[{").isdisjoint, pattern.split("/")))


class Recipe:
    def __init__(self, image: str, user: str, workdir: str | None, nonce: str) -> None:
        self.user, self.workdir, self._nonce = user, workdir, nonce
        self.build_args: dict[str, str] = {}
        self.files: dict[str, ContextFile] = {}
        self.steps: list[tuple[str, str]] = []
        """For each line: E2B's name for its step, and a title if the log is to show it."""
        self._lines: list[str] = []
        self._members: dict[str, tuple[tarfile.TarFile, tarfile.TarInfo]] = {}
        self._ready_users, self._step = {"root"}, "base"
        if re.search(r"[\s$\\\"']", image):
            raise InvalidRequestError(f"{image[:200]!r} is not an image's name, such as python:3.12.")
        self._add(f"FROM {image}", f"FROM {image}")
        self._become("user")

    def finish(self) -> str:
        self._step = "finalize"
        self._add("USER root")
        self._add(f"RUN {_list('/bin/sh', '-c', _HAND_OVER)}", "Handing the home to its user")
        self._become(self.user)
        return "\n".join(self._lines)

    def _add(self, line: str, title: str = "") -> None:
        self._lines.append(line)
        self.steps.append((self._step, title))

    def _become(self, user: str) -> None:
        """In a build with `sudo`, a user's first RUN adds the account."""
        self._add(f"USER {_literal(convert(user, User))}")
        if user not in self._ready_users:
            self._ready_users.add(user)
            self._add(f"RUN {_list('/bin/sh', '-c', _FURNISH_HOME)}")

    def _absolute(self, path: str) -> str:
        home = "/root" if self.user == "root" else f"/home/{self.user}"
        return posixpath.join(self.workdir or home, path)

    def apply(self, number: int, step: Step, archive: tarfile.TarFile | None) -> None:
        """It reads the step's archive through, so call it in a thread."""
        self._step, (first, second, *_) = str(number), [*step.args, ""]
        title = " ".join(f"{step.type} {' '.join(step.args)}".split())[:300]
        if step.force and "E2B_FORCED" not in self.build_args:  # Every later RUN has it, so none is in the cache.
            self._argument("E2B_FORCED", self._nonce)
        match step.type:
            case "RUN":
                self._become(second or self.user)
                start = _IN_LOGIN_SHELL.format("" if self.workdir else "cd 2>/dev/null; ")
                self._add(f"RUN {_list('/bin/sh', '-c', start, _KEEP_PATH, first)}", title)
            case "USER":
                self._become(first)
                self.user = first
            case "WORKDIR":
                self._become(self.user)
                self.workdir = posixpath.normpath(posixpath.join(self.workdir or "/", first))
                self._add(f"WORKDIR {self._quoted(self.workdir)}", title)
            case "ENV":
                if len(step.args) % 2 or not all(re.fullmatch(r"[\w.-]+", name) for name in step.args[::2]):
                    raise InvalidRequestError("ENV takes names of variables, each with its value.")
                pairs = zip(step.args[::2], step.args[1::2], strict=True)
                self._add("ENV " + " ".join([f"{name}={self._quoted(value)}" for name, value in pairs]), title)
            case "COPY":
                if not second or archive is None:
                    raise InvalidRequestError("COPY needs a source, a target, and its files uploaded first.")
                self._copy(archive, title, *[*step.args, "", ""][:4])

    def _argument(self, name: str, value: str) -> None:
        if name not in self.build_args:
            self.build_args[name] = value
            self._add(f"ARG {name}")

    def _quoted(self, text: str) -> str:
        """Variables in it are filled in."""
        if "\n" in text:
            self._argument(_NEWLINE, "\n")
        return '"' + re.sub(r'[\\"]', r"\\\g<0>", text).replace("\n", f"${{{_NEWLINE}}}") + '"'

    def _copy(self, archive: tarfile.TarFile, title: str, source: str, target: str, owner: str, mode: str) -> None:
        listed = list(itertools.islice(archive, MAX_CONTEXT_FILES + 1))
        if len(listed) > MAX_CONTEXT_FILES:
            raise InvalidRequestError(f"A build copies {MAX_CONTEXT_FILES} files at most.")
        members = {posixpath.normpath(member.name): member for member in listed}
        top = posixpath.normpath(source if posixpath.normpath(source) in members else _fixed_part(source))
        folder, target = self._step, self._absolute(target)
        self.files[folder] = ContextFile(folder, 0o755)
        if (only := members.get(top)) and not only.isdir():
            name = posixpath.basename(top)
            if only.issym():  # Of a folder, COPY takes a symlink as it is. By itself it would follow it.
                target, name = posixpath.dirname(target) + "/", posixpath.basename(target) or name
            self._take(f"{folder}/{name}", archive, only)
            source = folder if only.issym() else f"{folder}/{name}"
        else:
            source, prefix = folder, "" if top == "." else f"{top}/"
            for path in sorted(path for path in members if path.startswith(prefix) and path != "."):
                self._take(f"{folder}/{path.removeprefix(prefix)}", archive, members[path])
        if not re.fullmatch("[0-7]{0,5}", mode):
            raise InvalidRequestError(f"The mode {mode[:20]!r} is not in octal, such as 0755.")
        flags = f"--chown={_literal(convert(owner or self.user, User))}" + f" --chmod={mode}" * bool(mode)
        self._add(f"COPY {flags} {_list(_literal(source), _literal(target))}", title)

    def _take(self, path: str, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        """The builder refuses a path that leads outside, or through a symlink."""
        if len(self.files) > MAX_CONTEXT_FILES or len(path) > 4096:
            raise InvalidRequestError(f"A build copies {MAX_CONTEXT_FILES} files at most, with paths of 4096 bytes.")
        for above in itertools.accumulate(path.split("/")[:-1], posixpath.join):
            self.files.setdefault(above, ContextFile(above, 0o755))
        described: dict[str, Any] = {"link": member.linkname} if member.issym() else {}
        if member.isreg() or member.islnk():
            self._members[path], digest, size = (archive, member), hashlib.sha256(), 0
            for piece in self.pieces([path]):
                digest.update(piece)
                size += len(piece)
            described = {"size": size, "digest": f"sha256:{digest.hexdigest()}"}
        if described or member.isdir():
            self.files[path] = ContextFile(
                path, member.mode & 0o7777, min(max(int(member.mtime), 0), 2**33), **described
            )

    def pieces(self, paths: Sequence[str]) -> Iterator[bytes]:
        """The content of these files of the context, end to end."""
        for archive, member in (self._members[path] for path in paths):
            content = archive.extractfile(member)
            while content and (piece := content.read(_PIECE_BYTES)):
                yield piece
