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
