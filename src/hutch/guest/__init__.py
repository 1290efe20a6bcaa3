"""The agent inside a Computer. It runs commands, terminals and file operations for its host.

A guest's start is most of a Computer's start, so the modules that every boot loads (`main`, `agent`, `loop`, `calls`,
`children`, `job`, `jobs`, `output`) import only modules written in C, and `typing` never. The others load later.
"""
