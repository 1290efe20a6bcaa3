"""What each instruction means: a change to an image's settings, or a step. It does no I/O."""

import copy
import posixpath
import re
from collections.abc import Mapping

import msgspec
from e2b_dockerfile_utils import DockerfileHeredoc, ShellLex, chomp_heredoc_content, parse_heredoc
from e2b_dockerfile_utils import DockerfileInstruction as Instruction

from hutch.backends.images.settings import Health, Settings
from hutch.contract.shape import User, check_env
from hutch.host.builds import dockerfile
from hutch.host.builds.dockerfile import Dockerfile, flags
from hutch.host.builds.steps import Copy, Mount, Run

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SCRIPT = "/dev/shm/.hutch-script"
_DURATION = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(ns|us|µs|ms|s|m|h)")
_NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_PORTS = re.compile(r"(?:.*:)?(\d{1,5})(?:-(\d{1,5}))?(?:/(tcp|udp|sctp))?")


class Interpreter:
    """Of one stage. Bad input is a ValueError."""

    def __init__(
        self, file: Dockerfile, build_args: Mapping[str, str], settings: Settings, inherited: Mapping[str, str]
    ) -> None:
        self._file, self._build_args, self._has_own_cmd = file, build_args, False
        self.settings = copy.deepcopy(settings)
        if "PATH" not in settings.variables():
            self.settings.env.append(f"PATH={_DEFAULT_PATH}")
        self.variables = self.settings.variables() | dict(inherited)
        """Those of ENV and of ARG. As in BuildKit, the later instruction wins."""

    def apply(self, instruction: Instruction) -> Run | Copy | None:
        settings, words = self.settings, instruction.args
        match instruction.name:
            case "RUN":
                return self._run(instruction)
            case "COPY" | "ADD":
                return self._copy(instruction)
            case "WORKDIR":
                settings.working_dir = self._absolute(self._expand(words[0]))
                return None if settings.working_dir == "/" else Copy(f"{settings.working_dir}/", chown=settings.user)
            case "ARG":
                self._declare(words)
            case "ENV":
                values = self._pairs(words)
                check_env(everything := settings.variables() | values)
                settings.env = [f"{name}={value}" for name, value in everything.items()]
                self.variables |= values
            case "LABEL":
                settings.labels |= self._pairs(words)
            case "USER":
                settings.user = self._user(words[0])
            case "CMD":
                settings.cmd, self._has_own_cmd = self._command(instruction), True
            case "ENTRYPOINT":
                settings.entrypoint = self._command(instruction)
                settings.cmd = settings.cmd if self._has_own_cmd else []
            case "SHELL":
                if not instruction.json:
                    raise ValueError('SHELL takes a JSON list, such as ["bash", "-c"]')
                settings.shell = words
            case "EXPOSE":
                for text in " ".join(map(self._expand, words)).split():
                    settings.exposed_ports |= {port: {} for port in _ports(text)}
            case "VOLUME":
                settings.volumes |= {self._expand(word): {} for word in words}
            case "STOPSIGNAL":
                settings.stop_signal = self._expand(words[0])
            case "HEALTHCHECK":
                settings.healthcheck = _health(instruction)
            case "MAINTAINER":
                settings.labels.setdefault("maintainer", words[0])
        return None

    def _expand(self, word: str) -> str:
        return dockerfile.expand(word, self._file.escape, self.variables)

    def _absolute(self, path: str) -> str:
        return posixpath.normpath("/" + posixpath.join(self.settings.working_dir, path).lstrip("/"))

    def _pairs(self, words: list[str]) -> dict[str, str]:
        return {self._expand(name): self._expand(value) for name, value in zip(words[::3], words[1::3], strict=True)}

    def _declare(self, words: list[str]) -> None:
        for name, equals, default in (word.partition("=") for word in words):
            fallback = self._expand(default) if equals else self._file.arguments.get(name)
            if (value := self._build_args.get(name, fallback)) is not None:
                self.variables[name] = value
        check_env(self.variables)

    def _user(self, word: str) -> str:
        user = self._expand(word)
        try:
            return user and msgspec.convert(user, User)
        except msgspec.ValidationError:
            raise ValueError(f"{user!r} is not a user's name or number, with perhaps a colon and a group's") from None

    def _shell(self, text: str) -> list[str]:
        return [*(self.settings.shell or ("/bin/sh", "-c")), text]

    def _command(self, instruction: Instruction) -> list[str]:
        return instruction.args if instruction.json else self._shell("".join(instruction.args))

    def _run(self, instruction: Instruction) -> Run:
        argv, script, heredocs = self._command(instruction), None, instruction.heredocs
        if (
            len(heredocs) == 1
            and parse_heredoc(line := instruction.args[0])
            and len(line.replace("<< ", "").split()) == 1
        ):
            text = _text_of(heredocs[0])
            argv, script = ([_SCRIPT], text) if text.startswith("#!") else (self._shell(text), None)
        elif heredocs:
            argv = self._shell("\n".join([instruction.args[0], *(each.content + each.name for each in heredocs)]))
        mounts = [self._mount(text) for text in flags(instruction, "mount")]
        offline = "none" in flags(instruction, "network")
        return Run(argv, dict(self.variables), self._absolute(""), self.settings.user, mounts, offline, script)

    def _mount(self, text: str) -> Mount:
        options = {key: self._expand(value) for key, value in dockerfile.mount_options(text).items()}
        written = options.get("target") or options.get("dst") or options.get("destination")
        target = self._absolute(written) if written else None
        uid, gid = (_number(options.get(key, "0"), key) for key in ("uid", "gid"))

        def is_set(*keys: str) -> bool:
            return any(options.get(key, "").lower() in ("true", "1") for key in keys)

        if options["type"] == "cache":
            if not target:
                raise ValueError("a cache mount needs a `target`")
            return Mount(
                "cache", options.get("id") or target, target, _mode(options.get("mode", "755")), uid, gid,
                read_only=is_set("ro", "readonly") or ("rw" in options and not is_set("rw")),
                exclusive=options.get("sharing", "shared") != "shared",
            )  # fmt: skip
        if not (name := options.get("id") or posixpath.basename(target or "")):
            raise ValueError("a secret mount needs an `id`")
        target = target or (None if "env" in options else f"/run/secrets/{posixpath.basename(name)}")
        mode, variable = _mode(options.get("mode", "400")), options.get("env")
        return Mount("secret", name, target, mode, uid, gid, required=is_set("required"), variable=variable)

    def _copy(self, instruction: Instruction) -> Copy:
        *written, last = instruction.args
        sources = [self._expand(word) for word in written if not (instruction.heredocs and parse_heredoc(word))]
        for source in sources if instruction.name == "ADD" else ():
            dockerfile.check_local(source)
        given = self._expand(last)
        is_folder = posixpath.basename(given) in ("", ".", "..")
        lexer = ShellLex("\\", skip_process_quotes=True, env=self.variables, skip_unset_env=False)
        inline = [
            (each.name, lexer.process_word(_text_of(each)) if each.expand else _text_of(each))
            for each in instruction.heredocs
        ]
        chown, chmod = (self._expand("".join(flags(instruction, name)[-1:])) for name in ("chown", "chmod"))
        target = self._absolute(given).rstrip("/") + "/" * is_folder
        return Copy(target, sources, inline, chown, _mode(chmod) if chmod else None, instruction.name == "ADD")


def _text_of(heredoc: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(heredoc.content) if heredoc.chomp else heredoc.content


def _number(text: str, what: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise ValueError(f"`{what}` is {text!r}, which is not a number")
    return int(text)


def _mode(text: str) -> int:
    if not re.fullmatch("0*[0-7]{1,4}", text):
        raise dockerfile.unsupported(f"The mode {text!r}", "Write it in octal, such as 755.")
    return int(text, 8)


def _ports(text: str) -> list[str]:
    if (
        not (found := _PORTS.fullmatch(text.lower()))
        or not int(found[1]) <= (last := int(found[2] or found[1])) < 2**16
    ):
        raise ValueError(f"{text!r} is not a port, such as 80, 53/udp or 8000-8010")
    return [f"{port}/{found[3] or 'tcp'}" for port in range(int(found[1]), last + 1)]


def _nanoseconds(text: str) -> int:
    if text != "0" and (not text or _DURATION.sub("", text)):
        raise ValueError(f"{text!r} is not a duration, such as 30s or 1m30s")
    return sum(round(float(amount) * _NANOSECONDS[unit]) for amount, unit in _DURATION.findall(text))


def _health(instruction: Instruction) -> Health:
    kind, *command = instruction.args
    if kind.upper() == "NONE":
        return Health(["NONE"])
    if kind.upper() != "CMD" or not command:
        raise ValueError("HEALTHCHECK takes NONE, or CMD and a command")
    names = "interval", "timeout", "start-period", "start-interval", "retries"
    *times, retries = (["0", *flags(instruction, name)][-1] for name in names)
    test = ["CMD" if instruction.json else "CMD-SHELL", *command]
    interval, timeout, period, early = map(_nanoseconds, times)
    return Health(test, interval, timeout, period, early, _number(retries, "retries"))
