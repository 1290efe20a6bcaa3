"""A service's proxy variables. Its connections to the other services of its project must not go to the proxy."""

import os

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "node_use_env_proxy")


def _is_behind_a_proxy() -> bool:
    return any(value and name.lower() in ("http_proxy", "all_proxy") for name, value in os.environ.items())


def environment(env: dict[str, str], neighbours: list[str], redirects: bool) -> dict[str, str]:
    """`env` is what another Computer would get, and `redirects` says that plain TCP works.

    Then it gets none, as under Docker, because programs such as busybox's wget do not read `no_proxy`. But a proxy
    that the host itself is behind may take plain HTTP only as such, and not as a tunnel.
    """
    if redirects and not _is_behind_a_proxy():
        return {name: value for name, value in env.items() if name.lower() not in _PROXY_VARIABLES}
    return {
        name: ",".join([value, *neighbours]) if name.lower() == "no_proxy" else value for name, value in env.items()
    }
