"""Steps: what each request, and what happened between two, did to a Computer's files."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from hutch.contract.limits import MAX_PATH_LENGTH
from hutch.contract.operation import ChangeKind, Operation
from hutch.contract.shape import Input, Path, Reply
from hutch.contract.snapshots import CreateSnapshot, FileChange, Snapshot

StepKind = Literal["start", "background", "command", "cell", ChangeKind]
_Number = Annotated[int, Meta(ge=-(2**53), le=2**53, description="A step's number. -1 is the newest.")]
_After = Annotated[int, Meta(ge=-1, le=2**53, description="Only those after the step with this number.")]
_Under = Annotated[Path, Meta(description="Only what is at or under this path.")]


class Step(Reply, frozen=True):
    number: Annotated[int, Meta(description="Given when it ends. Step 0 is the start.")]
    kind: StepKind
    asked: Annotated[str, Meta(description="Its command, code, path, snapshot or step.")]
    input: Annotated[dict[str, Any], Meta(description="The rest of its request. Long texts are cut.")]
    request_id: Annotated[str | None, Meta(description="A command's or a cell's, or else the Idempotency-Key.")]
    by: Annotated[str | None, Meta(description="As given to a rewind or a revert.")]
    status: Literal["succeeded", "failed", "unknown"]
    exit_code: int | None
    error: str | None
    started_at: int
    ended_at: int
    overlaps: Annotated[bool, Meta(description="Another was under way, and may have made some of its changes.")]
    began_after: Annotated[int, Meta(description="The newest step when it began.")]
    added: list[str]
    changed: list[str]
    deleted: list[str]
    unlisted: Annotated[int, Meta(description="How many more there are than those three lists hold.")]
    ignored: Annotated[int, Meta(description="How many changes are in .git, or to what git ignores.")]
    skipped: Annotated[list[str], Meta(description="Paths that it could not record, or did not take back.")]


class ListSteps(Input, frozen=True):
    path: _Under | None = None
    after: _After = -1
    limit: Annotated[int, Meta(ge=1, le=1000)] = 200


class StepList(Reply, frozen=True):
    steps: list[Step]
    next_after: int | None


class FollowSteps(Input, frozen=True):
    path: _Under | None = None
    after: _After = -1


class StepEvent(Reply, frozen=True):
    step: Annotated[Step | None, Meta(description="Null once those that there were have been sent, and when idle.")]


class StepReference(Input, frozen=True):
    step: _Number


class CompareSteps(Input, frozen=True):
    step: _Number
    since: Annotated[int, Meta(ge=-1, le=2**53, description="Default: the step before. -1 is no files.")] | None = None
    path: _Under | None = None
    ignored: Annotated[bool, Meta(description="With .git, and what git ignores.")] = False


class StepChange(FileChange, frozen=True):
    mode: Annotated[int, Meta(description="Its permission bits. For one that was deleted, as they were.")]
    size: int
    ignored: bool
    raw_path: Annotated[bytes | None, Meta(description="Only for a path that is not UTF-8.")]


class ReadStep(Input, frozen=True):
    step: _Number
    path: Path | None = None
    raw_path: Annotated[bytes, Meta(max_length=2 * MAX_PATH_LENGTH)] | None = None

    def __post_init__(self) -> None:
        if (self.path is None) == (self.raw_path is None):
            raise ValueError("Give one of `path` and `rawPath`")


class UndoStep(Input, frozen=True):
    step: _Number
    by: Annotated[str, Meta(max_length=256, description="Who asks. It is kept in the new step.")] | None = None


class RewindStep(UndoStep, frozen=True):
    touch: Annotated[bool, Meta(description="Sources that it changes get the time of now, for reloaders.")] = False


class SnapshotStep(CreateSnapshot, frozen=True, kw_only=True):
    step: _Number


class ExportSteps(Input, frozen=True):
    format: Annotated[Literal["git", "atif"], Meta(description="A git bundle, or a trajectory in JSON.")] = "git"
    folder: Annotated[Path, Meta(description="The top of a bundle's files. Default: /workspace.")] | None = None

    def __post_init__(self) -> None:
        if self.folder and self.format != "git":
            raise ValueError("Only a git bundle takes a `folder`")


OPERATIONS = (
    Operation("steps.list", ListSteps, StepList, "List a Computer's steps, oldest first.", keeps_awake=False),
    Operation("steps.get", StepReference, Step, "Describe one step.", keeps_awake=False),
    Operation(
        "steps.follow", FollowSteps, StepEvent, "Stream steps, and then each new one.", mode="events", keeps_awake=False
    ),
    Operation(
        "steps.changes", CompareSteps, StepChange, "Stream what a step or a range of steps changed, in path order.",
        mode="events", keeps_awake=False,
    ),
    Operation(
        "steps.patch", CompareSteps, bytes, "Download what a step or a range of steps changed, as a git diff.",
        mode="download", keeps_awake=False,
    ),
    Operation(
        "steps.read", ReadStep, bytes, "Download a file, or a symlink's target, as it was after a step.",
        mode="download", keeps_awake=False,
    ),
    Operation(
        "steps.rewind", RewindStep, Step, "Make the files as they were after a step. Processes go on.",
        effect="once", destructive=True, adds_to_disk=True, in_history="rewind",
    ),
    Operation(
        "steps.revert", UndoStep, Step, "Take back one step, and keep later ones. A conflict changes nothing.",
        effect="once", destructive=True, adds_to_disk=True, in_history="revert",
    ),
    Operation(
        "steps.snapshot", SnapshotStep, Snapshot, "Make a snapshot that has the files as they were after a step.",
        effect="once", adds_to_disk=True, leased=True,
    ),
    Operation(
        "steps.export", ExportSteps, bytes, "Download the steps as a git bundle, or as an ATIF trajectory.",
        mode="download", keeps_awake=False,
    ),
)  # fmt: skip
