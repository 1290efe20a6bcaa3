-- Format 2.

-- A process that is started again keeps its record. See `jobs/processes/restarter.py`.
ALTER TABLE processes ADD COLUMN restart BLOB;  -- its request, for as long as it is to be started at each wake
ALTER TABLE processes ADD COLUMN context BLOB;  -- for the hooks, then
ALTER TABLE processes ADD COLUMN boot TEXT;     -- the generation of the guest that it was last given to
ALTER TABLE processes ADD COLUMN restarts INTEGER NOT NULL DEFAULT 0;
CREATE INDEX restarted_processes ON processes (computer) WHERE restart IS NOT NULL;

ALTER TABLE commands ADD COLUMN session TEXT;  -- shell:NAME for a named shell, or LANGUAGE:CONTEXT for a cell
ALTER TABLE commands ADD COLUMN shown BLOB;    -- a cell's results and error
ALTER TABLE commands ADD COLUMN transcript BLOB;  -- see `jobs/commands/transcripts.py`
ALTER TABLE processes ADD COLUMN stopped INTEGER NOT NULL DEFAULT 0;  -- a kill or a sleep ended it
ALTER TABLE computers ADD COLUMN labels BLOB;  -- once they have been changed. Until then they are the plan's

-- What goes when its client does: one Computer, snapshot, token or project a row. See `core/leases.py`.
CREATE TABLE owned (
    lease INTEGER NOT NULL,
    locked INTEGER NOT NULL,
    renewed_at INTEGER,
    computer INTEGER UNIQUE REFERENCES computers ON DELETE CASCADE,
    snapshot TEXT UNIQUE REFERENCES snapshots ON DELETE CASCADE,
    token TEXT UNIQUE REFERENCES tokens ON DELETE CASCADE
);
CREATE INDEX owned_by_lease ON owned (lease);

ALTER TABLE processes ADD COLUMN user TEXT;  -- if its request named one
ALTER TABLE commits ADD COLUMN user TEXT;    -- the same, so that it is finished as that user

-- The requests besides commands that changed a Computer, for its history. See `computers/timeline.py`.
CREATE TABLE events (
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    number INTEGER NOT NULL,
    last_command INTEGER NOT NULL,  -- the number of the newest command when it began
    once TEXT,                      -- the same for a request that is sent again
    kind TEXT NOT NULL,
    asked TEXT NOT NULL,
    status TEXT NOT NULL,
    error TEXT,
    started_at INTEGER NOT NULL,
    ended_at INTEGER NOT NULL,
    UNIQUE (computer, number),
    UNIQUE (computer, once)
);
CREATE INDEX events_in_order ON events (computer, last_command, number);

-- A project's services are the Computers whose plans name it. See `projects/operations.py`.
CREATE TABLE projects (
    name TEXT PRIMARY KEY,
    origin TEXT NOT NULL,
    volumes BLOB NOT NULL,
    deleting TEXT  -- while that is unfinished: `services`, or `all` with its volumes
);
CREATE TABLE chosen_ports (  -- those that the system picked for a service, so that it gets them again
    project TEXT NOT NULL REFERENCES projects ON DELETE CASCADE,
    service TEXT NOT NULL,
    target INTEGER NOT NULL,
    published INTEGER NOT NULL,
    PRIMARY KEY (project, service, target)
);
ALTER TABLE owned ADD COLUMN project TEXT REFERENCES projects ON DELETE CASCADE;
CREATE UNIQUE INDEX owned_projects ON owned (project);

ALTER TABLE images ADD COLUMN parent TEXT;  -- the image whose files a built one shares, and so keeps

-- The cache of builds: the image that each step gave. See `builds/cache.py`.
CREATE TABLE build_steps (
    key TEXT PRIMARY KEY,
    digest TEXT NOT NULL REFERENCES images,
    used_at INTEGER NOT NULL
) WITHOUT ROWID;

-- Values are not in the ledger: `file` names one in the home's `secrets` folder. See `network/secrets/vault.py`.
CREATE TABLE secrets (
    name TEXT PRIMARY KEY,
    info BLOB NOT NULL,
    file TEXT NOT NULL
);
CREATE TABLE header_rules (
    computer INTEGER PRIMARY KEY REFERENCES computers ON DELETE CASCADE,
    hosts BLOB NOT NULL,  -- a JSON list, so that a restored home can say what it lacks
    file TEXT NOT NULL
);

-- A rewind or a revert that is under way. See `steps/undoing.py`.
CREATE TABLE rewinds (
    computer INTEGER PRIMARY KEY REFERENCES computers ON DELETE CASCADE,
    key TEXT NOT NULL,  -- of its step
    decided INTEGER NOT NULL
);

CREATE TABLE deadlines (computer INTEGER PRIMARY KEY REFERENCES computers ON DELETE CASCADE, deadline BLOB NOT NULL);

-- What E2B's protocol knows beside the plan. See `server/e2b/`.
CREATE TABLE e2b_sandboxes (computer INTEGER PRIMARY KEY REFERENCES computers ON DELETE CASCADE, record BLOB NOT NULL);
CREATE TABLE e2b_templates (name TEXT NOT NULL, tag TEXT NOT NULL, record BLOB NOT NULL, PRIMARY KEY (name, tag));
