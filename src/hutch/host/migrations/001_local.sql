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
