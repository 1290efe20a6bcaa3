"""Hutch inside other frameworks. Each module needs the extra of its name, and uses only Hutch's public API."""
