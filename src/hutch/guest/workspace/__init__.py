"""One end of the sync of /workspace between a Computer and an attached backend."""
