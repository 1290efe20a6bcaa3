"""Compose's `${VARIABLES}`, and the files that set them."""

import io
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import parse_stream

from hutch.client import unlinked

MAX_FILE_BYTES = 1 << 20
_MAX_NESTING = 32
_TOKEN = re.compile(r"\$\$|\$(?P<bare>[A-Za-z_]\w*)|\$\{(?:(?P<name>[A-Za-z_]\w*)(?P<sign>\}|:?[-+?]))?|[{}]", re.ASCII)


def read_bytes(path: Path) -> bytes:
    """`path` is a real one."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file")
        with open(path, "rb", opener=unlinked.opener) as file:
            if len(data := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise ValueError(f"{path} is larger than {MAX_FILE_BYTES} bytes")
        return data
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8") from None


class Variables:
    def __init__(self, values: Mapping[str, str], unset: set[str]) -> None:
        self.values = values
        self.unset = unset
        """Gathers the names that were used with no value and no default."""

    def expand(self, text: str) -> str:
        return self._expand(text, 0, 0, True)[0] if "$" in text else text

    def _expand(self, text: str, at: int, depth: int, is_used: bool) -> tuple[str, int]:
        """Up to the end or, within a `${`, to its `}`. Also returns where to go on. An unused default cannot fail."""
        if depth > _MAX_NESTING:
            raise ValueError(f"variables are nested more than {_MAX_NESTING} deep")
        parts, braces, size = list[str](), 0, 0
        while token := _TOKEN.search(text, at):
            before, at, name = text[at : token.start()], token.end(), token["bare"] or token["name"]
            if token[0] == "}" and depth and not braces:
                return "".join([*parts, before]), at
            if token[0] == "${":
                raise ValueError(f"`{text[token.start() :][:40]}` is no variable. Write `$$` for a dollar sign")
            if not name:
                braces += {"{": 1, "}": -1}.get(token[0], 0)
                value = token[0][0]
            elif token["sign"] in (None, "}"):
                value = self.values.get(name, "")
                if is_used and name not in self.values:
                    self.unset.add(name)
            else:
                value, at = self._choose(name, token["sign"], text, at, depth + 1, is_used)
            parts += [before, value]
            if (size := size + len(value)) > MAX_FILE_BYTES:
                raise ValueError(f"a value grows past {MAX_FILE_BYTES} characters")
        if depth:
            raise ValueError("a `${` is not closed")
        return "".join([*parts, text[at:]]), len(text)

    def _choose(self, name: str, sign: str, text: str, at: int, depth: int, is_used: bool) -> tuple[str, int]:
        is_set = bool(self.values.get(name)) if sign[0] == ":" else name in self.values
        takes_word = is_set == (sign[-1] == "+")
        word, at = self._expand(text, at, depth, is_used and takes_word)
        if takes_word and is_used and sign[-1] == "?":
            raise ValueError(f"the variable {name} is required{f': {word}' if word else ''}")
        return word if takes_word else self.values.get(name, ""), at

    def read_file(self, path: Path, raw: bool = False) -> dict[str, str]:
        """A value may use these variables, and beneath them the file's earlier ones, unless it is in single quotes."""
        text, found = read_text(path), dict[str, str]()
        if raw:
            lines = [line.lstrip().partition("=") for line in text.splitlines()]
            return {name: value for name, equals, value in lines if equals and not name.startswith("#")}
        within = Variables(known := dict(self.values), self.unset)
        size = 0
        for entry in parse_stream(io.StringIO(text)):
            if entry.error:
                raise ValueError(f"{path}, line {entry.original.line}: it is not NAME=value")
            if entry.key and entry.value is not None:
                is_literal = entry.original.string.partition("=")[2].lstrip().startswith("'")
                found[entry.key] = entry.value if is_literal else within.expand(entry.value.replace("\\$", "$$"))
                known[entry.key] = self.values.get(entry.key, found[entry.key])
                if (size := size + len(found[entry.key])) > MAX_FILE_BYTES:
                    raise ValueError(f"{path} grows past {MAX_FILE_BYTES} characters")
            elif entry.key and entry.key in self.values:
                found[entry.key] = self.values[entry.key]
        return found

    def over_files(self, paths: list[Path]) -> "Variables":
        """With those of the files beneath its own."""
        beneath = {name: value for path in paths for name, value in self.read_file(path).items()}
        return Variables({**beneath, **self.values}, self.unset)
