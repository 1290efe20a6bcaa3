CREATE TABLE meta (key TEXT PRIMARY KEY, value) WITHOUT ROWID;

CREATE TABLE computers (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    plan BLOB NOT NULL,
    created_at INTEGER NOT NULL,
    disk TEXT NOT NULL,  -- its folder under store/disks
    image TEXT,          -- the digest of its imported image
    base TEXT            -- the snapshot that its files start from
);

-- A row for each guest that may be alive. It is on disk before the guest is bound.
CREATE TABLE guests (
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    backend TEXT NOT NULL,
    binding BLOB NOT NULL,
    identity BLOB NOT NULL,
    PRIMARY KEY (computer, backend)
) WITHOUT ROWID;

-- The recent history. `number` counts each Computer's commands.
CREATE TABLE commands (
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    number INTEGER NOT NULL,
    request BLOB NOT NULL,
    digest BLOB NOT NULL,  -- of the input
    command TEXT NOT NULL,
    cwd TEXT,
    backend TEXT NOT NULL,
    timeout_ms INTEGER NOT NULL,
    status TEXT NOT NULL,
    exit_code INTEGER,
    reason TEXT,
    started_at INTEGER NOT NULL,
    ended_at INTEGER,
    output BLOB,
    UNIQUE (computer, number),
    UNIQUE (computer, request)
);
CREATE INDEX running_commands ON commands (computer) WHERE status = 'running';

-- What remains of a command that has left the history, until its id leaves the admission window.
CREATE TABLE spent (
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    request BLOB NOT NULL,
    digest BLOB NOT NULL,
    status TEXT NOT NULL,
    PRIMARY KEY (computer, request)
) WITHOUT ROWID;

-- Operations that must not run twice, by their Idempotency-Key. `reply` is null until the outcome is known.
CREATE TABLE receipts (
    key TEXT PRIMARY KEY,
    digest BLOB NOT NULL,
    reply BLOB
);

-- Invocations whose `open` hook may have run and whose `close` has not yet returned.
CREATE TABLE leases (
    computer INTEGER NOT NULL,
    id TEXT NOT NULL,
    kind TEXT NOT NULL,
    context BLOB NOT NULL,
    reason TEXT,
    PRIMARY KEY (computer, id)
) WITHOUT ROWID;

CREATE TABLE processes (
    id TEXT PRIMARY KEY,
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    scope TEXT NOT NULL,
    request TEXT,
    digest BLOB NOT NULL,
    command TEXT NOT NULL,
    cwd TEXT,
    port INTEGER,
    backend TEXT NOT NULL,
    started_at INTEGER NOT NULL,
    ended_at INTEGER,  -- null while it may be running
    exit_code INTEGER,
    sync TEXT,
    log_total INTEGER NOT NULL DEFAULT 0,
    log BLOB,          -- the last bytes of `log_total`
    UNIQUE (computer, scope, request)
);

-- A new guest has never heard of what the one before it ran. A later host must not take that for "never started".
CREATE TRIGGER lose_what_an_earlier_guest_ran AFTER INSERT ON guests BEGIN
    UPDATE commands SET status = 'unknown', reason = 'lost', ended_at = strftime('%s') * 1000
        WHERE computer = new.computer AND backend = new.backend AND status = 'running';
    UPDATE processes SET ended_at = strftime('%s') * 1000, sync = 'unknown'
        WHERE computer = new.computer AND backend = new.backend AND ended_at IS NULL;
END;

-- Requests whose process record has been dropped, until they leave the admission window.
CREATE TABLE spent_processes (
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    request BLOB NOT NULL,  -- a digest of the scope and the request id
    dropped_at INTEGER NOT NULL,
    PRIMARY KEY (computer, request)
) WITHOUT ROWID;

CREATE TABLE tokens (
    name TEXT PRIMARY KEY,
    hash BLOB NOT NULL UNIQUE,
    info BLOB NOT NULL
) WITHOUT ROWID;
