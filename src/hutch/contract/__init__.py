"""Hutch's public contract: shapes, limits, errors and the table of operations. It does no I/O."""
