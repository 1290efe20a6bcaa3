"""All that a host can ask of a guest. docs/protocol.md says what each action does.

A name travels as the request's `do`, and never changes: a host must be able to adopt a guest that an older one started.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Generic, TypeVar

    from hutch.channel import headers

    H = TypeVar("H")
else:  # A guest never imports `typing`. These make `Generic[H]` mean `object` at run time.
    H = None
    Generic = {H: object}


class Action(Generic[H]):
    """`H` is the shape of the request's header. Only mypy knows it, so quote `Action[H]` in an annotation."""

    __slots__ = ("bulk", "kind", "name")

    def __init__(self, name: str, kind: str, *, bulk: bool = False) -> None:
        self.name = name
        self.kind = kind
        """The envelope's `operation/kind`. A guest goes by the name alone."""
        self.bulk = bulk
        """Its streams may be long, and after their first piece are plain bytes. So they may move to a lane."""


JOBS_START: Action[headers.StartJob] = Action("jobs.start", "spawn-process")
JOBS_WAIT: Action[headers.WaitForJob] = Action("jobs.wait", "spawn-process")
JOBS_FOLLOW: Action[headers.FollowJob] = Action("jobs.follow", "spawn-process")
JOBS_READ: Action[headers.ReadLog] = Action("jobs.read", "file-read")
JOBS_WRITE: Action[headers.WriteStdin] = Action("jobs.write", "terminal-input")
JOBS_INPUT: Action[headers.WriteInput] = Action("jobs.input", "terminal-input")
JOBS_END: Action[headers.EndJob] = Action("jobs.end", "terminal-signal")
JOBS_SURVEY: Action[headers.SurveyJobs] = Action("jobs.survey", "quiesce")
JOBS_LIST: Action[headers.ListJobs] = Action("jobs.list", "quiesce")
JOBS_LISTENING: Action[headers.Listening] = Action("jobs.listening", "quiesce")
JOBS_PAUSE: Action[headers.Empty] = Action("jobs.pause", "quiesce")
JOBS_RESUME: Action[headers.Empty] = Action("jobs.resume", "quiesce")
JOBS_TERMINATE: Action[headers.Terminate] = Action("jobs.terminate", "terminal-signal")
JOBS_SHUTDOWN: Action[headers.Empty] = Action("jobs.shutdown", "shutdown")

SESSIONS_RUN: Action[headers.StartJob] = Action("sessions.run", "spawn-process")
SESSIONS_DESCRIBE: Action[headers.DescribeSession] = Action("sessions.describe", "quiesce")
SESSIONS_CLOSE: Action[headers.SessionName] = Action("sessions.close", "terminal-signal")

TERMINALS_START: Action[headers.StartTerminal] = Action("terminals.start", "open-pty")
TERMINALS_SURVEY: Action[headers.Empty] = Action("terminals.survey", "quiesce")
TERMINALS_WRITE: Action[headers.JobKey] = Action("terminals.write", "terminal-input")
TERMINALS_RESIZE: Action[headers.ResizeTerminal] = Action("terminals.resize", "terminal-resize")
TERMINALS_SIGNAL: Action[headers.SignalTerminal] = Action("terminals.signal", "terminal-signal")
TERMINALS_HANG_UP: Action[headers.JobKey] = Action("terminals.hang_up", "terminal-signal")

FILES_READ: Action[headers.ReadFile] = Action("files.read", "file-read")
FILES_EXPORT: Action[headers.Download] = Action("files.export", "artifact-export", bulk=True)
FILES_STAT: Action[headers.StatFile] = Action("files.stat", "file-snapshot")
FILES_LIST: Action[headers.ListFolder] = Action("files.list", "file-snapshot")
FILES_DETAILS_DESCRIBE: Action[headers.DescribeFiles] = Action("files_details.describe", "file-snapshot")
FILES_DETAILS_SET: Action[headers.SetAttributes] = Action("files_details.set", "patch-stage")
FILES_LINES_READ: Action[headers.ReadLines] = Action("files_lines.read", "file-read")
FILES_GLOB_FIND: Action[headers.Search] = Action("files_glob.find", "file-snapshot")
FILES_GREP_FIND: Action[headers.Grep] = Action("files_grep.find", "file-snapshot")
FILES_WATCH_FOLLOW: Action[headers.Watch] = Action("files_watch.follow", "file-snapshot")
FILES_TREE_MKDIR: Action[headers.ChangeTree] = Action("files_tree.mkdir", "patch-stage")
FILES_TREE_REMOVE: Action[headers.ChangeTree] = Action("files_tree.remove", "patch-stage")
FILES_TREE_MOVE: Action[headers.Move] = Action("files_tree.move", "patch-stage")
FILES_ARCHIVE_PACK: Action[headers.Download] = Action("files_archive.pack", "artifact-export", bulk=True)
FILES_ARCHIVE_UNPACK: Action[headers.Unpack] = Action("files_archive.unpack", "patch-stage", bulk=True)
FILES_COMMIT_WRITE: Action[headers.WriteFile] = Action("files_commit.write", "patch-stage", bulk=True)
FILES_COMMIT_LOOK: Action[headers.LookAtFiles] = Action("files_commit.look", "file-read")
FILES_COMMIT_STAGE: Action[headers.Commit] = Action("files_commit.stage", "patch-stage")
FILES_COMMIT_APPLY: Action[headers.ApplyCommit] = Action("files_commit.apply", "patch-stage")
FILES_COMMIT_DISCARD: Action[headers.Commit] = Action("files_commit.discard", "patch-stage")

WORKSPACE_SCAN: Action[headers.ScanWorkspace] = Action("workspace.scan", "file-snapshot")
WORKSPACE_SEND: Action[headers.Empty] = Action("workspace.send", "artifact-export")
WORKSPACE_APPLY: Action[headers.Empty] = Action("workspace.apply", "patch-stage")
WORKSPACE_SWEEP: Action[headers.Empty] = Action("workspace.sweep", "patch-stage")

SNAPSHOTS_PAUSE: Action[headers.Empty] = Action("snapshots.pause", "quiesce")
SNAPSHOTS_MANIFEST: Action[headers.Manifest] = Action("snapshots.manifest", "file-snapshot")
SNAPSHOTS_READ: Action[headers.ReadEntry] = Action("snapshots.read", "file-read")

STEPS_LOOK: Action[headers.LookForSteps] = Action("steps.look", "file-snapshot")
STEPS_READ: Action[headers.StepRoots] = Action("steps.read", "file-read")
STEPS_STAGE: Action[headers.StepRoots] = Action("steps.stage", "patch-stage")
STEPS_APPLY: Action[headers.StepRoots] = Action("steps.apply", "patch-stage")
STEPS_DISCARD: Action[headers.StepRoots] = Action("steps.discard", "patch-stage")

RELAY_CONNECT: Action[headers.Relay] = Action("relay.connect", "spawn-process", bulk=True)
EGRESS_LISTEN: Action[headers.Port] = Action("egress.listen", "spawn-process")
EGRESS_ACCEPT: Action[headers.Port] = Action("egress.accept", "spawn-process", bulk=True)
EGRESS_REDIRECT: Action[headers.Port] = Action("egress.redirect", "spawn-process")
EGRESS_CONFIGURE: Action[headers.Netlink] = Action("egress.configure", "spawn-process")
EGRESS_LOOKUPS: Action[headers.Empty] = Action("egress.lookups", "spawn-process")
EGRESS_TRUST: Action[headers.Trust] = Action("egress.trust", "spawn-process")
NAMES_SET: Action[headers.Names] = Action("names.set", "patch-stage")

USAGE_READ: Action[headers.Empty] = Action("usage.read", "quiesce")
USAGE_CURB: Action[headers.StopWriters] = Action("usage.curb", "terminal-signal")
