"""Making the ledger and file-system calls of an embedded host fail, with no help from the product."""

import builtins
import collections
import errno
import io
import os
import socket
import sqlite3
import subprocess
import sys
import threading

import hutch
from hutch import _linux

ERRORS = ("busy", "io", "space", "descriptors")
_HOST_CODE = tuple(f"{os.path.dirname(hutch.__file__)}/{package}/" for package in ("host", "backends"))
_ERRNOS = {"io": errno.EIO, "space": errno.ENOSPC, "descriptors": errno.EMFILE}
_SQLITE_ERRORS = {
    "busy": ("SQLITE_BUSY", "database is locked"),
    "io": ("SQLITE_IOERR", "disk I/O error"),
    "space": ("SQLITE_FULL", "database or disk is full"),
}
_LEAKY_MODULES = ("subprocess", "asyncio.selector_events")
"""Python 3.11.2's lose a descriptor if one of their own calls fails. So `Popen` is failed as a whole."""
# The errors that each function can give. `io` and `space` are only for what is in the home.
_FUNCTIONS = {
    (builtins, "open"): "io space descriptors",
    (io, "open"): "io space descriptors",
    (os, "open"): "io space descriptors",
    (os, "listdir"): "io descriptors",
    (os, "scandir"): "io descriptors",
    **dict.fromkeys([(os, name) for name in ("mkdir", "rename", "replace", "link", "symlink")], "io space"),
    **dict.fromkeys([(os, name) for name in ("write", "pwrite", "fsync", "fdatasync")], "io space"),
    **dict.fromkeys([(os, name) for name in ("unlink", "rmdir", "chmod", "chown", "statvfs")], "io"),
    **dict.fromkeys([(os, "pipe"), (os, "dup"), (socket, "socketpair"), (subprocess.Popen, "__init__")], "descriptors"),
    **dict.fromkeys([(_linux, "pidfd_open"), (_linux, "memory_file"), (socket.socket, "__init__")], "descriptors"),
}


def _host_frames():
    """Where in the host this call is made, innermost first. Empty if it is not the host's."""
    frames, frame = [], sys._getframe()
    while frame := frame.f_back:
        if (code := frame.f_code).co_filename.startswith(_HOST_CODE):
            frames.append(f"{os.path.basename(code.co_filename)}:{code.co_name}+{frame.f_lineno - code.co_firstlineno}")
    return tuple(frames)


def _possible_errors(name, errors, home, arguments, options):
    errors, target = set(errors.split()), arguments[0] if arguments else None
    if name == "open":
        how = arguments[1] if arguments[1:] else options.get("mode", "r")
        if isinstance(target, int):
            return set()
        if not (how & os.O_CREAT if isinstance(how, int) else set(how) & set("wax")):
            errors.discard("space")
    if isinstance(target, socket.socket) and (options.get("fileno") or arguments[4:]):
        return set()
    if name == "mkdir" and os.path.exists(target):
        errors.discard("space")
    if errors & {"io", "space"}:
        path = os.path.realpath(f"/proc/self/fd/{target}") if isinstance(target, int) else os.fsdecode(target or "")
        if not path.startswith(str(home)):
            errors -= {"io", "space"}
    return errors


class FailingCalls:
    """Counts the calls that could give each error, and fails those that `arm` names.

    A call is named by its place in the code and its turn there, from 1. Unlike its number among all calls, that does
    not change with the timing of threads.
    """

    def __init__(self, monkeypatch, home):
        self.struck = threading.Event()
        self.arm()
        for (owner, name), errors in _FUNCTIONS.items():
            monkeypatch.setattr(owner, name, self._wrapped(getattr(owner, name), name, errors, home))
        calls, connect = self, sqlite3.connect

        class Connection(sqlite3.Connection):
            def execute(self, sql, *parameters):
                # A statement within a transaction is not counted: its failure would be that of the commit.
                errors = {"BEGIN": {"busy"}, "COMMIT": {"io", "space"}}.get(sql.split()[0].upper())
                if error := calls._verdict(errors or (() if self.in_transaction else {"io"}), sql[:40]):
                    name, message = _SQLITE_ERRORS[error]
                    failure = sqlite3.OperationalError(message)
                    failure.sqlite_errorname, failure.sqlite_errorcode = name, getattr(sqlite3, name)
                    raise failure
                return super().execute(sql, *parameters)

        monkeypatch.setattr(sqlite3, "connect", lambda *given, **named: connect(*given, **named, factory=Connection))

    def arm(self, error=None, call=None, for_good=False):
        """Fail this call, and with `for_good` every later one that can give the error. With none, only watch."""
        self.seen, self.failed = {error: collections.Counter() for error in ERRORS}, []
        self.struck.clear()
        self._armed = error, call, for_good

    def disarm(self):
        self._armed = None

    def until_quiet(self):
        """Wait for what the host does in the background, such as booting a spare guest."""
        self._busy = True
        while self._busy and not self.struck.is_set():
            self._busy = False
            self.struck.wait(0.08)

    def _verdict(self, errors, what):
        if not ((armed := self._armed) and errors and (frames := _host_frames())):
            return None
        self._busy, place = True, " < ".join((what, *frames))
        for error in errors:
            self.seen[error][place] += 1
        error, call, for_good = armed
        if error in errors and (call == (place, self.seen[error][place]) or (for_good and self.failed)):
            self.failed.append(place)
            self.struck.set()
            return error
        return None

    def _wrapped(self, function, name, errors, home):
        def call(*arguments, **options):
            counts = self._armed and sys._getframe(1).f_globals.get("__name__") not in _LEAKY_MODULES
            if counts and (error := self._verdict(_possible_errors(name, errors, home, arguments, options), name)):
                raise OSError(_ERRNOS[error], os.strerror(_ERRNOS[error]))
            return function(*arguments, **options)

        return call
