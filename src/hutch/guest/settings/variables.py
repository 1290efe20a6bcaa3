"""The plan's `extendEnv`, whose values may name the image's variables."""

from __future__ import annotations


def _expand(value: str, env: dict[str, str]) -> str:
    """Replace `$NAME` and `${NAME}`. As in a shell, one that is not set is empty."""
    done, *parts = value.split("$")
    for part in parts:
        if part.startswith("{") and "}" in part:
            name, _, rest = part[1:].partition("}")
        else:
            length = next((at for at, char in enumerate(part) if not (char.isalnum() or char == "_")), len(part))
            name, rest = part[:length], part[length:]
        done += env.get(name, "") + rest if name.isidentifier() else f"${part}"
    return done


def extend(env: dict[str, str], values: dict[str, str]) -> None:
    env.update({name: _expand(value, env) for name, value in values.items()})
