-- Changes to a Computer's files that have been begun and not seen to their end. See `files/commits.py`.
CREATE TABLE commits (
    id TEXT PRIMARY KEY,
    computer INTEGER NOT NULL REFERENCES computers ON DELETE CASCADE,
    steps BLOB NOT NULL,
    decided INTEGER NOT NULL DEFAULT 0,
    receipt TEXT  -- the key of the receipt that says that it was made
);
