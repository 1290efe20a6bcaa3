"""An environment for mini-swe-agent. Run as a program, it is `mini-extra` with Hutch in the place of Docker."""

import argparse
import contextlib
import os
from typing import Any

from minisweagent.environments.docker import DockerEnvironment, DockerEnvironmentConfig

import hutch
from hutch.integrations import _users
from hutch.integrations._commands import Program
from hutch.integrations._projects import ProjectOptions, advising_variables, literal

__all__ = ["HutchEnvironment"]

_MODULE = "hutch.integrations.mini_swe_agent"
_RUN_FLAGS = {
    "network_mode": ("--network", "--net"), "cpus": ("--cpus",), "mem_limit": ("--memory", "-m"),
    "memswap_limit": ("--memory-swap",), "user": ("--user", "-u"), "platform": ("--platform",),
    "shm_size": ("--shm-size",),
}  # fmt: skip
_REPEATED_RUN_FLAGS = {"cap_drop": ("--cap-drop",), "environment": ("--env", "-e"), "volumes": ("--volume", "-v")}


class _Config(DockerEnvironmentConfig, ProjectOptions):
    pass


def _compose_keys(run_args: list[str]) -> dict[str, Any]:
    """The flags of `docker run`, as a compose file spells them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for key, flags in (_RUN_FLAGS | _REPEATED_RUN_FLAGS).items():
        parser.add_argument(*flags, dest=key, action="store" if key in _RUN_FLAGS else "append")
    known, unknown = parser.parse_known_args([flag for flag in run_args if flag != "--rm"])
    if unknown:
        raise ValueError(f"Hutch has nothing for {unknown[0]} in `run_args`. Take it out, or use Docker.")
    return {key: value for key, value in vars(known).items() if value is not None}


class HutchEnvironment(DockerEnvironment):
    """It takes the Docker environment's settings. Its Computer goes with `cleanup`, or else with this process."""

    def __init__(self, **settings: Any) -> None:
        self._undo = contextlib.ExitStack()
        if "image" not in settings:
            raise ValueError(
                "The environment needs an `image`. mini-swe-agent's benchmark runners give one only to their own "
                f"classes, so run `python -m {_MODULE} swebench ...` with no --environment-class."
            )
        super().__init__(**{"config_class": _Config, **settings})

    def _start_container(self) -> None:
        config = self.config
        service = {"image": config.image, "working_dir": config.cwd, "command": ["sleep", config.container_timeout]}
        source = {"services": {"main": literal(service | _compose_keys(config.run_args))}}
        mounted = [volume.partition(":")[0] for volume in source["services"]["main"].get("volumes", ())]
        with contextlib.ExitStack() as undo, advising_variables():
            client = undo.enter_context(hutch.connect())
            project = undo.enter_context(
                client.compose.up(source, on_progress=self.logger.debug, **config.for_starting(mounted))
            )
            if config.refuses_users(project, "main"):
                _users.refuse(project.details["main"].user)
            self.computer: hutch.Computer = project.services["main"]
            self._undo = undo.pop_all()
        self.logger.info(f"Started the Computer {self.computer.name}")

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        """A lost Computer raises, so that an outage is not taken for the model's failure."""
        config, timeout = self.config, timeout or self.config.timeout
        env = {name: os.environ[name] for name in config.forward_env if name in os.environ} | config.env
        argv = [*config.interpreter, action.get("command", "")]
        done = Program(argv, merge=True, timeout=timeout, cwd=cwd or config.cwd, env=env).run_blocking(self.computer)
        # Docker's environment reads its pipe as text, with Python's universal newlines.
        text = done.stdout.text().replace("\r\n", "\n").replace("\r", "\n")
        output: dict[str, Any] = {"output": text, "returncode": done.exit_code, "exception_info": ""}
        if done.timed_out:
            cause = f"The command timed out after {timeout} seconds"
            extra = {"exception_type": "TimeoutExpired", "exception": cause}
            output |= {"returncode": -1, "exception_info": cause, "extra": extra}
        self._check_finished(output)
        return output

    def cleanup(self) -> None:
        self._undo.close()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # The interpreter may be ending, and the Computer then goes by itself.
            self.cleanup()


if __name__ == "__main__":
    from minisweagent import environments
    from minisweagent.run.utilities.mini_extra import main

    environments._ENVIRONMENT_MAPPING["docker"] = f"{_MODULE}.HutchEnvironment"
    main()
