"""Terminals and their viewers."""
