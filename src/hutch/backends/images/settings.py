"""The `config` of an OCI image: what its program is, and how that is to be run."""

import contextlib
from typing import Any

import msgspec

from hutch.contract.images import ImageHealthcheck


class Health(msgspec.Struct, rename="pascal", frozen=True, omit_defaults=True):
    """Docker's addition to the format. Times are in nanoseconds, and 0 leaves the choice to whoever runs it."""

    test: list[str] = []
    interval: int = 0
    timeout: int = 0
    start_period: int = 0
    start_interval: int = 0
    retries: int = 0

    def public(self) -> ImageHealthcheck | None:
        times = self.interval, self.timeout, self.start_period, self.start_interval
        interval, timeout, period, early = (time // 1_000_000 or None for time in times)
        return (
            ImageHealthcheck(self.test, interval, timeout, period, early, self.retries or None) if self.test else None
        )


class Settings(msgspec.Struct, rename="pascal", omit_defaults=True):
    env: list[str] = []
    working_dir: str = ""
    user: str = ""
    entrypoint: list[str] = []
    cmd: list[str] = []
    shell: list[str] = []
    healthcheck: Health | None = None
    exposed_ports: dict[str, Any] = {}
    volumes: dict[str, Any] = {}
    stop_signal: str = ""
    labels: dict[str, str] = {}
    on_build: list[str] = []

    def variables(self) -> dict[str, str]:
        return {name: value for name, _, value in (entry.partition("=") for entry in self.env)}


def read(config: dict[str, Any] | None) -> Settings:
    """A key that is null, or of the wrong type, counts as missing: a stored image must always be listed."""
    settings = Settings()
    for field in msgspec.structs.fields(Settings):
        with contextlib.suppress(msgspec.ValidationError):
            setattr(settings, field.name, msgspec.convert((config or {}).get(field.encode_name), field.type))
    return settings
