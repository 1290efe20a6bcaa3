-- A Computer's allow list, once it has been changed. Until then it is the plan's.
CREATE TABLE networks (
    computer INTEGER PRIMARY KEY REFERENCES computers ON DELETE CASCADE,
    allow BLOB NOT NULL
);
