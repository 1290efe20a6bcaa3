"""Reading the text of a compose file's values: switches, sizes, durations, commands and ports."""

import contextlib
import re
import shlex
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from hutch.contract.services import StopSignal

T = TypeVar("T")

_NUMBER = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_UNIT_MS = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}
_SIGNALS: dict[str, StopSignal] = {
    "1": "SIGHUP", "2": "SIGINT", "3": "SIGQUIT", "9": "SIGKILL", "10": "SIGUSR1", "12": "SIGUSR2", "15": "SIGTERM",
    "28": "SIGWINCH", "30": "SIGPWR",
}  # fmt: skip
_SPAN = f"{_NUMBER}({'|'.join(_UNIT_MS)})"


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    """Say where a ValueError of the block comes from."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def shaped(value: object, shape: type[T] | Any) -> T:
    """Raises a ValueError that says what was expected."""
    try:
        found: T = msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
    return found


def text(value: object) -> str:
    return shaped(value, str | None) or ""


def texts(value: object) -> list[str]:
    """A list, or one text in place of it."""
    return [value] if isinstance(value, str) else shaped(value or [], list[str])


def entries(value: object) -> list[Any]:
    """A list whose items each have a short form, which is text, and a long one."""
    return [value] if isinstance(value, str) else shaped(value or [], list[str | dict[str, Any]])


def mapping(value: object) -> dict[str, Any]:
    return shaped(value or {}, dict[str, Any])


def switch(value: object) -> bool:
    if (word := text(value).lower()) not in ("true", "yes", "on", "y", "false", "no", "off", "n", ""):
        raise ValueError(f"{word[:40]!r} is neither true nor false")
    return word in ("true", "yes", "on", "y")


def integer(value: object) -> int:
    return shaped(value or 0, int)


def mode(value: object) -> int:
    """As YAML has it: octal after a zero, and otherwise decimal."""
    word = text(value)
    if not 0 <= (found := int(word, 8 if word.startswith("0") else 10)) <= 0o7777:
        raise ValueError(f"{word[:40]!r} is not a mode such as 0644")
    return found


def capabilities(value: object) -> set[str]:
    return {name.upper().removeprefix("CAP_") for name in texts(value)}


def size(value: object) -> int:
    """In bytes. Empty is 0."""
    if not (found := re.fullmatch(f"{_NUMBER} ?([kmgtp]?)i?b?", (text(value) or "0").lower())):
        raise ValueError(f"{text(value)[:40]!r} is not a size such as 512m or 2gb")
    return int(float(found[1]) * 1024 ** "bkmgtp".index(found[2] or "b"))


def milliseconds(value: object) -> int:
    if not re.fullmatch(f"0?|(?:{_SPAN}){{1,8}}", text(value)):
        raise ValueError(f"{text(value)[:40]!r} is not a duration such as 500ms or 1m30s")
    return round(sum(float(number) * _UNIT_MS[unit] for number, unit in re.findall(_SPAN, text(value))))


def words(value: object) -> list[str] | None:
    """A command. Text is split as a shell would split it, and no shell runs it."""
    return shlex.split(value) if isinstance(value, str) else shaped(value, list[str] | None)


def stop_signal(given: str) -> StopSignal | None:
    """By its name or by Linux's number. None for one that Hutch does not send."""
    name = f"SIG{given.upper().removeprefix('SIG')}"
    return next((each for number, each in _SIGNALS.items() if given == number or name == each), None)


def port_range(value: object) -> range:
    found = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", text(value))
    if not found or not int(found[1]) <= int(found[2] or found[1]) <= 65535:
        raise ValueError(f"{text(value)[:40]!r} is neither a port nor a range of ports")
    return range(int(found[1]), int(found[2] or found[1]) + 1)
