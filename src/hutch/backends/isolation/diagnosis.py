"""Why bubblewrap failed on this machine, and the fix."""

from collections.abc import Callable
from pathlib import Path

from hutch.backends import apparmor

NOT_INSTALLED = (
    "bubblewrap is not installed, and Hutch runs nothing outside a sandbox. Install it: "
    "sudo apt-get install bubblewrap (or dnf install bubblewrap, or pacman -S bubblewrap)."
)

_APPARMOR = f"AppArmor denies user namespaces to programs that have no profile. {apparmor.advice()}"
_MASKED_PROC = (
    "Parts of /proc are masked, as Docker does by default, so the kernel refuses a sandbox its own /proc. Start the "
    "outer container with --security-opt systempaths=unconfined (podman: --security-opt unmask=ALL)."
)
_FILTERED = (
    "A seccomp or AppArmor profile around Hutch, such as Docker's default, denies namespaces. Start the outer "
    "container with --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined."
)
_TOO_OLD = "This bubblewrap is too old: Hutch needs 0.6.1 or later. Install one from your distribution or conda-forge."
_TOO_OLD_ALONE = (
    "This machine does not let Hutch make mounts for a sandbox, and this bubblewrap is too old to make them itself. "
    "Install 0.11 or later, from your distribution's backports or conda-forge."
)
_OUT_OF_REACH = (
    "A host that runs as root starts bubblewrap as an unprivileged user, who cannot reach this one. Install it where "
    "every user can run it, such as /usr/local/bin, or run Hutch as an ordinary user."
)
_SWITCHES = {"kernel.unprivileged_userns_clone": 1, "user.max_user_namespaces": 15000}
_DENIALS = ("Operation not permitted", "Permission denied", "No permissions to creat")


def _sysctl(name: str) -> str | None:
    path = Path("/proc/sys", *name.split("."))
    return path.read_text().strip() if path.exists() else None


def explain(said: str, sysctl: Callable[[str], str | None] = _sysctl) -> str:
    """What bubblewrap `said`, with the cause and the fix where they can be told."""
    cause = ""
    about_namespaces = any(words in said for words in ("namespace", "uid map", "RTM_NEW", "make / slave"))
    if "mount proc" in said.replace("mounting", "mount"):
        cause = _MASKED_PROC
    elif "Unknown option" in said:
        cause = _TOO_OLD_ALONE if "--size" in said or "--overlay" in said else _TOO_OLD
    elif said.startswith(("nsenter: failed to execute", "setpriv: failed to execute")):
        cause = _OUT_OF_REACH
    elif about_namespaces and (off := [name for name in _SWITCHES if sysctl(name) == "0"]):
        cause = f"User namespaces are switched off. Switch them on: sudo sysctl -w {off[0]}={_SWITCHES[off[0]]}"
    elif about_namespaces and any(denial in said for denial in _DENIALS):
        cause = _APPARMOR if sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1" else _FILTERED
    elif about_namespaces and ("ENOSPC" in said or "No space" in said):
        cause = (
            "The limit on namespaces is reached. Put Computers to sleep, or raise the user.max_*_namespaces sysctls."
        )
    return f"{cause}\n({said})" if cause else said
