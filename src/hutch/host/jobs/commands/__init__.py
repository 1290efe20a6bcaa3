"""Commands: each runs once, within a time, and has a bounded result."""
