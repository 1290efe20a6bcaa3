"""Which function answers each action. Its module is imported when the action is first asked for."""

from __future__ import annotations

from hutch.channel import actions
from hutch.guest.calls import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hutch.guest.calls import Handler

HANDLERS = {
    actions.JOBS_START.name: ("jobs.handlers", "start"),
    actions.JOBS_WAIT.name: ("jobs.handlers", "wait"),
    actions.JOBS_FOLLOW.name: ("jobs.handlers", "follow"),
    actions.JOBS_READ.name: ("jobs.handlers", "read"),
    actions.JOBS_WRITE.name: ("jobs.handlers", "write"),
    actions.JOBS_INPUT.name: ("jobs.input", "write"),
    actions.JOBS_END.name: ("jobs.handlers", "end"),
    actions.JOBS_SURVEY.name: ("jobs.handlers", "survey"),
    actions.JOBS_LIST.name: ("jobs.handlers", "list_jobs"),
    actions.JOBS_LISTENING.name: ("jobs.listening", "listening"),
    actions.JOBS_PAUSE.name: ("jobs.pause", "pause"),
    actions.JOBS_RESUME.name: ("jobs.pause", "resume"),
    actions.JOBS_TERMINATE.name: ("jobs.terminate", "terminate"),
    actions.JOBS_SHUTDOWN.name: ("jobs.handlers", "shutdown"),
    actions.SESSIONS_RUN.name: ("sessions.handlers", "run"),
    actions.SESSIONS_DESCRIBE.name: ("sessions.describing", "describe"),
    actions.SESSIONS_CLOSE.name: ("sessions.handlers", "close"),
    actions.TERMINALS_START.name: ("jobs.terminals", "start"),
    actions.TERMINALS_SURVEY.name: ("jobs.terminals", "survey"),
    actions.TERMINALS_WRITE.name: ("jobs.terminals", "write"),
    actions.TERMINALS_RESIZE.name: ("jobs.terminals", "resize"),
    actions.TERMINALS_SIGNAL.name: ("jobs.terminals", "send_signal"),
    actions.TERMINALS_HANG_UP.name: ("jobs.terminals", "hang_up"),
    actions.USAGE_READ.name: ("jobs.usage", "read"),
    actions.USAGE_CURB.name: ("jobs.usage", "stop_writers"),
    actions.FILES_READ.name: ("files.reading", "read"),
    actions.FILES_EXPORT.name: ("files.reading", "export"),
    actions.FILES_STAT.name: ("files.reading", "describe"),
    actions.FILES_LIST.name: ("files.reading", "list_folder"),
    actions.FILES_DETAILS_DESCRIBE.name: ("files.details", "describe"),
    actions.FILES_DETAILS_SET.name: ("files.details", "set_attributes"),
    actions.FILES_LINES_READ.name: ("files.lines", "read"),
    actions.FILES_GLOB_FIND.name: ("files.glob", "find"),
    actions.FILES_GREP_FIND.name: ("files.grep", "find"),
    actions.FILES_WATCH_FOLLOW.name: ("files.watch", "follow"),
    actions.FILES_TREE_MKDIR.name: ("files.tree", "mkdir"),
    actions.FILES_TREE_REMOVE.name: ("files.tree", "remove"),
    actions.FILES_TREE_MOVE.name: ("files.tree", "move"),
    actions.FILES_ARCHIVE_PACK.name: ("files.archive", "pack"),
    actions.FILES_ARCHIVE_UNPACK.name: ("files.archive", "unpack"),
    actions.FILES_COMMIT_WRITE.name: ("files.commit", "write"),
    actions.FILES_COMMIT_LOOK.name: ("files.commit", "look"),
    actions.FILES_COMMIT_STAGE.name: ("files.commit", "stage"),
    actions.FILES_COMMIT_APPLY.name: ("files.commit", "apply"),
    actions.FILES_COMMIT_DISCARD.name: ("files.commit", "discard"),
    actions.WORKSPACE_SCAN.name: ("workspace.handlers", "scan"),
    actions.WORKSPACE_SEND.name: ("workspace.handlers", "send"),
    actions.WORKSPACE_APPLY.name: ("workspace.handlers", "apply"),
    actions.WORKSPACE_SWEEP.name: ("workspace.handlers", "sweep"),
    actions.SNAPSHOTS_PAUSE.name: ("jobs.pause", "pause_for_snapshot"),
    actions.SNAPSHOTS_MANIFEST.name: ("files.compare", "manifest"),
    actions.SNAPSHOTS_READ.name: ("files.compare", "read"),
    actions.STEPS_LOOK.name: ("steps.handlers", "look"),
    actions.STEPS_READ.name: ("steps.handlers", "read"),
    actions.STEPS_STAGE.name: ("steps.handlers", "stage"),
    actions.STEPS_APPLY.name: ("steps.handlers", "apply"),
    actions.STEPS_DISCARD.name: ("steps.handlers", "discard"),
    actions.RELAY_CONNECT.name: ("network.relay", "connect"),
    actions.EGRESS_LISTEN.name: ("network.egress", "listen"),
    actions.EGRESS_ACCEPT.name: ("network.egress", "accept"),
    actions.EGRESS_REDIRECT.name: ("network.egress", "listen_redirected"),
    actions.EGRESS_CONFIGURE.name: ("network.egress", "configure"),
    actions.EGRESS_LOOKUPS.name: ("network.resolver", "serve"),
    actions.EGRESS_TRUST.name: ("network.trust", "install"),
    actions.NAMES_SET.name: ("network.names", "set_names"),
}


def find_handler(action: str) -> Handler[Any]:
    if action not in HANDLERS:
        message = f"This guest was started by an older Hutch and lacks `{action}`. Put the Computer to sleep first."
        raise Refused("backend_unavailable", message)
    module, function = HANDLERS[action]
    handler: Handler[Any] = getattr(__import__(f"hutch.guest.{module}", fromlist=[function]), function)
    return handler
