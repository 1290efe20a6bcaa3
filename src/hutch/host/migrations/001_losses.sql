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
