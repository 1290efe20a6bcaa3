"""Starting a job's first process, with its system calls intercepted as this Computer needs."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from hutch.guest.intercept import Interceptor, Rule
    from hutch.guest.state import Guest

_USER_PROGRAMS = {
    "su", "runuser", "setpriv", "sudo", "useradd", "adduser", "apt", "apt-get", "dpkg", "dnf", "yum", "apk",
    "nginx",
}  # fmt: skip
"""They become other users, or add them."""
_BETWEEN_WORDS = str.maketrans(dict.fromkeys("/;&|()`'\"", " "))
_interceptors: dict[tuple[Rule, ...], Interceptor] = {}


def _rules(guest: Guest, command: str) -> tuple[Rule, ...]:
    if guest.settings.get("users") != "faked":
        return guest.intercepted
    meets_users = not _USER_PROGRAMS.isdisjoint(command.translate(_BETWEEN_WORDS).split())
    if guest.settings.get("rootOnly") and not meets_users:
        return guest.intercepted
    from hutch.guest.users import faking

    return (*guest.intercepted, *faking.rules(meets_users))


class Launch:
    def __init__(self, guest: Guest, command: str) -> None:
        if guest.before_launch:
            guest.before_launch()
        self._interceptor = None
        if rules := _rules(guest, command):
            from hutch.guest.intercept import Interceptor

            self._interceptor = _interceptors[rules] = _interceptors.get(rules) or Interceptor(rules)

    def run(self, create: Callable[[], int]) -> int:
        """`create` starts the process, and gives its pid."""
        return self._interceptor.run(create) if self._interceptor else create()
