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
