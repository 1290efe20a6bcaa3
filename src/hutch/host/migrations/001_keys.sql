-- The request id that each caller's key stands for. See `keys.py`.
CREATE TABLE request_keys (
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    key BLOB NOT NULL,  -- the first 16 bytes of its SHA-256
    request BLOB NOT NULL,
    PRIMARY KEY (computer, key)
) WITHOUT ROWID;
