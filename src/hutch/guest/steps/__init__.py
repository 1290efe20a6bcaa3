"""Finding what has changed since the last step, reading it, and putting back the files of an earlier one."""
