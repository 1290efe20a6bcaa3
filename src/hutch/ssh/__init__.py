"""`hutch ssh`: an SSH server on the user's own machine, which ssh starts as its ProxyCommand.

It listens nowhere. It turns each channel into operations of the API, so the host's token is the only credential, and a
Computer needs no sshd, key or network.
"""
