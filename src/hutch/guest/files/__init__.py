"""The file operations."""
