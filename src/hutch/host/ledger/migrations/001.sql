-- Format 1. A released migration is never changed: a later one is the next number.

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

-- Changes to a Computer's files that have been begun and not seen to their end. See `files/commits.py`.
CREATE TABLE commits (
    id TEXT PRIMARY KEY,
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    steps BLOB NOT NULL,
    decided INTEGER NOT NULL DEFAULT 0,
    receipt TEXT  -- the key of the receipt that says that it was made
);

-- The request id that each caller's key stands for. See `keys.py`.
CREATE TABLE request_keys (
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    key BLOB NOT NULL,  -- the first 16 bytes of its SHA-256
    request BLOB NOT NULL,
    PRIMARY KEY (computer, key)
) WITHOUT ROWID;

-- Each guest that was started and has not been put to sleep. One that is no longer there was lost. See `losses.py`.
CREATE TABLE boots (
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    binding BLOB NOT NULL,
    PRIMARY KEY (computer, binding)
) WITHOUT ROWID;

-- In the commit that records the guest, so that no crash comes between the two and a start pays for no other.
CREATE TRIGGER note_boot AFTER INSERT ON guests BEGIN
    INSERT INTO boots VALUES (new.computer, new.binding);
END;

-- A folder under store/images or store/snapshots has its row first and loses it last. So whatever a crash leaves is
-- reclaimed by its row, and a folder that a damaged ledger has lost is left alone.
CREATE TABLE images (
    digest TEXT PRIMARY KEY,
    created_at INTEGER NOT NULL
) WITHOUT ROWID;

-- An image is listed for as long as it has a name. One that was given none has its digest for a name.
CREATE TABLE image_names (
    name TEXT PRIMARY KEY,
    digest TEXT NOT NULL REFERENCES images
) WITHOUT ROWID;

CREATE TABLE snapshots (
    id TEXT PRIMARY KEY,
    listed INTEGER NOT NULL DEFAULT 0,  -- false until it is whole, and again once it is deleted
    name TEXT UNIQUE,
    owner INTEGER REFERENCES computers ON DELETE SET NULL,
    computer TEXT,                      -- the name that its owner has, or had
    backend TEXT NOT NULL,
    image TEXT,
    digest TEXT,
    created_at INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX snapshots_by_owner ON snapshots (owner, id);
CREATE INDEX snapshots_by_digest ON snapshots (digest);
CREATE INDEX unlisted_snapshots ON snapshots (id) WHERE NOT listed;

CREATE TABLE ports (
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    port INTEGER NOT NULL,
    PRIMARY KEY (computer, port)
) WITHOUT ROWID;

CREATE TABLE previews (
    hash BLOB PRIMARY KEY,  -- the SHA-256 of its label, which is all that a visitor needs
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    port INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    token TEXT REFERENCES tokens ON DELETE CASCADE  -- the one that made it, if that can be revoked
) WITHOUT ROWID;
CREATE INDEX previews_by_port ON previews (computer, port);

-- Read for every request to a preview.
CREATE INDEX claimed_ports ON processes (computer, port, backend) WHERE ended_at IS NULL;

-- A Computer's allow list, once it has been changed. Until then it is the plan's.
CREATE TABLE networks (
    computer INTEGER PRIMARY KEY REFERENCES computers ON DELETE CASCADE,
    allow BLOB NOT NULL
);

-- Every local backend that has ever attached. A plan may name these.
CREATE TABLE local_backends (id TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE attachments (
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    backend TEXT NOT NULL,
    epoch TEXT NOT NULL,  -- changes when its folder starts afresh
    machine TEXT NOT NULL,
    folder TEXT NOT NULL,
    confined INTEGER NOT NULL,
    PRIMARY KEY (computer, backend)
) WITHOUT ROWID;

-- What an attached backend and the first one last had in common, path by path.
CREATE TABLE agreed (
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    backend TEXT NOT NULL,
    path BLOB NOT NULL,
    version BLOB NOT NULL,
    PRIMARY KEY (computer, backend, path)
) WITHOUT ROWID;

-- What a guest knew of its large files, in its own words, so that the next boot need not read them again.
CREATE TABLE large_files (
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    backend TEXT NOT NULL,
    known BLOB NOT NULL,
    PRIMARY KEY (computer, backend)
);
