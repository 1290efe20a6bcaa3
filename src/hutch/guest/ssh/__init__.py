"""Programs that `hutch ssh` runs as commands, in place of what an image with an sshd would have."""
