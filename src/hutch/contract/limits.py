"""Every number that callers may rely on."""

MAX_FILE_BYTES = 131_072
"""Content of one read or write, in UTF-8 bytes."""
MAX_EDIT_FILE_BYTES = 8 * 1024 * 1024
MAX_ENTRIES = 256
"""Entries in one list, glob or grep reply."""
MAX_PATTERN_LENGTH = 512
MAX_COMMAND_LENGTH = 16_384
MAX_PATH_LENGTH = 4_096

MAX_OUTPUT_BYTES = 65_536
"""Bytes kept of a command's stdout, and of its stderr, marker included."""
TRUNCATION_MARKER_BYTES = 256

DEFAULT_TIMEOUT_MS = 10_000
ORDINARY_BUDGET_MS = 120_000
OWNER_BUDGET_MS = 24 * 60 * 60 * 1000
ADMISSION_WINDOW_MS = 24 * 60 * 60 * 1000
MAX_CLOCK_LEAD_MS = 5 * 60 * 1000
"""How far in the future a request id may be."""

SLEEP_GRACE_SECONDS = 10
"""How long a sleep waits between TERM and KILL, unless it is told otherwise."""

MAX_RUNNING_COMMANDS = 256
"""Commands in flight on one Computer."""
MAX_RUNNING_PROCESSES = 16
"""Per scope."""
MAX_PROCESS_RECORDS = 64
"""Per scope."""
MAX_COMPUTER_PROCESSES = 64
"""Running processes of one Computer, over all scopes."""
MAX_PREVIEW_PORTS = 64
RESERVED_PORTS = frozenset({8080, 7681})

MAX_REQUEST_BYTES = 24 * 1024 * 1024
"""A JSON request body."""
MAX_SOCKET_MESSAGE_BYTES = 4 * 1024 * 1024
MAX_STDIN_BYTES = 16 * 1024 * 1024
"""Stdin handed over in one piece. More is streamed with `commands.input`."""
MAX_ENV_BYTES = 96 * 1024
"""All names and values of a plan's variables, and of a carriage's."""
