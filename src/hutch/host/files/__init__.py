"""A Computer's files. The host decides and the guest acts: the host never opens one of them itself."""
