"""The frames that a host and a guest exchange, and their rules. It does no I/O.

The guest loads this package on every boot, so it imports only modules that are written in C. The exceptions are
`headers` and `tar`, which no boot loads.
"""
