"""The container backend: a guest as pid 1 of a bubblewrap sandbox."""
