"""What all shapes share: their JSON form, the constrained strings, and strict decoding."""

import functools
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta

from hutch.contract.errors import InvalidRequestError
from hutch.contract.limits import MAX_COMMAND_LENGTH, MAX_ENV_BYTES, MAX_PATH_LENGTH

T = TypeVar("T")


def whole(pattern: str) -> str:
    """Anchor a pattern so that it means the same to Python and to JSON Schema: `$` alone lets a last newline pass."""
    return rf"^(?:{pattern})(?![\s\S])"


_NAME = "[a-z0-9][a-z0-9-]{0,62}"
_ACCOUNT = "[A-Za-z0-9_][A-Za-z0-9_.@$-]{0,31}"
_SECRET = "[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_VARIABLE = "[A-Za-z_][A-Za-z0-9_]{0,127}"
_UUID7 = "[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-7[0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12}"
_RULES = {
    whole(_NAME): "a name of 1 to 63 lower-case letters, digits and dashes that does not start with a dash",
    whole(f"container|vm-{_NAME}|local-[a-z2-7]{{16}}"): "a backend id: container, vm-<name> or local-<id>",
    whole(_UUID7): "a UUIDv7",
    whole(r"/[^\x00]*"): "an absolute path with no NUL",
    whole(r"[^\x00]*"): "text with no NUL",
    whole(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"): "a name of 1 to 64 letters, digits, dots, dashes and underscores",
    whole(f"{_ACCOUNT}(?::{_ACCOUNT})?"): "a user's name or number, and perhaps a colon and a group's",
    whole(_SECRET): "a name of 1 to 128 letters, digits, dots, dashes and underscores",
    whole(f"(?:{_VARIABLE}={_SECRET}|{_VARIABLE})"): "a secret's name that can be a variable's, or VARIABLE=NAME",
    whole(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}"): "a header's name",
}
_IS_NAME, _IS_BACKEND, _IS_UUID7, _IS_PATH, _IS_TEXT, _IS_SESSION, _IS_USER, _IS_SECRET, _IS_GIVEN, _IS_HEADER = _RULES

Name = Annotated[str, Meta(pattern=_IS_NAME)]
BackendId = Annotated[str, Meta(pattern=_IS_BACKEND)]
RequestId = Annotated[str, Meta(pattern=_IS_UUID7)]
Path = Annotated[str, Meta(pattern=_IS_PATH, max_length=MAX_PATH_LENGTH)]
CommandText = Annotated[str, Meta(pattern=_IS_TEXT, min_length=1, max_length=MAX_COMMAND_LENGTH)]
SessionName = Annotated[str, Meta(pattern=_IS_SESSION)]
User = Annotated[str, Meta(pattern=_IS_USER)]
SecretName = Annotated[str, Meta(pattern=_IS_SECRET)]
GivenSecret = Annotated[str, Meta(pattern=_IS_GIVEN)]
HeaderName = Annotated[str, Meta(pattern=_IS_HEADER)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Offset = Annotated[int, Meta(ge=0, le=2**53)]


class Input(msgspec.Struct, rename="camel", frozen=True, forbid_unknown_fields=True):
    """What a caller sends. An unknown key is an error."""

    _added: ClassVar[tuple[str, ...]] = ()
    """Its fields that the first release did not have. Those of its bases count too."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        inherited = (name for base in cls.__mro__ for name in vars(base).get("_added", ()))
        cls._added = tuple(dict.fromkeys(inherited))


class AsUser(Input, frozen=True, kw_only=True):
    """The input of something that is done as a user."""

    _added: ClassVar[tuple[str, ...]] = ("user",)
    user: Annotated[User, Meta(description="A name or a uid. Default: the plan's `user`, or else root.")] | None = None


class Reply(msgspec.Struct, rename="camel", frozen=True):
    """What a host answers. Unknown keys are passed over, so a client outlives additions."""


class Empty(Input, frozen=True):
    """The input of an operation that takes none."""


_fields = functools.cache(msgspec.structs.fields)


def _invalid(error: Exception) -> InvalidRequestError:
    message = str(error)
    for pattern, rule in _RULES.items():
        message = message.replace(f"`str` matching regex {pattern!r}", rule)
    if message == "Input data was truncated":
        message = "The JSON ends early, or has half of a surrogate pair"
    return InvalidRequestError(f"{message[:1000]}. Correct the request and send it again.")


def decode(body: bytes, shape: type[T]) -> T:
    """Read a JSON body as `shape`, or raise `invalid_request` naming the field."""
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _invalid(error) from None


def convert(value: Any, shape: type[T], *, from_text: bool = False) -> T:
    """Like `decode`, for Python values. `from_text` reads numbers and booleans as a URL spells them."""
    try:
        return msgspec.convert(value, shape, strict=not from_text)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise _invalid(error) from None


def encode(value: Any) -> bytes:
    """The JSON of a shape or of plain values."""
    try:
        return msgspec.json.encode(value)
    except (TypeError, UnicodeError, OverflowError, RecursionError) as error:
        raise _invalid(error) from None


def without_added(value: Any, *, even_if_set: bool = False) -> Any:
    """An input to encode as the first release did: without the later fields that have their defaults.

    So a digest that the release stored still matches, and a host of the release takes a request that needs nothing new.
    """
    if not (isinstance(value, Input) and value._added):
        return value
    kept = {}
    for field in _fields(type(value)):
        given = getattr(value, field.name)
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        if field.name not in value._added or (given != default and not even_if_set):
            kept[field.encode_name] = given
    return kept


def checked(value: T) -> T:
    """A shape that Python code built, held to the same rules as one from JSON. Bytes must not pass for text."""
    try:
        plain = msgspec.to_builtins(value, builtin_types=(bytes, bytearray, memoryview))
    except (TypeError, RecursionError) as error:
        raise _invalid(error) from None
    return convert(plain, type(value))


def keeping_env(argv: list[str], env: dict[str, str]) -> list[str]:
    """For a program that `sh` starts, since that drops variables with names such as `discovery.type`."""
    odd = [f"{name}={value}" for name, value in env.items() if not (name.isascii() and name.isidentifier())]
    return ["env", "--", *odd, *argv] if odd else argv


def check_env(env: dict[str, str]) -> None:
    """Refuse variables that no process could be given. The message never quotes a value: it may be a secret."""
    for name, value in env.items():
        if not name or "=" in name or "\0" in name or "\0" in value:
            raise ValueError(f"`env` entry {name[:64]!r} has an empty name, a `=` in its name, or a NUL")
    if sum(len(f"{name}={value}\0".encode()) for name, value in env.items()) > MAX_ENV_BYTES:
        raise ValueError(f"`env` is larger than {MAX_ENV_BYTES} bytes")
