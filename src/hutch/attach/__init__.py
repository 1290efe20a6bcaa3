"""The machine's side of a local backend: what `hutch attach` does.

The host is not trusted here. It can ask for a guest to be started, reached or stopped, and nothing that it says becomes
a path, an argument or a pid outside that guest. What the guest may touch is in `confinement`.
"""
