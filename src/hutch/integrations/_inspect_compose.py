"""What Inspect's Docker provider takes as a config, as the arguments of `client.compose`."""

import os
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeConfig, is_dockerfile

from hutch.integrations._projects import literal

METADATA_PREFIX = "SAMPLE_METADATA_"


def is_for_docker(config: object) -> bool:
    return isinstance(config, ComposeConfig) or is_dockerfile(config) or str(config).endswith((".yaml", ".yml"))


def source(config: Any) -> tuple[Any, list[Path]]:
    """The compose file, and the folders beside its own that it may use."""
    if isinstance(config, ComposeConfig):  # The task's own code made it, so its builds may start anywhere.
        builds = [service.build for service in config.services.values() if service.build]
        contexts = [Path(build if isinstance(build, str) else build.context or ".").resolve() for build in builds]
        return config.model_dump(mode="json", by_alias=True, exclude_none=True), contexts
    path = Path(config).resolve()
    if is_dockerfile(config):
        build = literal({"context": str(path.parent), "dockerfile": path.name})
        idle = {"build": build, "command": ["tail", "-f", "/dev/null"], "init": True, "network_mode": "none"}
        return {"services": {"default": idle}}, [path.parent]
    # A file in a Python package is trusted with that package, whose code Inspect runs on this machine anyway.
    return path, [folder for folder in path.parents if (folder / "__init__.py").exists()]


def uses_metadata(file: object) -> bool:
    return isinstance(file, Path) and METADATA_PREFIX.encode() in file.read_bytes()


def variables(metadata: dict[str, Any]) -> dict[str, str]:
    named = {METADATA_PREFIX + key.replace(" ", "_").upper(): str(value) for key, value in metadata.items()}
    return {**os.environ, **named}


def default_service(services: dict[str, Any]) -> str:
    """The last one with `x-default`, or else `default`."""
    marked = [name for name, service in services.items() if service.extensions.get("x-default")]
    if not marked and "default" not in services:
        raise ValueError("The compose file has no default service. Name one `default`, or give one `x-default: true`.")
    return marked[-1] if marked else "default"
