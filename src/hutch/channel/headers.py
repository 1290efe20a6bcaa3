"""The header of each action's request. A guest never loads this module: there it serves mypy alone.

Make a header by calling its class, as in `link.call(actions.JOBS_END, headers.EndJob(key=key), ...)`. mypy cannot match
a bare dict literal to the action beside it.
"""

from typing import Literal, NotRequired, TypedDict


class Empty(TypedDict): ...


class AsUser(TypedDict, total=False):
    user: str | None
    """By default, the one that the guest was bound with, or else root."""


class Port(TypedDict):
    port: int


class Relay(Port, total=False):
    confirm: bool
    """The first piece is one byte, which says only that it has connected."""


class Trust(TypedDict):
    link: str
    """The authority's name in OpenSSL's folder of certificates."""


class Netlink(TypedDict):
    protocol: int


class Names(TypedDict):
    hostname: str | None
    hosts: list[list[str]]
    """Each is an address, or `host-gateway`, and then its names."""


class Listening(Port, total=False):
    key: str
    """The job whose listener it must be."""


class JobKey(TypedDict):
    key: str


class WaitForJob(JobKey, total=False):
    until: Literal["ended", "drained"]


class StartJob(WaitForJob, AsUser):
    kind: Literal["command", "process"]
    shell: str
    command: str
    cwd: str | None
    env: NotRequired[dict[str, str]]
    timeoutMs: NotRequired[int]
    stdin: NotRequired[Literal["whole", "open"]]
    input: NotRequired[Literal["pipe", "terminal"]]
    """What `jobs.input` writes to."""
    hold: NotRequired[bool]
    """Keep all of its output for a follower that is about to come."""
    forget: NotRequired[list[str]]
    restart: NotRequired[bool]
    """Start it again whenever it fails."""
    session: NotRequired[str]
    """`shell:NAME`, or `LANGUAGE:CONTEXT`. The session keeps `env`, and has `ownEnv` for this job alone."""
    ownEnv: NotRequired[dict[str, str]]
    startIn: NotRequired[str]
    """Where the session's program starts, if it has to."""
    login: NotRequired[bool]


class ListJobs(TypedDict):
    key: str | None


class SessionName(TypedDict):
    session: str


class DescribeSession(SessionName):
    key: str
    """Of a job whose live processes are wanted, up to `limit`."""
    limit: int


class FollowJob(JobKey):
    offsets: list[int]
    paces: bool


class ReadLog(JobKey):
    offset: int | None
    limit: int


class WriteStdin(JobKey, total=False):
    offset: int | None
    end: bool


class WriteInput(JobKey):
    id: str
    end: bool
    again: bool
    """An earlier request with this id may have arrived."""


class EndJob(JobKey, total=False):
    graceMs: int


class Terminate(TypedDict):
    graceMs: int


class SurveyJobs(TypedDict):
    forget: list[str]


class ResizeTerminal(JobKey):
    columns: int
    rows: int


class StartTerminal(ResizeTerminal, AsUser):
    command: str | None
    cwd: str | None
    env: dict[str, str]
    prompt: str
    startedAt: int
    limit: int


class SignalTerminal(JobKey):
    signal: str


class OnPath(AsUser):
    path: str


class ReadFile(OnPath):
    offset: int
    length: int


class ReadLines(OnPath):
    offset: int
    limit: int
    width: int
    """The most characters of one line."""
    room: int


class StatFile(OnPath):
    follow: bool


class DescribeFiles(OnPath):
    depth: int


class SetAttributes(OnPath):
    mode: int | None
    uid: int | None
    gid: int | None
    attributes: dict[str, str]


class ListFolder(OnPath):
    offset: int
    limit: int


class Download(OnPath):
    limit: int
    entries: int
    top: NotRequired[str]
    """In place of the `.` that starts an archive's paths."""
    gitignore: NotRequired[bool]
    exclude: NotRequired[list[str]]


class Search(OnPath):
    prefix: str
    """Goes before each path in the reply."""
    pattern: str
    limit: int
    room: int
    """The most bytes of matches in the reply."""
    seconds: float
    gitignore: NotRequired[bool]
    exclude: NotRequired[list[str]]


class Grep(Search):
    regex: bool
    ignoreCase: bool
    include: str | None
    rg: list[str]
    before: NotRequired[int]
    after: NotRequired[int]
    output: NotRequired[Literal["lines", "files", "counts"]]


class Watch(OnPath):
    recursive: bool
    folders: int
    """The most that it watches."""


class ChangeTree(OnPath):
    recursive: bool


class Move(OnPath):
    to: str
    overwrite: bool


class WriteFile(OnPath, total=False):
    mode: int | None
    streamed: bool


class Unpack(OnPath):
    entries: int
    streamed: bool


class LookAtFiles(AsUser):
    paths: list[tuple[str, bool]]
    """Each with whether to follow a symlink at its end."""
    limit: int


class CommitStep(TypedDict):
    token: str
    path: str
    version: str | None
    size: int | None
    """None if the step removes the file."""
    mode: int | None


class Commit(AsUser):
    steps: list[CommitStep]


class ApplyCommit(Commit):
    again: bool
    limit: int


class ScanWorkspace(TypedDict):
    token: str
    known: str
    """The digest of what the host remembers of large files."""


class Manifest(OnPath):
    gitignore: NotRequired[bool]
    """Put a minus sign before the mode of whatever git ignores."""


class ReadEntry(TypedDict):
    limit: int


class StopWriters(TypedDict):
    first: bool
    bytes: int


class StepRoots(TypedDict):
    roots: list[str]
    """The paths that steps cover."""


class LookForSteps(StepRoots):
    token: str
    """That of the last look, if the host has recorded what it found."""
