"""The agent inside a Computer. It runs commands, terminals and file operations for its host.

`main` starts an `agent`, which takes `calls` from a host and finds the function for each in `handlers`.

A guest's start is most of a Computer's start, so what `main` imports uses only standard modules that are written in C,
and never `typing`. All other handlers load when they are first called.
"""
