"""Reading a Dockerfile into the stages that a build needs. What cannot be built is refused here, before any step."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from e2b_dockerfile_utils import DockerfileInstruction as Instruction
from e2b_dockerfile_utils import DockerfileSyntaxError, ShellLex, parse_dockerfile_ast

from hutch.contract.errors import InvalidRequestError

_FLAGS = {
    "FROM": {"platform"},
    "RUN": {"mount", "network"},
    "COPY": {"from", "chown", "chmod", "link"},
    "ADD": {"chown", "chmod", "link"},
    "HEALTHCHECK": {"interval", "timeout", "start-period", "start-interval", "retries"},
}
_MOUNT_KEYS = {
    "cache": {"type", "id", "target", "dst", "destination", "mode", "uid", "gid", "sharing", "ro", "readonly", "rw"},
    "secret": {"type", "id", "target", "dst", "destination", "mode", "uid", "gid", "required", "env"},
}
_SYNTAX = re.compile(r"\A(?:#.*\n)*?#\s*syntax\s*=\s*(\S+)", re.IGNORECASE)
_REMOTE = re.compile(r"[a-z+]+://|git@", re.IGNORECASE)
_MOST_INSTRUCTIONS = 5000


@dataclass(eq=False)
class Stage:
    start: Instruction
    name: str | None
    instructions: list[Instruction] = field(default_factory=list)
    base: "Stage | str" = ""
    """An earlier stage, or an image's reference."""
    sources: "dict[int, Stage | str]" = field(default_factory=dict)
    """The same for each COPY --from, by its line."""


@dataclass
class Dockerfile:
    stages: list[Stage]
    """Those that the last one needs, in order."""
    escape: str
    arguments: dict[str, str]
    """The values of the ARGs before the first FROM, and of those that every build has."""


@contextlib.contextmanager
def at(instruction: Instruction) -> Iterator[None]:
    """Blame a ValueError on this line."""
    try:
        yield
    except ValueError as error:
        raise refusal(instruction.start_line, str(error)) from None


def refusal(line: int, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"Line {line} of the Dockerfile: {reason[:1000].removesuffix('.')}.", line=line)


def unsupported(what: str, advice: str = "") -> ValueError:
    return ValueError(f"{what} is not supported. {advice}".strip())


def flags(instruction: Instruction, name: str) -> list[str]:
    """The values of one flag, as they are written."""
    return [value for key, _, value in (flag.partition("=") for flag in instruction.flags) if key == f"--{name}"]


def mount_options(text: str) -> dict[str, str]:
    options = {
        key.lower(): value if equals else "true" for key, equals, value in (o.partition("=") for o in text.split(","))
    }
    if (kind := options.get("type", "bind")) not in _MOUNT_KEYS:
        raise unsupported(f"RUN --mount=type={kind}", "Cache and secret mounts are. COPY the files in first.")
    if strange := options.keys() - _MOUNT_KEYS[kind]:
        raise unsupported(f"`{min(strange)}` in RUN --mount=type={kind}")
    return options


def check_local(source: str) -> None:
    if _REMOTE.match(source):
        raise unsupported("ADD of a URL or a repository", "Fetch it with RUN.")


def _check(instruction: Instruction) -> None:
    name = instruction.name
    if name == "ONBUILD":
        raise unsupported("ONBUILD")
    for key in (flag.partition("=")[0] for flag in instruction.flags):
        if key.removeprefix("--") not in _FLAGS.get(name, ()):
            raise unsupported(f"{name} {key}")
    for text in flags(instruction, "mount"):
        mount_options(text)
    for network in set(flags(instruction, "network")) - {"default", "none"}:
        raise unsupported(f"RUN --network={network}", "Allow the hosts that it needs.")
    for source in instruction.args[:-1] if name == "ADD" else ():
        check_local(source.strip("\"'"))
    if len(instruction.args) < {"COPY": 2, "ADD": 2, "CMD": 0, "ENTRYPOINT": 0}.get(name, 1):
        raise ValueError(f"{name} needs {'a source and a target' if name in ('COPY', 'ADD') else 'an argument'}")
    if "\0" in "".join([*instruction.args, *(heredoc.content for heredoc in instruction.heredocs)]):
        raise ValueError("it has a NUL")


def parse(text: str) -> tuple[list[Instruction], str]:
    """The instructions, and the character that escapes."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if (syntax := _SYNTAX.match(text)) and not re.search("(^|/)docker/dockerfile", syntax[1]):
        raise refusal(syntax[0].count("\n") + 1, str(unsupported(f"The syntax {syntax[1]}")))
    try:
        tree = parse_dockerfile_ast(text)
    except DockerfileSyntaxError as error:
        raise refusal(error.line or 1, str(error).partition(": ")[2]) from None
    except RecursionError:
        raise refusal(1, "some line is nested too deeply") from None
    if len(tree.instructions) > _MOST_INSTRUCTIONS:
        raise refusal(
            tree.instructions[_MOST_INSTRUCTIONS].start_line, f"there are over {_MOST_INSTRUCTIONS} instructions"
        )
    return tree.instructions, tree.escape_token


def read_changes(changes: list[str]) -> list[Instruction]:
    """Those of a commit, which may only alter settings."""
    instructions, _ = parse("\n".join(changes))
    for instruction in instructions:
        with at(instruction):
            if instruction.name in ("FROM", "RUN", "COPY", "ADD"):
                raise unsupported(f"{instruction.name} in a commit's changes")
            _check(instruction)
    return instructions


def expand(word: str, escape: str, variables: Mapping[str, str]) -> str:
    return ShellLex(escape, env=variables, skip_unset_env=False).process_word(word)


def read(text: str, build_args: Mapping[str, str], target: str | None, architecture: str) -> Dockerfile:
    instructions, escape = parse(text)
    platform = {"PLATFORM": f"linux/{architecture}", "OS": "linux", "ARCH": architecture, "VARIANT": ""}
    arguments = {side + key: value for side in ("BUILD", "TARGET") for key, value in platform.items()}
    stages: list[Stage] = []
    for instruction in instructions:
        with at(instruction):
            if instruction.name == "FROM":
                stages.append(Stage(instruction, _stage_name(instruction)))
            elif stages:
                stages[-1].instructions.append(instruction)
            elif instruction.name != "ARG":
                raise ValueError(f"{instruction.name} comes before any FROM")
            else:
                for name, equals, default in (word.partition("=") for word in instruction.args):
                    if name in build_args or equals:
                        arguments[name] = build_args[name] if name in build_args else expand(default, escape, arguments)
    if not stages:
        raise refusal(1, "it has no FROM")
    if not (last := next((stage for stage in reversed(stages) if not target or stage.name == target.lower()), None)):
        names = ", ".join(stage.name for stage in stages if stage.name) or "none"
        raise InvalidRequestError(
            f"The Dockerfile has no stage {target!r} to be the target. Its named ones are: {names}."
        )
    dockerfile, needed = Dockerfile([], escape, arguments), {last}
    for number, stage in reversed(list(enumerate(stages))):
        if stage in needed:
            _link(dockerfile, stage, stages[:number], stages[number:])
            needed |= {each for each in (stage.base, *stage.sources.values()) if isinstance(each, Stage)}
            dockerfile.stages.insert(0, stage)
    return dockerfile


def _stage_name(start: Instruction) -> str | None:
    if len(start.args) == 3 and start.args[1].upper() == "AS":
        return start.args[2].lower()
    if len(start.args) != 1:
        raise ValueError("FROM takes an image, and perhaps AS and a name")
    return None


def _link(dockerfile: Dockerfile, stage: Stage, earlier: list[Stage], later: list[Stage]) -> None:
    """Check a stage, and find what it is made from."""

    def find(word: str) -> Stage | str:
        if not (name := expand(word, dockerfile.escape, dockerfile.arguments)):
            raise ValueError(f"{word or 'the name'} is empty. Give its ARG a value")
        return next((each for each in reversed(earlier) if each.name == name.lower()), name)

    with at(stage.start):
        _check(stage.start)
        stage.base, own = find(stage.start.args[0]), dockerfile.arguments["BUILDPLATFORM"]
        for written in flags(stage.start, "platform"):
            platform = expand(written, dockerfile.escape, dockerfile.arguments).lower()
            named = platform.replace("x86_64", "amd64").replace("aarch64", "arm64").removeprefix("linux/")
            if platform and f"linux/{named.partition('/')[0]}" != own:
                raise unsupported(f"FROM --platform={platform}", f"This machine is {own}.")
    for instruction in stage.instructions:
        with at(instruction):
            _check(instruction)
            for word in flags(instruction, "from"):
                source = earlier[int(word)] if word.isdecimal() and int(word) < len(earlier) else find(word)
                if isinstance(source, str) and (word.isdecimal() or source.lower() in [each.name for each in later]):
                    raise ValueError(f"COPY --from={word} names no earlier stage")
                stage.sources[instruction.start_line] = source
