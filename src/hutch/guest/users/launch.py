"""Starting a job's first process: as its user, and with its system calls intercepted as this Computer needs."""

from __future__ import annotations

import os
import stat

from hutch.guest.calls import Refused
from hutch.guest.users import accounts, acting

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from hutch.guest.intercept import Interceptor, Rule
    from hutch.guest.state import Guest
    from hutch.guest.users.accounts import Account

SUDO_FOLDER = "/run/hutch/bin"
_USER_PROGRAMS = {
    "su", "runuser", "setpriv", "sudo", "useradd", "adduser", "apt", "apt-get", "dpkg", "dnf", "yum", "apk",
    "nginx", "apache2", "apachectl", "sshd", "start-stop-daemon",
}  # fmt: skip
"""They become other users, or add them."""
_BETWEEN_WORDS = str.maketrans(dict.fromkeys("/;&|()`'\"", " "))
_interceptors: dict[tuple[Rule, ...], Interceptor] = {}


def _rules(guest: Guest, command: str, as_user: bool, is_shell: bool) -> tuple[Rule, ...]:
    if not acting.are_faked(guest):
        return guest.intercepted
    meets_users = as_user or not _USER_PROGRAMS.isdisjoint(command.translate(_BETWEEN_WORDS).split())
    meets_users = meets_users or accounts.has_added()
    if guest.settings.get("rootOnly") and not meets_users and not is_shell:
        return guest.intercepted
    from hutch.guest.users import faking

    return (*guest.intercepted, *faking.rules(meets_users or "user" in guest.settings))


class Launch:
    def __init__(self, guest: Guest, command: str, user: str | None, is_shell: bool = False) -> None:
        """With `is_shell`, it will go on to run commands that are not known yet."""
        if guest.before_launch:
            guest.before_launch()
        self._guest, self.account = guest, acting.account_for(guest, user)
        self.starts_anywhere = False
        """Even in a folder that its user cannot reach."""
        self.rules = rules = _rules(guest, command, self.account is not None, is_shell)
        if rules and rules not in _interceptors:
            from hutch.guest.intercept import Interceptor

            _interceptors[rules] = Interceptor(rules)
        self._interceptor = _interceptors.get(rules)
        if self.account and acting.are_faked(guest) and not (self._interceptor and self._interceptor.listens):
            message = "this machine can neither give a container users nor fake them. `hutch doctor` says what to do."
            raise Refused("backend_unavailable", message)

    @property
    def ids(self) -> tuple[int, int]:
        return (self.account.uid, self.account.gid) if self.account else (0, 0)

    def environment(self, given: dict[str, str]) -> dict[str, str]:
        """The image's variables, then the user's own, then those that are given."""
        env = dict(self._guest.env)
        if account := self.account:
            env["USER"] = env["LOGNAME"] = account.name
            if env.get("HOME", "/root") == "/root":
                env["HOME"] = account.home
            env["PATH"] = env.get("PATH", "").replace("/root/.local/bin", f"{account.home.rstrip('/')}/.local/bin")
        env |= given
        if "sudo" in self._guest.settings and not env.get("PATH", "").startswith(f"{SUDO_FOLDER}:"):
            env["PATH"] = ":".join(filter(None, (SUDO_FOLDER, env.get("PATH"))))
        return env

    def hand_over(self, fds: Iterable[int]) -> None:
        """Give the user its pipes or its terminal, without which a real one could not open /dev/stderr."""
        for fd in fds if self.account else ():
            try:
                is_own = not stat.S_ISCHR(os.fstat(fd).st_mode) and not acting.are_faked(self._guest)  # Not /dev/null.
                if self.account and (is_own or os.isatty(fd)):
                    acting.give(self._guest, fd, self.account)
            except OSError:  # The start will say why.
                pass

    def run(self, create: Callable[[], int]) -> int:
        """`create` starts the process, and gives its pid. For a holder of the lock of `Children`."""
        account, dropped = self.account, self._guest.settings.get("droppedCapabilities", 0)
        real_user = None if acting.are_faked(self._guest) else account
        if real_user and not self.starts_anywhere:
            create = _if_in_reach(create, self._guest.settings.get("cwd") or self._guest.workspace)
        if real_user or dropped:
            create = _in_own_thread(create, real_user, dropped)
        if real_user or not account:
            return self._filtered(create)
        from hutch.guest.users import faked_ids

        faked_ids.assign(0, ((account.uid,) * 3, (account.gid,) * 3, account.groups))  # For the child to inherit.
        try:
            return self._filtered(create)
        finally:
            faked_ids.assign(0, faked_ids.ROOT)

    def _filtered(self, create: Callable[[], int]) -> int:
        return self._interceptor.run(create) if self._interceptor else create()


def _if_in_reach(create: Callable[[], int], default: str) -> Callable[[], int]:
    """Root has entered the job's folder, which may lie in one that is closed to the user. Only the `default` may."""
    from hutch.guest.users import links

    exempt = links.resolve(default)

    def run() -> int:
        if (folder := os.getcwd()) != exempt:
            os.stat(folder)
        return create()

    return run


def _in_own_thread(create: Callable[[], int], account: Account | None, dropped: int) -> Callable[[], int]:
    """One that has become a real user, or has dropped capabilities."""
    from hutch.guest.intercept import Task, start_thread

    def work() -> int:
        if account:
            acting.become(account)
        if dropped:
            acting.drop_capabilities(dropped)
        return create()

    def run() -> int:
        start_thread((task := Task(work)).run)
        return task.result()

    return run
