"""Keeping /workspace the same on an attached backend as on the one that holds the files.

Each guest tells what has changed in it (`listing`). That is compared with what the two last had in common (`plan`), and
the differences pass through the host (`transfer`), which never touches a file itself. `sync` repeats this until nothing
is left, and so takes up again wherever a cut left off.
`attachments` lets a machine come and go as a backend.
"""
