"""Leave work under way on a host, and kill that host. Prints what was begun.

The arguments are the backends to use.
"""

import contextlib
import json
import os
import signal
import sqlite3
import sys
import threading
import time

import msgspec

import hutch
from hutch.contract import mint_request_id

COMMAND = "echo command >> runs; echo before; until [ -e go ]; do sleep 0.2; done; echo after"
SERVER = "echo process >> runs; echo serving; exec python3 -m http.server 3000 2>/dev/null"
SHELL = "echo terminal >> runs; echo ready; while read line; do echo got $line; done"
PATCH = "*** Begin Patch\n{}*** End Patch".format("".join(f"*** Update File: {n}\n@@\n+more\n" for n in range(200)))
client = hutch.connect(start=False)


def in_background(work):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def busy(name, backend):
    """A Computer with a running command, a server that has a preview, and a terminal."""
    computer, request_id = client.computer(name, backends=[backend]), mint_request_id()
    asked = {"command": COMMAND, "timeoutMs": 600_000}
    server = computer.processes.start(SERVER, port=3000)
    in_background(lambda: computer.call("bash", asked, request_id=request_id))
    terminal = computer.terminals.open(SHELL)
    assert computer.processes.wait(server.id, port=3000, timeout_ms=120_000).reason == "port"
    while len(computer.files.read("runs").content.split()) < 3:
        time.sleep(0.05)
    command = {"operation": "bash", "input": asked, "key": request_id}
    return {"command": command, "server": server.id, "terminal": terminal.id, "preview": computer.ports.preview(3000)}


def commits(decided):
    with contextlib.closing(sqlite3.connect(f"file:{os.environ['HUTCH_HOME']}/ledger.db?mode=ro", uri=True)) as db:
        return db.execute("SELECT 1 FROM commits WHERE decided = ?", [decided]).fetchall()


def torn():
    """An upload that has stalled, and a patch that has just been decided. If that slips by unseen, it is whole."""
    computer, key = client.computer("torn"), mint_request_id()
    computer.bash("for n in {0..199}; do echo line > $n; done", timeout_ms=60_000)
    with open("upload", "wb") as file:
        file.truncate(16 * 2**20)
    in_background(lambda: computer.files.upload("upload", "0", on_progress=lambda *_: threading.Event().wait()))
    while not commits(decided=False):
        time.sleep(0.01)
    patching = in_background(lambda: computer.call("files.patch", {"patch": PATCH}, request_id=key))
    while patching.is_alive() and not commits(decided=True):
        time.sleep(0.001)
    return {"operation": "files.patch", "input": {"patch": PATCH}, "key": key}


pid = client.info().pid
begun = {backend: busy(f"busy-{backend}", backend) for backend in sys.argv[1:]}
begun |= {"lost": busy("lost", "container"), "patch": torn()}
os.kill(pid, signal.SIGKILL)
print(json.dumps(msgspec.to_builtins(begun)))
