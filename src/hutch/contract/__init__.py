"""The public contract: what the SDK takes, returns and raises, with limits and small functions. It does no I/O.

A name in `__all__` lasts for ever. The modules are private, and so is every other name in them.
"""

from typing import TYPE_CHECKING

from hutch._lazy import exporter

if TYPE_CHECKING:
    from hutch.contract.backends import *
    from hutch.contract.builds import *
    from hutch.contract.catalog import *
    from hutch.contract.checks import *
    from hutch.contract.code import *
    from hutch.contract.commands import *
    from hutch.contract.computers import *
    from hutch.contract.deadlines import *
    from hutch.contract.e2b import *
    from hutch.contract.errors import *
    from hutch.contract.files import *
    from hutch.contract.history import *
    from hutch.contract.ids import *
    from hutch.contract.images import *
    from hutch.contract.keys import *
    from hutch.contract.limits import *
    from hutch.contract.losses import *
    from hutch.contract.mounts import *
    from hutch.contract.network import *
    from hutch.contract.ports import *
    from hutch.contract.processes import *
    from hutch.contract.projects import *
    from hutch.contract.running import *
    from hutch.contract.seam import *
    from hutch.contract.secrets import *
    from hutch.contract.services import *
    from hutch.contract.shells import *
    from hutch.contract.snapshots import *
    from hutch.contract.steps import *
    from hutch.contract.terminals import *
    from hutch.contract.text import *
    from hutch.contract.tokens import *
    from hutch.contract.usage import *
    from hutch.contract.vms import *

__all__ = [
    "HutchError", "InvalidRequestError", "UnauthorizedError", "ForbiddenError", "ComputerPortReservedError",
    "NotFoundError", "ComputerNotFoundError", "ComputerFileNotFoundError", "ComputerProcessNotFoundError",
    "ConflictError", "RequestConflictError", "PlanConflictError", "ComputerFileConflict", "ComputerPortConflictError",
    "ComputerFileTooLargeError", "ComputerFileRangeError", "NotTextError", "EditNoMatchError", "EditAmbiguousError",
    "ComputerPortLimitError", "ComputerProcessLimitError", "OutcomeUnknownError", "BackendUnavailableError",
    "HostUnavailableError", "DiskFullError", "LedgerDamagedError",
    "MAX_FILE_BYTES", "MAX_EDIT_FILE_BYTES", "MAX_ENTRIES", "MAX_PATTERN_LENGTH", "MAX_COMMAND_LENGTH",
    "MAX_PATH_LENGTH", "MAX_OUTPUT_BYTES", "TRUNCATION_MARKER_BYTES", "DEFAULT_TIMEOUT_MS", "ORDINARY_BUDGET_MS",
    "OWNER_BUDGET_MS", "ADMISSION_WINDOW_MS", "MAX_CLOCK_LEAD_MS", "MAX_RUNNING_COMMANDS", "MAX_RUNNING_PROCESSES",
    "MAX_PROCESS_RECORDS", "MAX_COMPUTER_PROCESSES", "MAX_PREVIEW_PORTS", "RESERVED_PORTS", "MAX_REQUEST_BYTES",
    "MAX_SOCKET_MESSAGE_BYTES", "MAX_STDIN_BYTES", "MAX_ENV_BYTES",
    "request_id_from", "mint_request_id", "mint_process_id", "installation_process_scope",
    "CloseReason", "Liveness", "Budget", "ORDINARY_BUDGET", "OWNER_BUDGET", "Carriage", "Invocation",
    "CommandStatus", "EndReason", "StreamName", "CommandRequest", "StreamRequest", "Truncation", "CommandOutput",
    "ModelResult", "CommandResult", "OutputChunk", "CommandEvent", "CommandReference", "FollowCommand", "CommandInput",
    "InputTaken", "ListCommands", "CommandRecord", "CommandList", "model_result", "command_request_shape",
    "Limits", "Network", "Plan", "ComputerInfo", "ListComputers", "ComputerList", "Deleted", "HostInfo", "Stopped",
    "SLEEP_GRACE_SECONDS", "Restart",
    "TRUNCATION_MARKER_PATTERN", "utf8_prefix", "bounded_text", "truncation_marker",
    "MAX_BACKENDS", "BackendInfo", "BackendList", "AttachBackend", "DetachBackend", "BackendDetached",
    "MAX_PATCH_BYTES", "MAX_PATCH_FILES", "MAX_PATCH_CONTENT_BYTES", "MAX_TRANSFER_BYTES", "MAX_TRANSFER_ENTRIES",
    "MAX_SEARCH_MS", "ReadFile", "FileContent", "ReadBytes", "FileBytes", "WriteFile", "WriteBytes", "ReplaceFile",
    "FileWritten", "ListFiles", "FileEntry", "FileList", "GlobFiles", "GlobMatches", "GrepFiles", "GrepMatch",
    "GrepMatches", "EditFile", "FileEdited", "PatchFiles", "PatchError", "PatchOutput", "MakeFolder", "FilePath",
    "StatFile", "FileInfo", "MoveFile", "RemoveFile", "FileRemoved", "Upload", "Download", "Transferred",
    "MAX_READ_LINES", "MAX_LINE_LENGTH", "FileLines", "GrepOutput", "FileEvent",
    "Digest", "ImageHealthcheck", "Image", "PullImage", "PullEvent", "ImportImage", "ImageReference", "ImageList",
    "BuildFailedError", "BuildEvent", "ImagesPruned",
    "IdentifyRequest", "RequestIdentity",
    "Losses",
    "Deadline", "Running", "RunningList", "E2bAccess",
    "HistoryKind", "HistoryReason", "HistoryEntry", "HistoryList",
    "LeftRunning", "ShellState",
    "Mount", "Volume",
    "Service", "ServiceNetwork", "ServicePort", "ServiceTmpfs", "ExtraHost", "ServiceHealthcheck",
    "OpenPort", "ProjectMember", "ProjectInfo",
    "Check", "CheckList",
    "MAX_ALLOW_ENTRIES", "UpdateNetwork", "NetworkRefusal", "NetworkState", "NetworkConnection",
    "MAX_SECRET_LENGTH", "DEFAULT_SECRET_HEADERS", "SecretInfo", "SecretDeleted",
    "DEFAULT_PREVIEW_TTL_MS", "MAX_PREVIEW_TTL_MS", "MAX_PREVIEWS", "MAX_PREVIEW_CONNECTIONS", "PortReference",
    "PortExposed", "PortRemoved", "PortList", "PreviewPort", "Preview", "is_port_reserved",
    "LivePreview", "PreviewList",
    "StartProcess", "Process", "ListProcesses", "ProcessList", "ScopeList", "ProcessReference", "ProcessKilled",
    "ReadLogs", "FollowLogs", "ProcessLogs", "WaitForProcess", "ProcessWaited", "InputWritten",
    "Snapshot", "CreateSnapshot", "SnapshotReference", "ListSnapshots", "SnapshotList", "ImportSnapshot",
    "CompareSnapshot", "FileChange",
    "StepOptions", "StepKind", "Step", "StepList", "StepChange",
    "MAX_TERMINALS", "MAX_TERMINAL_VIEWERS", "SignalName", "OpenTerminal", "Terminal", "TerminalList",
    "TerminalReference", "AttachTerminal", "TerminalResize", "TerminalSignal", "TerminalOffset", "TerminalRefusal",
    "TerminalExit",
    "CreateToken", "TokenInfo", "CreatedToken", "TokenList", "RevokeToken", "TokenRevoked",
    "EnforcedLimit", "EnforcedLimits", "GetUsage", "Usage",
    "VmImage", "BuildVm", "VmBuildEvent", "VmName", "VmList",
    "Language", "CodeError", "CodeResult", "CodeEvent",
    "Capability", "capabilities",
]  # fmt: skip

_MODULES = (
    "errors", "limits", "ids", "seam", "commands", "computers", "text", "backends", "files", "images", "keys", "losses",
    "network", "ports", "processes", "snapshots", "terminals", "tokens", "usage", "vms", "checks", "code", "mounts",
    "history", "steps",
    "shells", "services", "projects", "secrets", "catalog",
    "deadlines", "running", "e2b",
    "builds",
)  # fmt: skip
"""Those that a command needs come first."""

if not TYPE_CHECKING:
    __getattr__, __dir__ = exporter(globals(), *(f"hutch.contract.{name}" for name in _MODULES))
