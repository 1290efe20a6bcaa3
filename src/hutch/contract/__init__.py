"""The public contract: every shape, limit and error, and the small functions that go with them. It does no I/O."""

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
    "SetLabels",
    "Sleep", "SLEEP_GRACE_SECONDS", "Restart",
    "TRUNCATION_MARKER_PATTERN", "utf8_prefix", "bounded_text", "truncation_marker",
    "MAX_BACKENDS", "BackendInfo", "BackendList", "AttachBackend", "DetachBackend", "BackendDetached",
    "MAX_PATCH_BYTES", "MAX_PATCH_FILES", "MAX_PATCH_CONTENT_BYTES", "MAX_TRANSFER_BYTES", "MAX_TRANSFER_ENTRIES",
    "MAX_SEARCH_MS", "ReadFile", "FileContent", "ReadBytes", "FileBytes", "WriteFile", "WriteBytes", "ReplaceFile",
    "FileWritten", "ListFiles", "FileEntry", "FileList", "GlobFiles", "GlobMatches", "GrepFiles", "GrepMatch",
    "GrepMatches", "EditFile", "FileEdited", "PatchFiles", "PatchError", "PatchOutput", "MakeFolder", "FilePath",
    "StatFile", "FileInfo", "MoveFile", "RemoveFile", "FileRemoved", "Upload", "Download", "Transferred",
    "MAX_READ_LINES", "MAX_LINE_LENGTH", "ReadLines", "FileLines", "GrepOutput",
    "MAX_WATCHES", "MAX_WATCHED_FOLDERS", "WatchFiles", "FileEvent",
    "Digest", "Healthcheck", "Image", "PullImage", "PullEvent", "ImportImage", "ImageReference", "ImageList",
    "BuildFailedError", "ContextFile", "BuildImage", "BuildEvent", "UploadContext", "CommitImage", "PruneImages",
    "ImagesPruned",
    "IdentifyRequest", "RequestIdentity",
    "Losses",
    "SetDeadline", "Deadline", "ListRunning", "Running", "RunningList", "ServeE2b", "E2bAccess",
    "DescribeFiles", "FileDetails", "SetAttributes",
    "HistoryKind", "HistoryReason", "ListHistory", "HistoryEntry", "HistoryList",
    "DescribeShell", "LeftRunning", "ShellState",
    "MAX_MOUNTS", "Mount", "Volume", "VolumeName", "VolumeList",
    "MAX_SERVICES", "Service", "ServiceNetwork", "ServicePort", "ServiceTmpfs", "ExtraHost", "HealthCheck",
    "CreateProject", "ProjectName", "DeleteProject", "OpenPort", "ProjectMember", "ProjectInfo", "ProjectList",
    "Check", "CheckList",
    "MAX_ALLOW_ENTRIES", "UpdateNetwork", "NetworkRefusal", "NetworkState",
    "SetHeaderRules", "NetworkConnection", "NetworkLog",
    "MAX_SECRET_LENGTH", "DEFAULT_SECRET_HEADERS", "SetSecret", "SecretInfo", "SecretList", "DeleteSecret",
    "SecretDeleted",
    "DEFAULT_PREVIEW_TTL_MS", "MAX_PREVIEW_TTL_MS", "MAX_PREVIEWS", "MAX_PREVIEW_CONNECTIONS", "PortReference",
    "PortExposed", "PortRemoved", "PortList", "PreviewPort", "Preview", "is_port_reserved",
    "LivePreview", "PreviewList", "PreviewReference",
    "StartProcess", "Process", "ListProcesses", "ProcessList", "ScopeList", "ProcessReference", "ProcessKilled",
    "ReadLogs", "FollowLogs", "ProcessLogs", "WaitForProcess", "ProcessWaited", "WriteInput", "InputWritten",
    "Snapshot", "CreateSnapshot", "SnapshotReference", "ListSnapshots", "SnapshotList", "ImportSnapshot",
    "CompareSnapshot", "ExportSnapshot", "FileChange",
    "StepOptions", "StepKind", "Step", "ListSteps", "StepList", "FollowSteps", "StepEvent", "StepReference",
    "CompareSteps", "StepChange", "ReadStep", "UndoStep", "SnapshotStep", "ExportSteps",
    "MAX_TERMINALS", "MAX_TERMINAL_VIEWERS", "SignalName", "OpenTerminal", "Terminal", "TerminalList",
    "TerminalReference", "AttachTerminal", "TerminalResize", "TerminalSignal", "TerminalOffset", "TerminalRefusal",
    "TerminalExit",
    "CreateToken", "TokenInfo", "CreatedToken", "TokenList", "RevokeToken", "TokenRevoked",
    "EnforcedLimit", "EnforcedLimits", "GetUsage", "Usage",
    "VmImage", "BuildVm", "VmBuildEvent", "VmName", "VmList",
    "MAX_CODE_LENGTH", "MAX_RESULTS_BYTES", "DEFAULT_CELL_TIMEOUT_MS", "Language", "CodeContext", "RunCode",
    "StreamCode", "CodeError", "CodeResult", "CodeEvent",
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
