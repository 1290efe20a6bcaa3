"""Processes: each runs for as long as it likes, and has a log."""
